// The segment that all the processes of one fabric share.
#pragma once

#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "contrib/softhca/layout.h"

namespace softhca {

// Another context, or our own, with its `inbound` lock held. Empty if there is none alive.
struct Visit {
    std::unique_lock<SharedLock> guard;
    Node* node = nullptr;
    SharedQp* qp = nullptr;
    explicit operator bool() const { return node != nullptr; }
};

// Marks the nodes of this process, which need no sign of life. A forked child takes a new one.
uint64_t& process_mark();

class Fabric {
public:
    static constexpr size_t kChunkBytes = size_t{256} << 10U;

    explicit Fabric(const std::string& name);
    ~Fabric();
    Fabric(const Fabric&) = delete;
    Fabric& operator=(const Fabric&) = delete;

    // The node counts as alive for as long as the bell exists. Its ports start down.
    // Contexts that give the same `adapter` share one; an event channel gives 0.
    Node& join(const Bell& bell, uint64_t adapter = 0);
    // Frees the node's chunks and queue pair numbers as well.
    void leave(Node& node);

    // Zeroed and untouched.
    void* take_chunks(const Node& owner, size_t count);

    // Gives the queue pair its number, which is unique on the fabric. Throws ENOMEM if the owner's
    // adapter has `adapter_limit` of them already.
    void publish(Node& owner, SharedQp& qp, uint32_t adapter_limit);
    void withdraw(Node& owner, const SharedQp& qp);

    // Likewise for an address handle, which is only counted.
    void add_address_handle(Node& owner, uint32_t adapter_limit);
    void remove_address_handle(Node& owner);

    std::vector<uint64_t> node_ids();
    // For the connection manager. Consecutive ones differ, whichever process asks.
    uint16_t next_ephemeral_port();

    // Whether some port would get a packet that leaves `source` with this address.
    bool anyone_answers(const Port& source, const ibv_ah_attr& address);

    Visit visit_node(uint64_t id);
    Visit visit_qp(uint32_t number);
    // Makes atomics on one adapter exclude each other, through whichever context they come.
    SharedLock& atomics_lock(const Node& node);

private:
    struct Segment;
    std::span<Node> nodes();
    Node* free_node();
    SharedAdapter& adapter_of(uint64_t identity);
    void require_room(const Node& owner, uint32_t Holdings::*kind, uint32_t adapter_limit);
    void release(Node& node);
    void release_if_dead(Node& node);
    Node& node_of(uint64_t id);

    Segment* segment_ = nullptr;
};

}  // namespace softhca
