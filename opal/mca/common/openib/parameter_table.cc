#include "opal/mca/common/openib/parameter_table.h"

#include "btl_openib/base/error.h"
#include "btl_openib/base/limits.h"
#include "btl_openib/base/text.h"
#include "btl_openib/fabric/receive_queues.h"
#include "opal/mca/common/openib/parameter_builder.h"

#define SETTING(member) \
    [](Settings & settings) -> auto& { return settings.member; }
#define ENGINE(member) SETTING(engine.member)

namespace openib {
namespace {

constexpr int64_t kMostPriority = 100;
constexpr int64_t kMostQueueDepth = 1 << 22;

uint16_t read_pkey(std::string_view text) { return read_number(text, 0, 0xffff) & 0x7fff; }

std::optional<uint32_t> read_inline_size(std::string_view text) {
    const int64_t bytes = read_number(text, -1, INT32_MAX);
    return bytes < 0 ? std::nullopt : std::optional<uint32_t>(bytes);
}

std::optional<uint8_t> read_traffic_class(std::string_view text) {
    const int64_t number = read_number(text, -1, UINT8_MAX);
    return number < 0 ? std::nullopt : std::optional<uint8_t>(number);
}

std::optional<bool> read_optional_flag(std::string_view text) {
    const int flag = read_flag_or_auto(text);
    return flag < 0 ? std::nullopt : std::optional<bool>(flag == 1);
}

std::optional<size_t> read_eager_limit(std::string_view text) {
    if (equal_ignoring_case(text, "auto")) return std::nullopt;
    return read_number(text, 0, kMaxMessageSize);
}

size_t read_threshold(std::string_view text) {
    const int64_t bytes = read_number(text, 0, INT64_MAX);
    return bytes == 0 ? SIZE_MAX : bytes;
}

Summary read_summary(std::string_view text) {
    if (equal_ignoring_case(text, "total")) return Summary::kTotal;
    if (equal_ignoring_case(text, "json")) return Summary::kJson;
    try {
        return read_flag(text) ? Summary::kRanks : Summary::kNone;
    } catch (const Error&) {
        throw Error("expected true, false, total or json");
    }
}

void add_ports(ParameterBuilder& add) {
    add.topic("Ports");
    add.text("if_include", ENGINE(fabric.if_include),
             "Use only these devices or ports, such as mlx5_0,mlx5_1:2. Set at most one of this "
             "and if_exclude");
    add.text("if_exclude", ENGINE(fabric.if_exclude), "Skip these devices or ports");
    add.text("ipaddr_include", ENGINE(fabric.ipaddr_include),
             "Use only RoCE and iWARP addresses in these IPv4 or IPv6 networks, such as "
             "10.1.0.0/16. Set at most one of this and ipaddr_exclude");
    add.text("ipaddr_exclude", ENGINE(fabric.ipaddr_exclude),
             "Skip RoCE and iWARP addresses in these networks");
    add.flag("allow_ib", ENGINE(fabric.allow_ib), "Use ports with an InfiniBand link layer");
    add.converted("device_type", ENGINE(fabric.device_type), read_device_type, "all",
                  "Devices to use: all, infiniband (which covers RoCE) or iwarp");
    add.limit("max_btls", ENGINE(fabric.max_ports), "Most ports to use; -1 is no cap");
    add.flag("ignore_locality", ENGINE(fabric.ignore_locality),
             "Do not put first the adapters that are nearest to a bound process");
    add.flag("warn_nonexistent_if", ENGINE(fabric.warn_nonexistent_if),
             "Report a filter entry that matches nothing");
    add.text("device_param_files", ENGINE(fabric.device_param_files),
             "INI files with per-device overrides, separated by colons and read in order")
        .also("hca_param_files");
}

void add_paths(ParameterBuilder& add) {
    add.topic("Paths");
    add.text(
        "gid_index", ENGINE(fabric.gid),
        "The GID to use: a table index, an interface name or a network. Unset chooses per peer");
    add.converted("pkey", ENGINE(fabric.pkey), read_pkey, "0",
                  "Partition key, with or without the membership bit; 0 chooses one that both "
                  "ends have")
        .also("ib_pkey_val");
    add.flag("allow_different_subnets", ENGINE(fabric.allow_different_subnets),
             "Pair InfiniBand ports whatever their subnet prefixes");
    add.converted("mtu", ENGINE(fabric.mtu_bytes), read_mtu, "",
                  "Largest path MTU: 256 to 4096 bytes, or the codes 1 to 5. Unset takes the INI "
                  "value or the port's")
        .also("ib_mtu");
    add.clamped("ib_service_level", ENGINE(queue_pair.service_level), 15, "Service level, 0 to 15");
    add.custom("ib_path_record_service_level", "false",
               "Take the service level from the route, by preferring rdmacm to other methods. That "
               "is never used on InfiniBand",
               [](std::string_view text, Reading& in) { in.wants_path_record = read_flag(text); });
    add.converted("traffic_class", ENGINE(queue_pair.traffic_class), read_traffic_class, "-1",
                  "Traffic class of routed packets; on RoCE v2, 4 times the DSCP value. -1 takes "
                  "the class that the site has set for the port, or 0");
}

void add_connections(ParameterBuilder& add) {
    add.topic("Connecting");
    add.custom(
        "cpc_include", "", "Connect only by these methods, of udcm, rdmacm and pmix",
        [](std::string_view text, Reading& in) { in.included_carriers = read_carriers(text); });
    add.custom(
        "cpc_exclude", "", "Never connect by these methods; cpc_include overrides it",
        [](std::string_view text, Reading& in) { in.excluded_carriers = read_carriers(text); });
    add.number("connect_udcm_priority", ENGINE(carriers.datagram_priority), 0, kMostPriority,
               "Priority of connecting by UD datagrams, up to 100; 0 bars it");
    add.number("connect_rdmacm_priority", ENGINE(carriers.rdmacm_priority), 0, kMostPriority,
               "Priority of connecting through librdmacm, up to 100; 0 bars it");
    add.number("connect_pmix_priority", ENGINE(carriers.name_service_priority), 0, kMostPriority,
               "Priority of connecting through the PMIx name service, up to 100; 0 bars it");
    add.ticks("connect_udcm_timeout", ENGINE(carriers.datagram_resend),
              "Microseconds before a handshake datagram is sent again");
    add.number("connect_udcm_max_retry", ENGINE(carriers.datagram_attempts), 1, INT32_MAX,
               "Attempts at sending a handshake datagram");
    add.number("connect_udcm_recv_count", ENGINE(carriers.datagram_receives), 1, kMostQueueDepth,
               "Receive buffers for handshake datagrams, per port");
    add.number("connect_rdmacm_port", ENGINE(carriers.rdmacm_port), 0, UINT16_MAX,
               "Port on which librdmacm listens; 0 is any");
    add.ticks("connect_rdmacm_resolve_timeout", ENGINE(carriers.rdmacm_resolve_timeout),
              "Milliseconds allowed for resolving an address or a route");
}

void add_queue_pairs(ParameterBuilder& add) {
    add.topic("Queue pairs");
    add.clamped("ib_timeout", ENGINE(queue_pair.ack_timeout), 31,
                "The adapter resends after 4.096 us times 2 to this power, up to 31");
    add.clamped("ib_retry_count", ENGINE(queue_pair.retry_count), 7,
                "Resends by the adapter before a queue pair fails, up to 7");
    add.clamped("ib_rnr_retry", ENGINE(queue_pair.rnr_retry), 7,
                "Resends when the receiver has no buffer; 7 is endless");
    add.clamped("ib_min_rnr_timer", ENGINE(queue_pair.min_rnr_timer), 31,
                "Wait before such a resend, as a verbs timer code up to 31");
    add.number("ib_qp_ous_rd_atom", ENGINE(queue_pair.reads_in_flight), 1, UINT8_MAX,
               "RDMA reads and atomics in flight per queue pair, within the device's limit");
    add.custom("ib_max_rdma_dst_ops", "", "A further cap on ib_qp_ous_rd_atom",
               [](std::string_view text, Reading& in) {
                   uint8_t& reads = in.settings.engine.queue_pair.reads_in_flight;
                   reads = std::min<int64_t>(reads, read_number(text, 1, INT32_MAX));
               });
    add.number("send_queue_depth", ENGINE(queue_pair.send_depth), 0, kMostQueueDepth,
               "Work requests per send queue, within the device's limit; 0 chooses by job size");
    add.number("cq_size", ENGINE(queue_pair.cq_size), 0, INT32_MAX,
               "Least depth of a completion queue, within the device's limit")
        .also("ib_cq_size");
    add.converted("max_inline_data", ENGINE(queue_pair.max_inline), read_inline_size, "-1",
                  "Most bytes sent inside a work request; -1 takes the INI value, or probes")
        .also("ib_max_inline_data");
    add.converted("backend", ENGINE(queue_pair.fastest_backend), read_backend, "auto",
                  "Fastest way to post and poll that may be used: classic, extended or direct; "
                  "auto allows all");
}

void add_messages(ParameterBuilder& add) {
    add.topic("Messages");
    add.converted("receive_queues", ENGINE(receives), parse_receive_queues, "",
                  "Receive buffers, such as S,12288,1024 (shared) or P,12288,64 (per peer). Of "
                  "several entries the last decides. Unset takes the INI value, or chooses");
    add.flag("enable_srq_resize", ENGINE(grow_shared_receives),
             "Start a shared receive queue with few buffers and add more as traffic asks");
    add.converted("use_eager_rdma", ENGINE(use_rings), read_optional_flag, "-1",
                  "Give busy peers a ring that they write small messages into; -1 takes the INI "
                  "value, or on");
    add.number("eager_rdma_threshold", ENGINE(ring_threshold), 0, INT32_MAX,
               "Messages from a peer before it gets a ring");
    add.number("max_eager_rdma", ENGINE(max_rings), 0, INT32_MAX, "Most peers that have a ring");
    add.number("eager_rdma_num", ENGINE(ring_slots), 1, UINT16_MAX, "Slots in a ring");
    add.flag("use_message_coalescing", ENGINE(coalesce),
             "Pack together small messages that are already waiting to be sent");
    add.limit("free_list_max", ENGINE(max_pool_buffers),
              "Most buffers in each send pool; -1 leaves it to the memlock limit");
}

void add_memory(ParameterBuilder& add) {
    add.topic("Memory and RDMA");
    add.flag("cache_registrations", ENGINE(cache_registrations),
             "Keep buffers registered for reuse; mpi_leave_pinned=0 also turns this off");
    add.number("max_cached_bytes", ENGINE(max_cached_bytes), 0, INT64_MAX,
               "Most bytes kept registered for reuse; 0 leaves it to the memlock limit");
    add.flag("abort_not_enough_reg_mem", ENGINE(require_pinnable_memory),
             "Refuse to start if the memlock limit is under 75% of the machine's memory");
    add.flag(
        "relaxed_ordering", ENGINE(relaxed_ordering),
        "Let PCIe reorder the adapter's accesses to message buffers; never to rings or windows");
    add.converted("want_fork_support", ENGINE(fabric.fork_support), read_flag_or_auto, "-1",
                  "Ask libibverbs for fork safety: -1 tries, 0 does not, 1 requires it");
    add.number("max_hw_msg_size", ENGINE(max_rdma_size), 0, INT64_MAX,
               "Most bytes in one RDMA request; 0 takes the port's limit");
    add.custom(
        "atomics", "auto",
        "Who applies a window's atomics: software (the target process), adapter (whose "
        "atomics do not outlive a link), or auto (the target, unless the window's hint asks "
        "for the adapter)",
        [](std::string_view text, Reading& in) { in.settings.atomics = read_atomics_mode(text); });
}

void add_links(ParameterBuilder& add) {
    add.topic("Links and datagrams");
    add.number(
        "max_links", ENGINE(max_links), 0, INT32_MAX,
        "Most connected queue pairs per process, at least 2; 0 is 64 beside datagrams, else 256. "
        "The adapter and the memlock limit can lower it");
    add.converted(
        "use_datagrams", ENGINE(use_datagrams), read_optional_flag, "-1",
        "Reach peers without a link by datagrams; -1 does if the job has more peers than links");
    add.number(
        "promotion_threshold", ENGINE(promotion_threshold), 1, INT32_MAX,
        "Datagrams to and from a peer before it is offered a link; a large message counts as 64");
    add.seconds("idle_link_timeout", ENGINE(idle_link_timeout),
                "Seconds without traffic before a link is closed; 0 is no limit");
}

void add_gpus(ParameterBuilder& add) {
    add.topic("GPUs");
    add.converted(
        "gpu_direct", SETTING(gpu.direct), read_optional_flag, "-1",
        "Let the adapters reach GPU memory if they can; -1 does if one shares a PCI bridge with "
        "the GPU or the GPU's link is coherent, and 1 also reports a refusal");
    add.number(
        "gpu_cached_bytes", SETTING(gpu.cached_bytes), 0, INT64_MAX,
        "Most bytes of GPU memory kept registered for reuse; with CUDA, whole allocations count");
    add.text("gpu_kernel_config_file", SETTING(gpu.kernel_config),
             "The kernel's build configuration, which decides on ROCm's dma-buf; by default it is "
             "sought in /boot and /lib/modules");
    add.number("gpu_staging_bytes", SETTING(gpu.staging_bytes), int64_t{64} << 10,
               int64_t{512} << 20,
               "Host memory through which a process moves GPU buffers, from 64k to 512m");
    add.flag("gpu_keep_context", SETTING(keep_cuda_context),
             "Give a thread back the CUDA context that Open MPI takes from it for pooled or "
             "mapped memory");
    add.flag("gpu_locate_data", SETTING(locate_gpu_data),
             "Have Open MPI tell a GPU's buffer by where the datatype puts its data, and not by "
             "the address passed");
}

void add_rails(ParameterBuilder& add) {
    add.topic("Rails and failover");
    add.number("max_rails", ENGINE(max_rails), 1, kMaxRails, "Most pairs of ports used per peer");
    add.number(
        "queue_pairs_per_rail", ENGINE(queue_pairs_per_rail), 0, kMaxQueuePairsPerRail,
        "Queue pairs that share a rail's large transfers; 0 is one for each 200 Gb/s, and at "
        "least two on a bond");
    add.number("stripe_threshold", ENGINE(stripe_threshold), 0, INT64_MAX,
               "Bytes from which a transfer is split over the rails");
    add.flag("failover", ENGINE(failover),
             "After a link fails, reconnect or move to another rail rather than end the job");
    add.seconds("link_timeout", ENGINE(link_timeout),
                "Seconds without an answer on a rail before it counts as failed; 0 is no limit");
    add.seconds("reconnect_timeout", ENGINE(reconnect_timeout),
                "Seconds of trying to reach a peer again before giving up; 0 is no limit");
    add.flag("wait_for_stopped", ENGINE(wait_for_stopped),
             "Wait past reconnect_timeout for a rank of the job that is stopped, as in a debugger");
    add.seconds("close_timeout", ENGINE(close_timeout),
                "Seconds that MPI_Finalize waits for peers that need nothing more from it");
}

void add_mtl(ParameterBuilder& add) {
    add.topic("The MTL", "mtl");
    add.converted("eager_limit", SETTING(mtl.eager_limit), read_eager_limit, "auto",
                  "The largest message that crosses an adapter before its receive is posted. auto "
                  "is btl_openib_eager_limit if that is set, or else what fits one receive buffer");
    add.number("unexpected_limit", SETTING(mtl.unexpected_limit), 0, int64_t{1} << 50,
               "Bytes of messages that a process keeps for receives not yet posted; beyond it, "
               "senders wait for as long as the process receives from them or is outside MPI");
    add.converted("background_threshold", SETTING(mtl.background_threshold), read_threshold,
                  fmt::to_string(MtlSettings().background_threshold),
                  "Bytes from which a posted receive gets its message while the program is outside "
                  "MPI; 0 is never");
    add.flag("shared_memory", SETTING(mtl.shared_memory),
             "Reach ranks on this host through Open MPI's shared-memory BTL, if that is selected");
    add.flag("shortcuts", SETTING(mtl.shortcuts),
             "Take plain sends and receives of contiguous data before pml/cm builds a request");
    add.flag(
        "rewind_buffered", SETTING(mtl.rewind_buffered),
        "Correct pml/cm, which sends stale data when a request of MPI_Bsend_init is restarted");
    add.number("priority", SETTING(mtl.priority), 0, kMostPriority,
               "Unless a PML is named: above 20, the MTL carries the job whatever btl selects; at "
               "0, the BTL takes its place");
}

void add_windows(ParameterBuilder& add) {
    add.topic("Windows", "osc");
    add.flag("shared_memory", SETTING(windows.shared_memory),
             "The ranks of a host reach each other's parts of an allocated window with the "
             "processor, if /dev/shm has room");
    add.flag("defer_locks", SETTING(windows.defer_locks),
             "MPI_Win_lock of a remote rank returns at once, and the lock travels with the "
             "operations that follow");
    add.number("gather_limit", SETTING(windows.gather_limit), 0, INT32_MAX,
               "Up to this many ranks learn of each other's memory when a window is made, at 72 "
               "bytes a rank; more ask at their first access");
    add.number("priority", SETTING(windows.priority), 0, 1000,
               "Among one-sided components. It is at most 21 where openib does not carry the job");
}

void add_diagnostics(ParameterBuilder& add) {
    add.topic("Diagnostics");
    add.converted("summary", SETTING(summary), read_summary, "false",
                  "Print each rank's traffic and the job's, with hints, at the end. Also total, "
                  "for the job's alone, or json");
    add.text("health_file", SETTING(health.file),
             "Append each link-health event to this file as a line of JSON; %h is the host, and %u "
             "the user's id");
    add.flag("health_syslog", SETTING(health.syslog), "Send each link-health event to syslog");
    add.seconds("health_interval", SETTING(health.interval),
                "Least seconds between two of a host's sums of link-health events on stderr");
    add.flag("verbose", SETTING(verbose),
             "Print the ports, and the path chosen for each peer, as btl_base_verbose does");
    add.custom("memory_registration_verbose", "false", "The same as verbose",
               [](std::string_view text, Reading& in) { in.settings.verbose |= read_flag(text); });
}

void add_without_effect(ParameterBuilder& add) {
    add.topic("Accepted without effect");
    add.no_effect("connect_rdmacm_retry_count", "attempts go on until reconnect_timeout");
    add.no_effect("rroce_enable", "routed RoCE v2 is always allowed");
    add.no_effect("psn", "each connection chooses its own first packet number").also("ib_psn");
    for (const char* name : {"btls_per_lid", "max_lmc"}) {
        add.no_effect(name, "there is one module, and each port is one rail on its base LID");
    }
    for (const char* name : {"enable_apm_over_lmc", "enable_apm_over_ports"}) {
        add.unsupported(name, "btl_openib_failover takes the place of automatic path migration");
    }
    add.no_effect("connect_rdmacm_reject_causes_connect_error",
                  "it worked around a fault in obsolete drivers");
    for (const char* name : {"free_list_num", "free_list_inc"}) {
        add.no_effect(name, "pools start small and grow with the traffic");
    }
    add.no_effect("buffer_alignment", "buffers are always aligned to a cache line");
    for (const char* name :
         {"poll_cq_batch", "cq_poll_ratio", "eager_rdma_poll_ratio", "hp_cq_poll_per_progress"}) {
        add.no_effect(name, "polling has a fixed batch size and no priorities to balance");
    }
    add.no_effect("use_async_event_thread", "the adapter's events are always watched");
    for (const char* name : {"rcache", "mpool_hints", "reg_mru_len"}) {
        add.no_effect(name, "openib has its own pools and cache; see max_cached_bytes");
    }
    add.no_effect("allow_max_memory_registration", "only the memlock limit bounds registration");
    add.no_effect("warn_default_gid_prefix",
                  "the handshake tells apart fabrics that have the same prefix");
    add.no_effect("warn_no_device_params_found", "limits come from the device, not from a table")
        .also("warn_no_hca_params_found");
    const char* const no_gpu = "the gpu_* parameters govern GPU memory";
    add.unsupported("want_cuda_gdr", no_gpu);
    for (const char* name : {"cuda_async_send", "cuda_async_recv", "cuda_eager_limit",
                             "cuda_rdma_limit", "cuda_max_send_size"}) {
        add.no_effect(name, no_gpu);
    }
    add.topic("Accepted without effect", "osc");
    add.no_effect("replace_rdma", "osc/rdma cannot run over the openib BTL");
}

void settle_carriers(Reading& reading) {
    CarrierConfig& carriers = reading.settings.engine.carriers;
    const unsigned allowed =
        reading.included_carriers != 0 ? reading.included_carriers : ~reading.excluded_carriers;
    bool any = false;
    for (const auto& [kind, priority] :
         {std::pair{CarrierKind::kDatagram, &carriers.datagram_priority},
          std::pair{CarrierKind::kRdmacm, &carriers.rdmacm_priority},
          std::pair{CarrierKind::kNameService, &carriers.name_service_priority}}) {
        if ((allowed & static_cast<unsigned>(kind)) == 0) *priority = 0;
        any = any || *priority != 0;
    }
    if (!any) {
        throw Error(
            "btl_openib_cpc_include, btl_openib_cpc_exclude and btl_openib_connect_*_priority "
            "together leave no way to connect; allow one of udcm, rdmacm and pmix");
    }
    if (!reading.wants_path_record) return;
    if (carriers.rdmacm_priority != 0) {
        carriers.rdmacm_priority = kMostPriority + 1;
    } else {
        reading.notices.emplace_back(
            "btl_openib_ib_path_record_service_level has no effect while rdmacm is barred");
    }
}

}  // namespace

const std::vector<Parameter>& parameter_table() {
    static const std::vector<Parameter> table = [] {
        ParameterBuilder builder;
        for (const auto add : {add_ports, add_paths, add_connections, add_queue_pairs, add_messages,
                               add_memory, add_links, add_gpus, add_rails, add_mtl, add_windows,
                               add_diagnostics, add_without_effect}) {
            add(builder);
        }
        return builder.finish();
    }();
    return table;
}

Reading read_parameters(const std::function<std::string(const std::string&)>& text_of) {
    Reading reading;
    for (const Parameter& parameter : parameter_table()) {
        if (!parameter.read) continue;
        read_value(parameter.full_name(), text_of(parameter.full_name()),
                   [&](std::string_view value) { parameter.read(value, reading); });
    }
    settle_carriers(reading);
    return reading;
}

}  // namespace openib
