#include "contrib/tools/mca_settings.h"

#include "btl_openib/base/error.h"
#include "opal/mca/common/openib/compat.h"
#include "opal/mca/common/openib/variables.h"

namespace openib {
namespace {

// libmpi registers it only in MPI_Init.
bool asks_for_ulfm() {
    static bool enabled = false;
    if (!kBuiltWithUlfm) return false;
    mca_base_var_register("ompi", "mpi", "ft", "enable", "", MCA_BASE_VAR_TYPE_BOOL, nullptr, 0,
                          mca_base_var_flag_t{}, OPAL_INFO_LVL_9, MCA_BASE_VAR_SCOPE_READONLY,
                          &enabled);
    return enabled;
}

}  // namespace

McaSettings read_mca_settings() {
    if (opal_init_util(nullptr, nullptr) != OPAL_SUCCESS)
        throw Error("Open MPI cannot read its parameter files");
    McaSettings settings;
    for (const Parameter& parameter : parameter_table()) {
        register_variable(parameter);
        settings.values[parameter.full_name()] = variable_text(parameter.full_name());
    }
    settings.misspellings = misspelt_variables();
    settings.leave_pinned = opal_leave_pinned;
    settings.choice = choose(read_selection(asks_for_ulfm()));
    opal_finalize_util();
    return settings;
}

}  // namespace openib
