#include "opal/mca/common/openib/transport_watch.h"

#include "opal/mca/common/openib/patches/shared_memory_btl.h"
#include "opal/mca/common/openib/runtime.h"

namespace openib {
namespace {

void add_btls_of(ProcessName peer, std::set<std::string>& names) {
    const auto* process = reinterpret_cast<ompi_proc_t*>(ompi_proc_lookup(to_opal_name(peer)));
    if (!process) return;
    const auto* endpoint =
        static_cast<mca_bml_base_endpoint_t*>(process->proc_endpoints[OMPI_PROC_ENDPOINT_TAG_BML]);
    if (!endpoint) return;
    for (const auto& each : std::span(endpoint->btl_send.bml_btls, endpoint->btl_send.arr_size))
        names.emplace(each.btl->btl_component->btl_version.mca_component_name);
}

}  // namespace

// pml/monitoring and pml/v take the selected component's place, but not its place in the list.
std::string selected_pml() {
    opal_list_t* open = &ompi_pml_base_framework.framework_components;
    if (!mca_pml_base_selected_component.pmlm_init || opal_list_get_size(open) != 1) return {};
    return reinterpret_cast<mca_base_component_list_item_t*>(opal_list_get_first(open))
        ->cli_component->mca_component_name;
}

std::string selected_mtl() {
    if (selected_pml() != "cm" || !ompi_mtl_base_selected_component) return {};
    return ompi_mtl_base_selected_component->mtl_version.mca_component_name;
}

// Rank 0 of every job publishes the name, with a final null byte.
std::optional<std::string> published_pml(uint32_t job) {
    constexpr int kWaitSeconds = 5;
    const auto name = modex_get({job, 0}, "pml.base.2.0", kWaitSeconds);
    if (!name || name->empty()) return std::nullopt;
    return std::string(reinterpret_cast<const char*>(name->data()), name->size() - 1);
}

TransportWatch::TransportWatch(bool mtl_uses_shared_memory)
    : chosen_{.shared_memory_btl = std::string(kSharedMemoryBtl),
              .mtl_uses_shared_memory = mtl_uses_shared_memory,
              .has_neighbours = opal_process_info.num_local_peers != 0} {
    show();
    opal_progress_register(look_once);
}

TransportWatch::~TransportWatch() { opal_progress_unregister(look_once); }

void TransportWatch::expect_choice(ProcessName peer) {
    if (peer == to_process_name(OPAL_PROC_MY_NAME)) return;
    const std::lock_guard hold(mutex_);
    new_peers_.push_back(peer);
    opal_progress_register(look_once);
}

Transport TransportWatch::look() {
    const std::lock_guard hold(mutex_);
    if (selected_pml().empty()) return transport_;
    opal_progress_unregister(look_once);
    chosen_.pml = selected_pml();
    chosen_.mtl = selected_mtl();
    chosen_.shared_memory_btl_runs = patches::SharedMemoryBtl::is_running();
    for (const ProcessName peer : std::exchange(new_peers_, {}))
        add_btls_of(peer, chosen_.btls_with_peers);
    transport_ = name_transport(chosen_);
    show();
    return transport_;
}

void TransportWatch::show() {
    for (size_t at = 0; at < shown_.size(); ++at)
        shown_[at] = {transport_.*kTransportFields[at].second};
}

status::Entries TransportWatch::status() const {
    status::Entries fields;
    for (size_t at = 0; at < shown_.size(); ++at)
        fields.push_back(text(kTransportFields[at].first, status::place_of(shown_[at])));
    return {object("transport", status::kRow<TransportWatch>, fields)};
}

int TransportWatch::look_once() noexcept {
    if (Runtime* runtime = Runtime::running()) runtime->transport().look();
    return 0;
}

}  // namespace openib
