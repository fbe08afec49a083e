#include "opal/mca/common/openib/performance_variables.h"

namespace openib {

void register_performance_variables(const mca_base_component_t* /*component*/, Counters& counters) {
    static_assert(sizeof(uint64_t) == sizeof(unsigned long long));
    constexpr auto kFlags = static_cast<mca_base_pvar_flag_t>(MCA_BASE_PVAR_FLAG_READONLY |
                                                              MCA_BASE_PVAR_FLAG_CONTINUOUS);
    for (const CounterField& field : kCounterFields) {
        const int kind = field.is_level ? MCA_BASE_PVAR_CLASS_LEVEL : MCA_BASE_PVAR_CLASS_COUNTER;
        mca_base_pvar_register("opal", "btl", "openib", field.name, field.description,
                               OPAL_INFO_LVL_4, kind, MCA_BASE_VAR_TYPE_UNSIGNED_LONG_LONG, nullptr,
                               MCA_BASE_VAR_BIND_NO_OBJECT, kFlags, nullptr, nullptr, nullptr,
                               &(counters.*field.member));
    }
}

}  // namespace openib
