#include "btl_openib/engine/farewells.h"

#include "btl_openib/engine/closing.h"
#include "btl_openib/engine/path_choice.h"

namespace openib {
namespace {

// Together they last a little over a second, which only a process that has gone makes us wait.
constexpr unsigned kMostFarewells = 6;
constexpr unsigned kFarewellThroughNameService = 4;

}  // namespace

void Farewells::owe(ProcessName process, uint64_t secret, const Path& path) {
    Farewell& farewell = owed_[process.key()];
    farewell.secret = secret;
    farewell.path = path;
    if (worker_.closing) worker_.work.wake();
}

void Farewells::forget(ProcessName process, uint64_t secret) {
    const auto found = owed_.find(process.key());
    if (found == owed_.end() || found->second.secret != secret) return;
    owed_.erase(found);
    if (worker_.closing) worker_.work.wake();
}

Time Farewells::serve(Time now) {
    if (!worker_.closing) return kNever;
    for (auto entry = owed_.begin(); entry != owed_.end();) {
        const bool goes_on = advance(ProcessName::from_key(entry->first), entry->second, now);
        entry = goes_on ? std::next(entry) : owed_.erase(entry);
    }
    return owed_.empty() ? kNever : now + worker_.timeouts.retransmit;
}

bool Farewells::advance(ProcessName process, Farewell& farewell, Time now) {
    const Peer* peer = worker_.peers.find(process);
    if (peer && (peer->lost || (peer->heard_goodbye && peer->contact.secret == farewell.secret)))
        return false;
    // It must not overtake our last messages.
    if ((peer && peer->open()) || !farewell.sending.is_due(now)) return true;
    if (farewell.sending.times == kMostFarewells) return false;
    farewell.sending.note(now, worker_.timeouts.retransmit, worker_.timeouts.attempt);
    const bool by_name_service = farewell.sending.times == kFarewellThroughNameService &&
                                 worker_.config.carriers.has_name_service;
    send_handshake_goodbye(worker_, process, farewell.secret,
                           by_name_service ? name_service_path() : farewell.path, 0);
    return true;
}

}  // namespace openib
