// All that passes between a worker and the peers' state machines: the events that it reports, and
// the commands that it obeys. Both are used under the worker's lock. No command calls back: what it
// causes is reported as a later event.
#pragma once

#include <variant>

#include "btl_openib/connect/handshake.h"
#include "btl_openib/fabric/remote_hosts.h"
#include "btl_openib/link/datagram_port.h"
#include "btl_openib/link/link.h"

namespace openib {

namespace event {

// It has work that no way can carry, or a large transfer has found too few rails.
struct NeedsLink {};
// It has sent enough datagrams, or one large message, to be worth a link.
struct Busy {};
// The peer has room for a link, and asks us to connect.
struct Invited {};
struct LinkReady {
    uint64_t link;
    bool initiator;
};
struct EvictionAsked {
    uint64_t link;
    bool urgent;
};
struct EvictionRejected {
    uint64_t link;
};
// It has earned a ring, and all are taken.
struct RingWanted {};
struct Goodbye {
    uint32_t received;  // all our messages before this number have reached it
    uint64_t secret;    // of its engine, which an earlier event may yet replace
};
// A datagram came from another engine of that process than the one that we know.
struct NewSecret {
    uint64_t secret;
};
struct PortChanged {
    uint8_t index;
    CardPort port;
};
// A datagram came by a new path.
struct Heard {
    Path path;
};
struct UsesDatagrams {
    Path path;
};
struct Pong {
    Path path;
    std::optional<Path> silent;  // the datagrams were unanswered on this, and have moved to `path`
    bool is_closing;
};
// No other connection would do better.
struct Broken {
    std::string reason;
};

}  // namespace event

struct Event {
    ProcessName peer;  // unproven for a Handshake
    std::variant<event::NeedsLink, event::Busy, event::Invited, event::LinkReady,
                 event::EvictionAsked, event::EvictionRejected, event::RingWanted, event::Goodbye,
                 event::NewSecret, event::PortChanged, event::Heard, event::UsesDatagrams,
                 event::Pong, event::Broken, Handshake>
        what;
};

// After so many timeouts of datagrams in a row, their path is in doubt.
inline constexpr unsigned kSuspiciousSilences = 2;

// What a channel lets through.
enum class Gate : uint8_t {
    kOpen,
    kLeaving,  // sends only notices, and still receives on links
    kClosing,  // nothing, apart from answers to goodbyes
    kGone,     // as kClosing, and it has no link left
};

// The commands for one peer's channel.
class ChannelControl {
public:
    // The manager's share of the channel. It learns the card, and takes the links through their
    // states.
    virtual Contact& contact() = 0;
    virtual const Links& links() const = 0;
    virtual WorkItem& work_item() = 0;
    virtual uint32_t index() const = 0;  // small; a later channel may get it again

    virtual bool has_messages() const = 0;  // that are unsent or unacknowledged
    virtual bool has_foreground_messages() const = 0;
    virtual bool has_transfers() const = 0;
    virtual bool has_notices() const = 0;
    virtual bool is_paused() const = 0;
    // Something waits to be posted, or a transfer is under way in either direction.
    virtual bool is_busy() const = 0;
    // Some of that waits only for the adapter, whose completions wake nobody.
    virtual bool awaits_adapter() const = 0;
    // It has work that datagrams cannot carry.
    virtual bool needs_link() const = 0;
    // Changes whenever some of our work ends.
    virtual uint32_t work_done() const = 0;
    // Fragments and pieces so far, in both directions.
    virtual uint32_t traffic() const = 0;
    // Changes only when the peer's process, not just its adapter, has done something.
    virtual uint32_t stream_position() const = 0;
    // The number of the first of its messages that has not arrived.
    virtual uint32_t received() const = 0;

    virtual void set_gate(Gate gate) = 0;
    // Posts what can be posted.
    virtual void post() = 0;
    // Posts, acknowledges and retransmits. `moved`: some work has ended since the last call. Gives
    // the time for the next.
    virtual Time tend(Time now, bool moved) = 0;
    // While it is not watched, the next message or transfer puts it on the work list.
    virtual void set_watched(bool watched) = 0;
    // For messages that have made no progress on a link.
    virtual void ask_for_acknowledgement() = 0;

    // Messages wait, with neither a link nor a datagram address on a port that is up.
    virtual bool lacks_way() const = 0;
    // The peer must have its card.
    virtual void aim_datagrams(const Path& path) = 0;
    virtual std::optional<Path> datagram_path() const = 0;
    // Timeouts in a row with no word from the peer.
    virtual unsigned silences() const = 0;
    // The peer must have its card. An answer is a Pong.
    virtual void ping(const Path& path) = 0;
    virtual void invite() = 0;

    virtual void add_link(const std::shared_ptr<QueuePair>& queue_pair, const LinkTerms& terms) = 0;
    virtual bool sends_messages_on(const Link& link) const = 0;
    // Hastens what is in flight on a link that is being evicted. True once there is none.
    virtual bool drain(const Link& link) = 0;
    // For a link that is fenced at our end. Gives why its work cannot be repeated, if it cannot.
    virtual std::optional<std::string> on_fenced_here(const Link& link) = 0;
    // Asks again about fences and atomics, as a question or its answer may be lost with a link.
    virtual void repeat_questions() = 0;
    virtual void answer_fence(const Link& link) = 0;
    // What it left unfinished takes another way. It must be fenced at both ends, or be drained.
    virtual void remove_link(const Link& link) = 0;
    virtual void announce_port(uint8_t index, const CardPort& port) = 0;
    // True once after a large transfer has found fewer rails than there might be.
    virtual bool take_wish_for_rails() = 0;
    // There are links, but the next transfer's memory has no keys for any of their adapters.
    virtual bool is_stranded() const = 0;
    virtual bool stranded_transfer_fits(uint8_t local_device, uint8_t remote_device) const = 0;
    // Such transfers go as messages; see detours.h.
    virtual void divert_stranded() = 0;

    // On a link if there is one, and otherwise as a datagram. False if the port is full.
    virtual bool say_goodbye() = 0;
    virtual void on_goodbye(uint32_t received) = 0;
    virtual void drop_dispensable() = 0;
    // Messages that were held back complete as failed if the peer is lost, and otherwise as sent.
    virtual void drop_messages() = 0;
    // Another thread may be copying for one of its transfers, or an atomic is being served to it.
    virtual bool is_pinned_by_transfers() const = 0;
    // Fails its transfers. After a goodbye, it keeps only what a next engine of the peer may want.
    // There must be no link.
    virtual void close(bool heard_goodbye) = 0;
    // For the peer's next engine. False if the last one has had a part of a message.
    virtual bool restart(uint64_t secret) = 0;

protected:
    ~ChannelControl() = default;
};

// The commands for a whole worker.
class WorkerControl {
public:
    struct RingHolder {
        ProcessName peer;
        bool recalled;
    };
    enum class Leftovers : uint8_t { kNone, kForNow, kForGood };

    // Its lock and its work list.
    virtual Domain& domain() = 0;
    virtual const Adapters& adapters() const = 0;
    virtual std::vector<Event> take_events() = 0;
    // Reads all completions. Messages go to the mailbox.
    virtual void absorb() = 0;

    // Makes one if there is none. `was_forgotten` says whether it goes on from a forgotten one.
    virtual ChannelControl& channel(ProcessName peer, bool& was_forgotten) = 0;
    virtual ChannelControl* find_channel(ProcessName peer) = 0;
    // For a channel that has no link and can get none: frees its ring, and drops its notices. With
    // `at_rest`, it also forgets the rings that it has been offered.
    virtual void clear_link_state(ProcessName peer, bool at_rest) = 0;
    // What keeps a channel without work from being forgotten.
    virtual Leftovers leftovers(ProcessName peer) = 0;
    virtual void forget(ProcessName peer) = 0;
    // Tells the layers. `awaited`: the peer may be waiting for a message of ours.
    virtual void lose(ProcessName peer, bool awaited) = 0;

    virtual std::vector<RingHolder> ring_holders() const = 0;
    virtual void recall_ring(ProcessName peer) = 0;
    virtual bool is_recalling_ring(ProcessName peer) const = 0;
    // Repeats the offer or the recall of the peer's ring, if it has one here.
    virtual void repeat_ring_notice(ProcessName peer) = 0;

    virtual void send_handshake(const Path& path, ByteView bytes) = 0;
    virtual size_t transfer_bytes_in_flight(uint8_t local_port) const = 0;

    // Blocks, so it is called without the lock. Makes the queues of a port and its adapter, and
    // notes them on `fresh`, which is a copy of the port. Throws.
    virtual void open_port(Port& fresh) = 0;
    // Null if the port has no datagrams.
    virtual DatagramPort* datagram_port(uint8_t index) = 0;
    virtual void on_own_card_changed() = 0;
    virtual void retire_adapter(Adapter& adapter, const std::string& cause) = 0;

protected:
    ~WorkerControl() = default;
};

}  // namespace openib
