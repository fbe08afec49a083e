#include "contrib/softhca/fabric.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

namespace softhca {
namespace {

// Change this with the meaning of anything in the segment, so that different builds stay apart.
constexpr int kLayoutVersion = 6;
constexpr size_t kMaxNodes = 4096;
constexpr size_t kChunks = 131072;
constexpr uint32_t kDirectorySize = 1U << 20U;
constexpr size_t kNeighbourHints = 1U << 18U;
constexpr uint32_t kFirstQpNumber = 0x100;
constexpr uint32_t kLastQpNumber = 0xfffffe;

// Too short for a dead process's id to come round again.
constexpr Duration kTrustAlive = 20ms;

struct DirectoryEntry {
    std::atomic<uint64_t> owner;  // a node's id; the entry is free if no node has it
    Link<SharedQp> qp;
};

[[noreturn]] void fail_system(const char* what) {
    const int error = errno;
    throw Failure(error, fmt::format("cannot {} the fabric's System V segment: {}", what,
                                     std::generic_category().message(error)));
}

void* attach(int id) {
    void* address = shmat(id, nullptr, 0);
    return reinterpret_cast<intptr_t>(address) == -1 ? nullptr : address;
}

// A segment is marked for removal as soon as it is made, so that it goes with its last user. That
// takes its key away, so it is recognised by owner, exact size and first word instead.
void* find_segment(size_t size, uint64_t identity) {
    shm_info totals{};
    const int last = shmctl(0, SHM_INFO, reinterpret_cast<shmid_ds*>(&totals));
    for (int index = 0; index <= last; ++index) {
        shmid_ds status{};
        const int id = shmctl(index, SHM_STAT, &status);
        if (id < 0 || status.shm_segsz != size || status.shm_perm.cuid != geteuid()) continue;
        void* address = attach(id);
        if (address == nullptr) {
            if (errno == EINVAL || errno == EIDRM) continue;  // its last user has just gone
            fail_system("attach");
        }
        if (*static_cast<uint64_t*>(address) == identity) return address;
        shmdt(address);
    }
    return nullptr;
}

void* create_segment(size_t size) {
    const int id = shmget(IPC_PRIVATE, size, IPC_CREAT | SHM_NORESERVE | 0600);
    if (id < 0) fail_system("create");
    void* address = attach(id);
    shmctl(id, IPC_RMID, nullptr);
    if (address == nullptr) fail_system("attach");
    return address;
}

// Not through libc, where an MPI library's memory hooks would take it for the program's doing.
void advise(void* address, size_t size, int advice) { syscall(SYS_madvise, address, size, advice); }

struct SegmentTables {
    uint64_t identity;
    SharedLock lock;
    std::array<SharedLock, 16> atomics_locks;
    uint64_t joins;
    uint32_t nodes_used;
    uint32_t next_to_check;  // for a dead owner
    uint32_t chunks_used;
    uint32_t first_free_chunk;  // or less
    uint32_t last_qp_number;
    std::atomic<uint32_t> ports_given;
    std::array<uint16_t, kChunks> chunk_owners;  // a node's index plus one
    std::array<SharedAdapter, kMaxNodes> adapters;
    std::array<Node, kMaxNodes> nodes;
    // By the hash of an address, the index of the node that last answered for it.
    std::array<std::atomic<uint16_t>, kNeighbourHints> neighbour_hints;
    std::array<DirectoryEntry, kDirectorySize> directory;
};

constexpr size_t kLargestPage = 65536;

}  // namespace

// Never constructed as a whole: it starts as zeros, and pages are touched only when used.
struct Fabric::Segment : SegmentTables {
    // Chunks start on a page of any size. Not alignas, which would promise more than shmat gives.
    std::array<char, kLargestPage - sizeof(SegmentTables) % kLargestPage> padding;
    std::array<std::array<char, kChunkBytes>, kChunks> chunks;
};

uint64_t& process_mark() {
    static uint64_t mark = unique_number();
    return mark;
}

Fabric::Fabric(const std::string& name) {
    const uint64_t identity = hash_of(fmt::format("{} {} {} {} {}", kLayoutVersion, sizeof(Node),
                                                  sizeof(SharedQp), geteuid(), name));
    const size_t size = sizeof(Segment) + identity % 65521;
    const Bell one_at_a_time(identity);
    segment_ = static_cast<Segment*>(find_segment(size, identity));
    if (segment_ == nullptr) {
        segment_ = static_cast<Segment*>(create_segment(size));
        new (&segment_->lock) SharedLock;
        for (SharedLock& lock : segment_->atomics_locks) new (&lock) SharedLock;
        segment_->identity = identity;
    }
    advise(segment_, size, MADV_DONTDUMP);
}

Fabric::~Fabric() { shmdt(segment_); }

Node& Fabric::node_of(uint64_t id) { return segment_->nodes[id % kMaxNodes]; }

std::span<Node> Fabric::nodes() { return {segment_->nodes.data(), segment_->nodes_used}; }

// A few of the others are checked each time, so that the dead are cleared faster than they come.
Node* Fabric::free_node() {
    for (size_t i = 0; i < std::min<size_t>(nodes().size(), 4); ++i) {
        release_if_dead(nodes()[segment_->next_to_check++ % nodes().size()]);
    }
    for (Node& node : nodes()) {
        if (node.id == 0) return &node;
    }
    if (segment_->nodes_used < kMaxNodes) {
        Node* node = new (&segment_->nodes[segment_->nodes_used]) Node;
        ++segment_->nodes_used;
        return node;
    }
    for (Node& node : nodes()) {
        release_if_dead(node);
        if (node.id == 0) return &node;
    }
    return nullptr;
}

// There are as many entries as nodes, so one is free for each that joins.
SharedAdapter& Fabric::adapter_of(uint64_t identity) {
    const std::span adapters(segment_->adapters);
    auto found = std::ranges::find(adapters, identity, &SharedAdapter::identity);
    if (found == adapters.end())
        found =
            std::ranges::find_if(adapters, [](const auto& other) { return other.contexts == 0; });
    found->identity = identity;
    if (found->contexts == 0) std::ranges::fill(found->port_busy_until, Time{});
    return *found;
}

Node& Fabric::join(const Bell& bell, uint64_t adapter) {
    const std::lock_guard guard(segment_->lock);
    Node* node = free_node();
    if (node == nullptr) {
        throw Failure(ENOMEM, fmt::format("a fabric holds at most {} contexts", kMaxNodes));
    }
    const std::lock_guard fence(node->inbound);
    node->bell = bell.name();
    node->pid = getpid();
    node->process = process_mark();
    node->adapter = adapter == 0 ? nullptr : &adapter_of(adapter);
    if (node->adapter) ++node->adapter->contexts;
    node->held = {};
    node->ports = {};
    node->office = nullptr;
    node->id = ++segment_->joins * kMaxNodes + (node - segment_->nodes.data());
    return *node;
}

void Fabric::leave(Node& node) {
    const std::lock_guard guard(segment_->lock);
    release(node);
}

void Fabric::release_if_dead(Node& node) {
    if (node.id != 0 && node.process != process_mark() && !Bell::exists(node.bell)) release(node);
}

void Fabric::release(Node& node) {
    const uint64_t owner = node.id % kMaxNodes + 1;
    {
        const std::lock_guard fence(node.inbound);
        node.id = 0;
    }
    if (node.adapter) {
        node.adapter->held.qps -= node.held.qps;
        node.adapter->held.address_handles -= node.held.address_handles;
        --node.adapter->contexts;
    }
    uint16_t* owners = segment_->chunk_owners.data();
    for (uint32_t chunk = 0, end = segment_->chunks_used; chunk < end; ++chunk) {
        if (owners[chunk] != owner) continue;
        advise(&segment_->chunks[chunk], kChunkBytes, MADV_REMOVE);
        segment_->first_free_chunk = std::min(segment_->first_free_chunk, chunk);
        owners[chunk] = 0;
    }
}

void* Fabric::take_chunks(const Node& owner, size_t count) {
    const std::lock_guard guard(segment_->lock);
    auto& owners = segment_->chunk_owners;
    uint32_t& first_free = segment_->first_free_chunk;
    while (first_free < kChunks && owners[first_free] != 0) ++first_free;
    const auto search = [&] {
        return std::search_n(owners.begin() + first_free, owners.end(), count, 0);
    };
    auto* first = search();
    if (first == owners.end()) {
        for (Node& node : nodes()) release_if_dead(node);
        first = search();
    }
    if (first == owners.end()) throw Failure(ENOMEM, "the fabric's queues have filled its segment");
    const size_t index = first - owners.begin();
    segment_->chunks_used = std::max<uint32_t>(segment_->chunks_used, index + count);
    std::fill_n(first, count, owner.id % kMaxNodes + 1);
    return &segment_->chunks[index];
}

void Fabric::require_room(const Node& owner, uint32_t Holdings::*kind, uint32_t adapter_limit) {
    SharedAdapter& adapter = *owner.adapter;
    if (adapter.held.*kind < adapter_limit) return;
    // Counted afresh, as a process may have been killed between its two counts.
    uint32_t alive = 0;
    for (Node& node : nodes()) {
        if (node.adapter.get() != &adapter || node.held.*kind == 0) continue;
        release_if_dead(node);
        if (node.id != 0) alive += node.held.*kind;
    }
    adapter.held.*kind = alive;
    require(alive < adapter_limit, ENOMEM);
}

void Fabric::add_address_handle(Node& owner, uint32_t adapter_limit) {
    const std::lock_guard guard(segment_->lock);
    require_room(owner, &Holdings::address_handles, adapter_limit);
    ++owner.adapter->held.address_handles;
    ++owner.held.address_handles;
}

void Fabric::remove_address_handle(Node& owner) {
    const std::lock_guard guard(segment_->lock);
    --owner.held.address_handles;
    --owner.adapter->held.address_handles;
}

void Fabric::publish(Node& owner, SharedQp& qp, uint32_t adapter_limit) {
    const std::lock_guard guard(segment_->lock);
    require_room(owner, &Holdings::qps, adapter_limit);
    uint32_t& number = segment_->last_qp_number;
    for (uint32_t tried = 0; tried < kDirectorySize; ++tried) {
        number = number == 0 || number == kLastQpNumber ? kFirstQpNumber : number + 1;
        DirectoryEntry& entry = segment_->directory[number % kDirectorySize];
        if (const uint64_t id = entry.owner; id != 0 && node_of(id).id == id) continue;
        qp.number = number;
        entry.qp = &qp;
        entry.owner = owner.id.load();
        ++owner.adapter->held.qps;
        ++owner.held.qps;
        return;
    }
    throw Failure(ENOMEM, "the fabric has no queue pair number left");
}

void Fabric::withdraw(Node& owner, const SharedQp& qp) {
    {
        const std::lock_guard fence(owner.inbound);
        segment_->directory[qp.number % kDirectorySize].owner = 0;
    }
    const std::lock_guard guard(segment_->lock);
    --owner.held.qps;
    --owner.adapter->held.qps;
}

std::vector<uint64_t> Fabric::node_ids() {
    const std::lock_guard guard(segment_->lock);
    std::vector<uint64_t> ids;
    for (const Node& node : nodes()) {
        if (const uint64_t id = node.id; id != 0) ids.push_back(id);
    }
    return ids;
}

uint16_t Fabric::next_ephemeral_port() { return 32768 + segment_->ports_given++ % 28232; }

bool Fabric::anyone_answers(const Port& source, const ibv_ah_attr& address) {
    const auto answers = [&](uint64_t id) {
        const Visit visit = visit_node(id);
        return visit && std::ranges::any_of(visit.node->ports, [&](const Port& port) {
                   return reaches(source, address, port);
               });
    };
    if (!source.carries_traffic()) return false;
    const ibv_gid& gid = address.grh.dgid;
    const uint64_t hash = hash_of({reinterpret_cast<const char*>(gid.raw), sizeof gid.raw});
    std::atomic<uint16_t>& hint = segment_->neighbour_hints[(hash ^ source.wire) % kNeighbourHints];
    if (answers(segment_->nodes[hint].id)) return true;
    const std::vector<uint64_t> ids = node_ids();
    const auto found = std::ranges::find_if(ids, answers);
    if (found != ids.end()) hint = *found % kMaxNodes;
    return found != ids.end();
}

Visit Fabric::visit_node(uint64_t id) {
    if (id == 0) return {};
    Node& node = node_of(id);
    std::unique_lock guard(node.inbound);
    if (node.id != id) return {};
    if (node.process == process_mark()) return {std::move(guard), &node};
    if (const Time now = Clock::now(); now > node.known_alive_until) {
        if (!Bell::exists(node.bell)) return {};
        node.known_alive_until = now + kTrustAlive;
    }
    return {std::move(guard), &node};
}

Visit Fabric::visit_qp(uint32_t number) {
    const DirectoryEntry& entry = segment_->directory[number % kDirectorySize];
    const uint64_t id = entry.owner;
    Visit visit = visit_node(id);
    if (!visit || entry.owner != id || entry.qp->number != number) return {};
    visit.qp = entry.qp.get();
    return visit;
}

SharedLock& Fabric::atomics_lock(const Node& node) {
    return segment_->atomics_locks[node.guid % 251 % segment_->atomics_locks.size()];
}

}  // namespace softhca
