#include "ompi/mca/osc/openib/options.h"

#include <fmt/format.h>

#include <array>
#include <climits>

#include "btl_openib/base/error.h"
#include "btl_openib/base/text.h"
#include "opal/mca/common/openib/parameter_values.h"
#include "opal/mca/common/openib/runtime.h"

namespace openib::osc {
namespace {

// All are text, because Open MPI's own conversion takes "4x" for 4.
struct Option {
    const char* name;
    const char* initial;
    const char* help;
    void (*read)(std::string_view, Options&);
    char* text = nullptr;  // Open MPI's
};

std::array option_table = {
    Option{"priority", "110", "Above 101, windows go to openib wherever it carries the job",
           [](std::string_view text, Options& to) { to.priority = read_number(text, 0, 1000); }},
    Option{"shared_memory", "true",
           "The ranks of a host reach each other's parts of an allocated window with the processor",
           [](std::string_view text, Options& to) { to.shared_memory = read_flag(text); }},
    Option{"defer_locks", "true",
           "MPI_Win_lock of a remote rank returns at once, and the lock travels with the "
           "operations that follow",
           [](std::string_view text, Options& to) { to.defer_locks = read_flag(text); }},
    Option{"gather_limit", "512",
           "Up to this many ranks learn of each other's memory when a window is made; more ask at "
           "their first access",
           [](std::string_view text, Options& to) {
               to.gather_limit = read_number(text, 0, INT_MAX);
           }},
    Option{"replace_rdma", "true", "No effect: osc/rdma cannot run over the openib BTL",
           [](std::string_view, Options&) {}},
};

}  // namespace

void register_options() {
    for (Option& option : option_table) {
        if (mca_base_var_find("ompi", "osc", "openib", option.name) >= 0) continue;
        option.text = const_cast<char*>(option.initial);
        mca_base_var_register("ompi", "osc", "openib", option.name, option.help,
                              MCA_BASE_VAR_TYPE_STRING, nullptr, 0, mca_base_var_flag_t{},
                              OPAL_INFO_LVL_4, MCA_BASE_VAR_SCOPE_READONLY,
                              static_cast<void*>(&option.text));
    }
}

Options read_options() {
    Options result;
    for (const Option& option : option_table) {
        const std::string_view text = bare_value(option.text ? option.text : "");
        try {
            option.read(text.empty() ? option.initial : text, result);
        } catch (const Error& error) {
            HostLog().report("osc-options", fmt::format("osc_openib_{} is {}: {}", option.name,
                                                        quote(text), error.what()));
            Runtime::abort_job();
        }
    }
    return result;
}

}  // namespace openib::osc
