// Where a peer stands in its life. All of peers/ is used under the data lock.
//
//                    a message                        it is busy, or has a transfer
//       Known ----------------------> OnDatagrams ----------------------------.
//         |                               ^                                   v
//         '-------------------------------|-----------------------------> Connecting
//           a message, and no datagrams   |                                   | hello
//                                         | both ends have drained            v
//                                      Evicting <------------------------- Linked
//                                                idle, or its slot is wanted  | ^ both ends are
//                                                                a link fails v | fenced
//                                      Dormant <------------------------ Recovering
//                                               no answer, and nothing to send
//
//     From any of those, which are open:
//       a goodbye, from either end --> Leaving --> Closing --> Gone --> Known, if it starts again
//       no path, for too long -------> Failing --> Lost
#pragma once

#include <unordered_map>

#include "btl_openib/path/events.h"

namespace openib {

// A job can have 100,000 of these, so each machine keeps its own data only for the peers that it is
// busy with; see PerPeer.
class PeerRecord {
public:
    enum class State : uint8_t {
        kKnown,
        kOnDatagrams,
        kConnecting,
        kLinked,
        kEvicting,
        kRecovering,
        kDormant,
        kLeaving,
        kClosing,  // the links are being destroyed
        kGone,
        kFailing,  // as kClosing
        kLost,
    };

    PeerRecord(ChannelControl& channel, bool is_self, bool released)
        : channel(channel), is_self(is_self), released_(released) {}
    PeerRecord(const PeerRecord&) = delete;
    PeerRecord& operator=(const PeerRecord&) = delete;

    ProcessName name() const { return channel.work_item().peer(); }
    Contact& contact() const { return channel.contact(); }
    const Links& links() const { return channel.links(); }
    bool connected() const { return std::ranges::any_of(links(), &Link::connected); }
    bool awaits_fence() const { return std::ranges::any_of(links(), &Link::awaits_fence); }
    bool has_work() const { return channel.has_messages() || channel.has_transfers(); }

    State state() const { return state_; }
    bool open() const { return state_ < State::kLeaving; }
    bool lost() const { return state_ >= State::kFailing; }
    bool has_ended() const { return state_ == State::kGone || state_ == State::kLost; }

    // The engine that we know has finalized.
    bool heard_goodbye() const { return heard_goodbye_; }
    void note_goodbye() { heard_goodbye_ = true; }
    // Of its engine before the present one; 0 if it has never started again.
    uint64_t previous_secret() const { return previous_secret_; }
    void note_restart() {
        previous_secret_ = contact().secret;
        heard_goodbye_ = false;
    }

    // The layers have used it, and all have released it.
    bool is_released() const { return released_ && users_ == 0; }
    // When it last had a link, or deserved one.
    Time wanted_link_at() const { return wanted_link_at_; }
    // Gives the time before.
    Time note_link_wanted(Time when) { return std::exchange(wanted_link_at_, when); }

    ChannelControl& channel;
    const bool is_self;

private:
    friend class PeerTable;

    State state_ = State::kKnown;
    bool heard_goodbye_ = false;
    bool released_;
    uint32_t users_ = 0;
    uint64_t previous_secret_ = 0;
    Time wanted_link_at_{};
    Time due_ = kNever;
};

// One machine's data for those peers that have any.
template <class Data>
class PerPeer {
public:
    // Makes it if there is none.
    Data& operator[](const PeerRecord& peer) { return all_[&peer]; }
    Data* find(const PeerRecord& peer) {
        const auto found = all_.empty() ? all_.end() : all_.find(&peer);
        return found == all_.end() ? nullptr : &found->second;
    }
    // As it is at first, if there is none.
    const Data& of(const PeerRecord& peer) const {
        static const Data none{};
        const Data* data = const_cast<PerPeer*>(this)->find(peer);
        return data ? *data : none;
    }
    void erase(const PeerRecord& peer) {
        if (!all_.empty()) all_.erase(&peer);
    }

private:
    std::unordered_map<const PeerRecord*, Data> all_;
};

}  // namespace openib
