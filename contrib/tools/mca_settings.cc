#include "contrib/tools/mca_settings.h"

#include <deque>

#include "btl_openib/base/error.h"
#include "opal/mca/common/openib/compat.h"
#include "opal/mca/common/openib/misspellings.h"
#include "opal/mca/common/openib/parameter_table.h"

namespace openib {

// Open MPI's own code decides which file or variable wins.
McaSettings read_mca_settings() {
    if (opal_init_util(nullptr, nullptr) != OPAL_SUCCESS)
        throw Error("Open MPI cannot read its parameter files");
    McaSettings settings;
    std::vector<std::string> known;
    std::deque<char*> slots;
    for (const Parameter& parameter : parameter_table()) {
        char*& text = slots.emplace_back();
        const int index = mca_base_var_register(
            "opal", "btl", "openib", parameter.name.c_str(), "", MCA_BASE_VAR_TYPE_STRING, nullptr,
            0, mca_base_var_flag_t{}, OPAL_INFO_LVL_9, MCA_BASE_VAR_SCOPE_READONLY,
            static_cast<void*>(&text));
        known.push_back("btl_openib_" + parameter.name);
        if (!parameter.synonym.empty()) {
            mca_base_var_register_synonym(index, "opal", "btl", "openib", parameter.synonym.c_str(),
                                          mca_base_var_syn_flag_t{});
            known.push_back("btl_openib_" + parameter.synonym);
        }
        settings.values[parameter.name] = text ? text : "";
    }
    settings.misspellings = find_misspellings(names_set_by_user(parameter_files()), known);
    settings.leave_pinned = opal_leave_pinned;
    opal_finalize_util();
    return settings;
}

}  // namespace openib
