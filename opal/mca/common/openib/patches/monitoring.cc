#include "opal/mca/common/openib/patches/monitoring.h"

#include <mutex>
#include <span>
#include <unordered_map>

#include "opal/mca/common/openib/patches/pml_table.h"

namespace openib::patches {
namespace {

PmlEntry<mca_pml_base_module_isend_init_fn_t> init_of_monitoring;
PmlEntry<mca_pml_base_module_start_fn_t> start_of_monitoring;

// Entries stay: pml/cm uses a request's address again only for a later send.
std::mutex descriptions_mutex;
std::unordered_map<const ompi_request_t*, mca_pml_base_request_t> descriptions;

int init_and_describe(const void* buffer, size_t count, ompi_datatype_t* type, int peer, int tag,
                      mca_pml_base_send_mode_t mode, ompi_communicator_t* communicator,
                      ompi_request_t** request) noexcept {
    if (const int error = init_of_monitoring.original(buffer, count, type, peer, tag, mode,
                                                      communicator, request))
        return error;
    const std::lock_guard hold(descriptions_mutex);
    mca_pml_base_request_t& description = descriptions[*request];
    description.req_ompi.req_type = OMPI_REQUEST_PML;
    description.req_type = MCA_PML_REQUEST_SEND;
    description.req_count = count;
    description.req_datatype = type;
    description.req_peer = peer;
    description.req_comm = communicator;
    return OMPI_SUCCESS;
}

ompi_request_t* description_of(const ompi_request_t* request) {
    const std::lock_guard hold(descriptions_mutex);
    const auto found = descriptions.find(request);
    return found == descriptions.end() ? nullptr : &found->second.req_ompi;
}

// pml/monitoring passes the description on. pml/cm takes its type for that of a send that is not
// persistent, and refuses it untouched.
int count_and_start(size_t count, ompi_request_t** requests) noexcept {
    for (const ompi_request_t* request : std::span(requests, count)) {
        if (ompi_request_t* description = description_of(request))
            start_of_monitoring.original(1, &description);
    }
    return start_of_monitoring.original(count, requests);
}

}  // namespace

void show_sends_to_monitoring() {
    if (selected_pml_name() != "monitoring") return;
    init_of_monitoring.install(mca_pml.pml_isend_init, init_and_describe);
    start_of_monitoring.install(mca_pml.pml_start, count_and_start);
}

void leave_monitoring() {
    start_of_monitoring.remove();
    init_of_monitoring.remove();
    descriptions.clear();
}

}  // namespace openib::patches
