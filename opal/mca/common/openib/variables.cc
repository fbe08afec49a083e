#include "opal/mca/common/openib/variables.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>

#include "btl_openib/base/text.h"
#include "opal/mca/common/openib/compat.h"
#include "opal/mca/common/openib/misspellings.h"

namespace openib {
namespace {

constexpr int kPriorityOfOb1 = 20;

void register_synonym(int original, const char* framework, const char* component,
                      const char* name) {
    mca_base_var_register_synonym(original, "opal", framework, component, name,
                                  mca_base_var_syn_flag_t{});
}

// ompi_info shows level 1 unless it is asked for more.
mca_base_var_info_lvl_t level_of(const Parameter& parameter) {
    constexpr std::array kBasic = {"if_include", "if_exclude", "ipaddr_include", "ipaddr_exclude",
                                   "gid_index",  "pkey",       "summary",        "verbose"};
    if (std::ranges::count(kBasic, parameter.name) != 0) return OPAL_INFO_LVL_1;
    return parameter.has_effect ? OPAL_INFO_LVL_4 : OPAL_INFO_LVL_9;
}

// If Open MPI has yet to register the variable, or never will, this does it in the same way.
ComponentList list_of(mca_base_framework_t& framework) {
    int index =
        mca_base_var_find(framework.framework_project, framework.framework_name, nullptr, nullptr);
    if (index < 0) {
        index = mca_base_var_register(
            framework.framework_project, framework.framework_name, nullptr, nullptr,
            "The components to use, or after a ^ those to leave out", MCA_BASE_VAR_TYPE_STRING,
            nullptr, 0, MCA_BASE_VAR_FLAG_SETTABLE, OPAL_INFO_LVL_2, MCA_BASE_VAR_SCOPE_ALL_EQ,
            static_cast<void*>(&framework.framework_selection));
    }
    mca_base_var_source_t source = MCA_BASE_VAR_SOURCE_DEFAULT;
    const char* file = nullptr;
    mca_base_var_get_value(index, nullptr, &source, &file);
    const bool from_file =
        file && (source == MCA_BASE_VAR_SOURCE_FILE || source == MCA_BASE_VAR_SOURCE_OVERRIDE);
    return {variable_text(framework.framework_name), from_file ? file : ""};
}

// Open MPI 4.1 has a BTL of the same name.
bool is_ours(const std::filesystem::path& component) {
    std::error_code error;
    return exists(weakly_canonical(component, error).parent_path() / "libopenib.so", error);
}

// Without loading any. The first of a name on the component path hides the others.
std::vector<std::string> installed_btls() {
    std::vector<std::string> names;
    for (auto* linked = opal_btl_base_framework.framework_static_components; linked && *linked;
         ++linked) {
        names.emplace_back(static_component(*linked).mca_component_name);
    }
    opal_list_t* files = nullptr;
    if (mca_base_component_repository_get_components(&opal_btl_base_framework, &files) !=
        OPAL_SUCCESS) {
        return names;
    }
    mca_base_component_repository_item_t* file = nullptr;
    OPAL_LIST_FOREACH(file, files, mca_base_component_repository_item_t) {
        const std::string name = file->ri_name;
        if (name != "openib" || is_ours(std::string(file->ri_path) + ".so")) names.push_back(name);
    }
    return names;
}

}  // namespace

// All are text: Open MPI's own conversion takes "4x" for 4 and "ten" for 0.
void register_variable(const Parameter& parameter) {
    // Open MPI owns each string, and writes to these slots until its own end.
    static auto& slots = *new std::map<std::string, char*>;
    if (find_variable(parameter.full_name())) return;
    char*& slot = slots[parameter.full_name()];
    slot = parameter.initial.empty() ? nullptr : const_cast<char*>(parameter.initial.c_str());
    const int index = mca_base_var_register(
        parameter.framework == "btl" ? "opal" : "ompi", parameter.framework.c_str(), "openib",
        parameter.name.c_str(), parameter.help.c_str(), MCA_BASE_VAR_TYPE_STRING, nullptr, 0,
        mca_base_var_flag_t{}, level_of(parameter), MCA_BASE_VAR_SCOPE_READONLY,
        static_cast<void*>(&slot));
    if (!parameter.synonym.empty())
        register_synonym(index, "btl", "openib", parameter.synonym.c_str());
    if (parameter.name == "want_fork_support")
        register_synonym(index, "opal_common", "verbs", "want_fork_support");
}

// A CUDA build of Open MPI registers the cuda_* limits itself, as numbers.
std::string variable_text(const std::string& full_name) {
    const mca_base_var_t* variable = find_variable(full_name);
    if (!variable || variable->mbv_type != MCA_BASE_VAR_TYPE_STRING) return {};
    const char* text = value_of<char*>(*variable);
    return text != nullptr ? text : "";
}

std::vector<std::string> misspelt_variables() {
    std::vector<std::string> known;
    for (int index = 0; index < mca_base_var_get_count(); ++index) {
        const mca_base_var_t* variable = nullptr;
        if (mca_base_var_get(index, &variable) == OPAL_SUCCESS)
            known.emplace_back(variable->mbv_full_name);
    }
    return find_misspellings(names_set_by_user(variable_text("mca_base_param_files")), known);
}

Selection read_selection(bool ulfm) {
    const auto priority = parse_integer(bare_value(variable_text("mtl_openib_priority")));
    return {.pml = list_of(ompi_pml_base_framework),
            .mtl = list_of(ompi_mtl_base_framework),
            .btl = list_of(opal_btl_base_framework),
            .installed_btls = installed_btls(),
            .ulfm = ulfm,
            .mtl_outranks_ob1 = priority.value_or(0) > kPriorityOfOb1,
            .mtl_stands_aside = priority == 0};
}

}  // namespace openib
