#include "ompi/mca/mtl/openib/status_tables.h"

#include "ompi/mca/coll/base/coll_tags.h"
#include "ompi/mca/mtl/openib/mtl.h"

namespace openib::match {
namespace {

using status::kRow;
using status::Place;
using status::Step;

// Open MPI's collectives use negative tags, each range running downwards.
struct TagRange {
    const char* name;
    int first;
    int last = first;
    bool blocks = true;
};

// Where a collective is built from others, as under coll/han, the tag is that of the step.
constexpr auto kCollectives = std::to_array<TagRange>({
    {"MPI_Allgather", MCA_COLL_BASE_TAG_ALLGATHER},
    {"MPI_Allgatherv", MCA_COLL_BASE_TAG_ALLGATHERV},
    {"MPI_Allreduce", MCA_COLL_BASE_TAG_ALLREDUCE},
    {"MPI_Alltoall", MCA_COLL_BASE_TAG_ALLTOALL},
    {"MPI_Alltoallv", MCA_COLL_BASE_TAG_ALLTOALLV},
    {"MPI_Alltoallw", MCA_COLL_BASE_TAG_ALLTOALLW},
    {"MPI_Barrier", MCA_COLL_BASE_TAG_BARRIER},
    {"MPI_Bcast or a collective built on it", MCA_COLL_BASE_TAG_BCAST},
    {"MPI_Exscan", MCA_COLL_BASE_TAG_EXSCAN},
    {"MPI_Gather or a collective built on it", MCA_COLL_BASE_TAG_GATHER},
    {"MPI_Gatherv or a collective built on it", MCA_COLL_BASE_TAG_GATHERV},
    {"MPI_Reduce or a collective built on it", MCA_COLL_BASE_TAG_REDUCE},
    {"MPI_Reduce_scatter", MCA_COLL_BASE_TAG_REDUCE_SCATTER},
    {"MPI_Reduce_scatter_block", MCA_COLL_BASE_TAG_REDUCE_SCATTER_BLOCK},
    {"MPI_Scan", MCA_COLL_BASE_TAG_SCAN},
    {"MPI_Scatter or a collective built on it", MCA_COLL_BASE_TAG_SCATTER},
    {"MPI_Scatterv or a collective built on it", MCA_COLL_BASE_TAG_SCATTERV},
    {"the making of a communicator", OMPI_COMM_ALLGATHER_TAG, OMPI_COMM_ALLREDUCE_TAG, false},
    {"a nonblocking collective or one built on those", MCA_COLL_BASE_TAG_NONBLOCKING_BASE,
     MCA_COLL_BASE_TAG_NONBLOCKING_END, false},
    // The neighbourhood collectives, hcoll, UCC and some algorithms of MPI_Allgather share these.
    {"a collective", MPI_ANY_TAG - 1, INT_MIN, false},
});

// Not a table, which the reader may cut short.
status::Entries collective_entries() {
    status::Entries entries;
    for (const TagRange& range : kCollectives) {
        const auto row = kRow<TagRange>;
        entries.push_back(
            object(range.name, status::place_of(range),
                   {number("first", row / &TagRange::first), number("last", row / &TagRange::last),
                    number("blocks", row / &TagRange::blocks)}));
    }
    return entries;
}

// The callbacks of MPI_COMM_SELF's attributes run early in MPI_Finalize, and may still send.
status::Entry mpi_state_entry() {
    std::vector<std::string> states(OMPI_MPI_STATE_FINALIZE_COMPLETED + 1, "finalizing");
    std::fill_n(states.begin(), OMPI_MPI_STATE_FINALIZE_PAST_COMM_SELF_DESTRUCT, "running");
    return label("mpi_state", status::place_of(ompi_mpi_state).then<int32_t>({Step::kAdd}), states);
}

template <class Row>
status::Entries envelope_entries() {
    const auto envelope = kRow<Row> / &Row::envelope;
    return {number("context", envelope / &Envelope::context),
            number("source", envelope / &Envelope::source),
            number("tag", envelope / &Envelope::tag)};
}

void add_process(status::Entries& entries, const Place<Endpoint*>& endpoint) {
    const auto named = (*endpoint).as<mtl::NamedEndpoint>(&Endpoint::peer);
    for (const Place<ProcessName>& process :
         {endpoint / &Endpoint::peer / &Peer::name, named / &mtl::NamedEndpoint::name}) {
        entries.push_back(number("job", process / &ProcessName::job));
        entries.push_back(number("rank", process / &ProcessName::rank));
    }
}

status::Entries receive_entries() {
    const auto communicator =
        kRow<Receive>.then<mca_mtl_request_t>({Step::kAdd, -int64_t{sizeof(mca_mtl_request_t)}}) /
        &mca_mtl_request_t::ompi_req / &ompi_request_t::req_mpi_object;
    const auto comm = communicator.then<ompi_communicator_t>({Step::kLoad});
    const auto members =
        comm / &ompi_communicator_t::c_remote_group / &ompi_group_t::grp_proc_pointers;
    const int64_t index = status::offset_in<Receive>(&Receive::envelope) +
                          status::offset_in<Envelope>(&Envelope::source);
    const auto source = (*members).then<ompi_proc_t*>({Step::kIndex, sizeof(void*), index});
    const auto name = source / &ompi_proc_t::super / &opal_proc_t::proc_name;

    status::Entries entries = envelope_entries<Receive>();
    entries.push_back(number("bytes", kRow<Receive> / &Receive::data / &Data::size));
    entries.push_back(number("order", kRow<Receive> / &Receive::number));
    entries.push_back(text("communicator", comm / &ompi_communicator_t::c_name));
    entries.push_back(number("job", name / &opal_process_name_t::jobid));
    entries.push_back(number("rank", name / &opal_process_name_t::vpid));
    // For a process that it has not dealt with, Open MPI keeps the name in place of a pointer.
    entries.push_back(number("sentinel", source));
    return entries;
}

status::Entries message_entries() {
    status::Entries entries = envelope_entries<Message>();
    entries.push_back(number("bytes", kRow<Message> / &Message::size));
    add_process(entries, kRow<Message> / &Message::endpoint);
    return entries;
}

Place<ListNode> each_listed(const Place<ListNode>& list) {
    return each_linked(list / &ListNode::next, &ListNode::next);
}

}  // namespace

status::Entries StatusTables::of(const Protocol& protocol) {
    const auto& hashed = protocol.posted_.table_;
    const int64_t to_mask =
        reinterpret_cast<intptr_t>(&hashed.mask_) - reinterpret_cast<intptr_t>(&hashed.buckets_);
    const auto buckets = status::place_of(hashed.buckets_)
                             .then<ListNode>({Step::kMasked, sizeof(ListNode), to_mask});
    const auto arrivals = each_listed(status::place_of(protocol.unexpected_.in_order_));
    const auto waiting = each(status::place_of(protocol.rendezvous_sender_.pending_.entries()));
    using Pending = decltype(RendezvousSender::pending_)::Entry;
    status::Entries send{
        number("bytes", kRow<Pending> / &Pending::send / &Send::data / &Data::size)};
    send.push_back(number("address", kRow<Pending> / &Pending::send));
    add_process(send, kRow<Pending> / &Pending::borrower);
    return {
        table("posted", each_listed(buckets).as<Receive>(&ListNode::next), receive_entries()),
        table("unexpected", arrivals.within<Message>(&UnexpectedEntry::in_order),
              message_entries()),
        table("sends", waiting.unless_zero(&Pending::state), send),
        number("blocking_receive",
               status::place_of(BlockedOn<Receive>::current).then<Receive>({Step::kLoad}) /
                   &Receive::number),
        number("blocking_send", status::place_of(BlockedOn<Send>::current)),
        number("thread_multiple", status::place_of(ompi_mpi_thread_multiple)),
        mpi_state_entry(),
        object("collectives", kRow<TagRange>, collective_entries()),
    };
}

}  // namespace openib::match
