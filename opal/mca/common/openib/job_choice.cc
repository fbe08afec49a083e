#include "opal/mca/common/openib/job_choice.h"

#include <fmt/format.h>

#include <thread>

#include "opal/mca/common/openib/patches/ob1_priority.h"
#include "opal/mca/common/openib/runtime.h"
#include "opal/mca/common/openib/variables.h"

namespace openib {
namespace {

const char* const kChoiceKey = "openib.choice";
constexpr int kChoiceWaitSeconds = 2;

Choice own_choice;
ompi_hook_base_component_t init_hooks;

// Open MPI compares every rank's PML with rank 0's, and fails MPI_Init without giving a cause.
void report_disagreement() {
    if (OPAL_PROC_MY_NAME.vpid == 0 || selected_pml().empty()) return;
    if (published_pml(OPAL_PROC_MY_NAME.jobid).value_or(selected_pml()) == selected_pml()) return;
    const auto published = modex_get({OPAL_PROC_MY_NAME.jobid, 0}, kChoiceKey, kChoiceWaitSeconds);
    if (!published && !own_choice.named()) return;
    const std::string first =
        published ? std::string(reinterpret_cast<const char*>(published->data()), published->size())
                  : "does not have openib's components";
    if (first == "chose " + own_choice.describe()) return;
    HostLog().report("choice", fmt::format("this host chose {}. Rank 0's host {}. Give every host "
                                           "the same installation and parameter files.",
                                           own_choice.describe(), first));
    std::this_thread::sleep_for(std::chrono::seconds(1));  // lets the rank that prints get there
}

void report_unmet_choice() {
    static bool reported = false;
    const bool has_no_port = Runtime::was_wanted() && !Runtime::running();  // and has said so
    if (OPAL_PROC_MY_NAME.vpid != 0 || !own_choice.named() || has_no_port) return;
    std::string other = fmt::format("pml/{}", selected_pml());
    if (other == "pml/cm") {
        const std::string mtl = selected_mtl();
        if (mtl == "openib") return;
        other = fmt::format("mtl/{}", mtl);
    } else if (other == "pml/ob1" && Runtime::running()) {
        if (!own_choice.mtl_named) return;
        other = "openib's BTL";
    }
    const bool outranked = own_choice.layer == Choice::kMtl ||
                           (own_choice.layer == Choice::kBtl && other != "openib's BTL");
    if (std::exchange(reported, true)) return;
    HostLog().announce(fmt::format("{} was named, but {} carries the job, because {}.",
                                   own_choice.mtl_named ? "openib's MTL" : "openib", other,
                                   outranked ? "Open MPI ranks it higher" : own_choice.reason));
}

}  // namespace

int follow_choice() noexcept {
    own_choice = choose(read_selection(ulfm_enabled()));
    if (own_choice.layer == Choice::kBtl && own_choice.named())
        patches::set_ob1_priority(kChosenPriority);
    if (OPAL_PROC_MY_NAME.vpid == 0) {
        const std::string text = "chose " + own_choice.describe();
        modex_put(kChoiceKey, std::as_bytes(std::span(text)));
    }
    init_hooks.hookm_mpi_init_bottom = [](int, char**, int, int*) {
        if (Runtime* runtime = Runtime::running()) runtime->transport().look();
        report_unmet_choice();
    };
    init_hooks.hookm_mpi_init_error = [](int, char**, int, int*) { report_disagreement(); };
    ompi_hook_base_register_callbacks(&init_hooks);
    return OPAL_SUCCESS;
}

const Choice& job_choice() { return own_choice; }

// Without a fence that collects the ranks' data, asking for rank 0's would load its host.
void check_choice() {
    report_unmet_choice();
    if (own_choice.named() && opal_pmix_collect_all_data && !opal_pmix_base_async_modex)
        report_disagreement();
}

}  // namespace openib
