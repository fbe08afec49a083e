#include "ompi/mca/mtl/openib/options.h"

#include <fmt/format.h>

#include <array>

#include "btl_openib/base/error.h"
#include "btl_openib/base/text.h"
#include "opal/mca/common/openib/parameter_values.h"

namespace openib::mtl {
namespace {

constexpr int64_t kLargestEagerLimit = int64_t{1} << 20;
constexpr int64_t kLargestUnexpectedLimit = int64_t{1} << 50;

// All are text, because Open MPI's own conversion takes "4x" for 4.
struct Option {
    const char* name;
    const char* initial;
    const char* help;
    void (*read)(std::string_view, Options&);
    char* text = nullptr;  // Open MPI's
};

std::array option_table = {
    Option{"priority", "10", "Above 20, the MTL is chosen instead of pml/ob1 without being named",
           [](std::string_view text, Options& to) { to.priority = read_number(text, 0, 100); }},
    Option{"eager_limit", "auto",
           "The largest message that crosses an adapter before its receive is posted; auto is "
           "what fits one receive buffer",
           [](std::string_view text, Options& to) {
               if (text != "auto") to.eager_limit = read_number(text, 0, kLargestEagerLimit);
           }},
    Option{"unexpected_limit", "256m",
           "Bytes of messages that a process keeps for receives not yet posted; beyond their "
           "share of it, senders wait for the receive",
           [](std::string_view text, Options& to) {
               to.unexpected_limit = read_number(text, 0, kLargestUnexpectedLimit);
           }},
    Option{"background_threshold", "256k",
           "Bytes from which a posted receive gets its message while the program is outside MPI; "
           "0 is never",
           [](std::string_view text, Options& to) {
               const int64_t bytes = read_number(text, 0, INT64_MAX);
               to.background_threshold = bytes == 0 ? SIZE_MAX : bytes;
           }},
    Option{"shared_memory", "true",
           "Reach ranks on this host through Open MPI's shared-memory BTL, if that is selected",
           [](std::string_view text, Options& to) { to.shared_memory = read_flag(text); }},
    Option{"shortcuts", "true",
           "Take plain sends and receives of contiguous data before pml/cm builds a request",
           [](std::string_view text, Options& to) { to.shortcuts = read_flag(text); }},
    Option{"rewind_buffered", "true",
           "Correct pml/cm, which sends stale data when a request of MPI_Bsend_init is restarted",
           [](std::string_view text, Options& to) { to.rewind_buffered = read_flag(text); }},
};

}  // namespace

void register_options(const mca_base_component_t* component) {
    for (Option& option : option_table) {
        option.text = const_cast<char*>(option.initial);
        mca_base_component_var_register(component, option.name, option.help,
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
            if (!text.empty()) option.read(text, result);
        } catch (const Error& error) {
            throw Error(
                fmt::format("mtl_openib_{} is {}: {}", option.name, quote(text), error.what()));
        }
    }
    return result;
}

}  // namespace openib::mtl
