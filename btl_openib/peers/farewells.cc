#include "btl_openib/peers/farewells.h"

namespace openib {
namespace {

// Together they last a little over a second, which only a process that has gone makes us wait.
constexpr unsigned kMostFarewells = 6;
constexpr unsigned kFarewellThroughNameService = 4;

}  // namespace

void Farewells::send(ProcessName process, uint64_t secret, const Path& path, uint64_t link_id) {
    const PeerRecord* peer = peers_.find(process);
    const bool is_known = peer && peer->contact().secret == secret;
    connector_.say_goodbye(process, secret, path, link_id,
                           is_known ? peer->channel.received() : kFirstSequence);
}

void Farewells::owe(ProcessName process, uint64_t secret, const Path& path) {
    Farewell& farewell = owed_[process.key()];
    farewell.secret = secret;
    farewell.path = path;
    if (peers_.closing()) peers_.wake();
}

void Farewells::forget(ProcessName process, uint64_t secret) {
    const auto found = owed_.find(process.key());
    if (found == owed_.end() || found->second.secret != secret) return;
    owed_.erase(found);
    if (peers_.closing()) peers_.wake();
}

Time Farewells::serve(Time now) {
    if (!peers_.closing()) return kNever;
    for (auto entry = owed_.begin(); entry != owed_.end();) {
        const bool goes_on = advance(ProcessName::from_key(entry->first), entry->second, now);
        entry = goes_on ? std::next(entry) : owed_.erase(entry);
    }
    return owed_.empty() ? kNever : now + peers_.process.timeouts.retransmit;
}

bool Farewells::advance(ProcessName process, Farewell& farewell, Time now) {
    const PeerRecord* peer = peers_.find(process);
    if (peer &&
        (peer->lost() || (peer->heard_goodbye() && peer->contact().secret == farewell.secret)))
        return false;
    // It must not overtake our last messages.
    if ((peer && peer->open()) || !farewell.sending.is_due(now)) return true;
    if (farewell.sending.times == kMostFarewells) return false;
    farewell.sending.note(now, peers_.process.timeouts.retransmit, peers_.process.timeouts.attempt);
    const bool by_name_service = farewell.sending.times == kFarewellThroughNameService &&
                                 peers_.process.config.carriers.has_name_service;
    send(process, farewell.secret, by_name_service ? name_service_path() : farewell.path, 0);
    return true;
}

}  // namespace openib
