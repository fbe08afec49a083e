#include "contrib/softhca/fabric.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <system_error>

namespace softhca {
namespace {

// Change this with the meaning of anything in the segment, so that different builds stay apart.
constexpr int kLayoutVersion = 2;
constexpr size_t kMaxNodes = 2048;
constexpr size_t kChunks = 32768;
constexpr uint32_t kDirectorySize = 1U << 18U;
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
    uint32_t last_qp_number;
    std::atomic<uint32_t> ports_given;
    std::array<uint16_t, kChunks> chunk_owners;  // a node's index plus one
    std::array<Node, kMaxNodes> nodes;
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

Node& Fabric::join(const Bell& bell) {
    const std::lock_guard guard(segment_->lock);
    Node* node = nullptr;
    for (uint32_t index = segment_->nodes_used; index-- > 0;) {
        Node& candidate = segment_->nodes[index];
        if (candidate.id != 0 && !Bell::exists(candidate.bell)) release(candidate);
        if (candidate.id == 0) node = &candidate;
    }
    if (node == nullptr) {
        if (segment_->nodes_used == kMaxNodes) {
            throw Failure(ENOMEM, fmt::format("a fabric holds at most {} contexts", kMaxNodes));
        }
        node = new (&segment_->nodes[segment_->nodes_used]) Node;
        ++segment_->nodes_used;
    }
    const std::lock_guard fence(node->inbound);
    node->bell = bell.name();
    node->pid = getpid();
    node->ports = {};
    node->office = nullptr;
    node->id = ++segment_->joins * kMaxNodes + (node - segment_->nodes.data());
    return *node;
}

void Fabric::leave(Node& node) {
    const std::lock_guard guard(segment_->lock);
    release(node);
}

void Fabric::release(Node& node) {
    const uint64_t owner = node.id % kMaxNodes + 1;
    {
        const std::lock_guard fence(node.inbound);
        node.id = 0;
    }
    for (size_t chunk = 0; chunk < kChunks; ++chunk) {
        if (segment_->chunk_owners[chunk] != owner) continue;
        advise(&segment_->chunks[chunk], kChunkBytes, MADV_REMOVE);
        segment_->chunk_owners[chunk] = 0;
    }
}

void* Fabric::take_chunks(const Node& owner, size_t count) {
    const std::lock_guard guard(segment_->lock);
    auto& owners = segment_->chunk_owners;
    auto* first = std::search_n(owners.begin(), owners.end(), count, 0);
    if (first == owners.end()) throw Failure(ENOMEM, "the fabric's queues have filled its segment");
    std::fill_n(first, count, owner.id % kMaxNodes + 1);
    return &segment_->chunks[first - owners.begin()];
}

void Fabric::publish(const Node& owner, SharedQp& qp) {
    const std::lock_guard guard(segment_->lock);
    uint32_t& number = segment_->last_qp_number;
    for (uint32_t tried = 0; tried < kDirectorySize; ++tried) {
        number = number == 0 || number == kLastQpNumber ? kFirstQpNumber : number + 1;
        DirectoryEntry& entry = segment_->directory[number % kDirectorySize];
        if (const uint64_t id = entry.owner; id != 0 && node_of(id).id == id) continue;
        qp.number = number;
        entry.qp = &qp;
        entry.owner = owner.id.load();
        return;
    }
    throw Failure(ENOMEM, "the fabric has no queue pair number left");
}

void Fabric::withdraw(const SharedQp& qp) {
    segment_->directory[qp.number % kDirectorySize].owner = 0;
}

std::vector<uint64_t> Fabric::node_ids() {
    const std::lock_guard guard(segment_->lock);
    std::vector<uint64_t> ids;
    for (uint32_t index = 0; index < segment_->nodes_used; ++index) {
        if (const uint64_t id = segment_->nodes[index].id; id != 0) ids.push_back(id);
    }
    return ids;
}

uint16_t Fabric::next_ephemeral_port() { return 32768 + segment_->ports_given++ % 28232; }

Visit Fabric::visit_node(uint64_t id) {
    if (id == 0) return {};
    Node& node = node_of(id);
    std::unique_lock guard(node.inbound);
    if (node.id != id) return {};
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
