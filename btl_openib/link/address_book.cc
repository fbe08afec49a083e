#include "btl_openib/link/address_book.h"

#include <fmt/format.h>

namespace openib {
namespace {

constexpr uint8_t kRefusalsBeforeReport = 3;

uint32_t share_of_handles(const ibv_device_attr& device, uint32_t local_size) {
    if (device.max_ah <= 0) return UINT32_MAX;  // some drivers report no limit
    return std::max(static_cast<uint32_t>(device.max_ah) / local_size / device.phys_port_cnt, 1U);
}

}  // namespace

void Destination::drop_waiting() {
    while (Buffer* datagram = waiting_.pop()) release(datagram);
    waiting_count_ = 0;
}

AddressBook::AddressBook(Domain& domain, Adapter& adapter, HandleUser& owner, Log& log)
    : domain_(domain),
      adapter_(adapter),
      owner_(owner),
      log_(log),
      share_(share_of_handles(adapter.device.attributes, domain.budget.local_size)) {}

Destination& AddressBook::destination(DatagramPort& port, const Path& path) {
    return destinations_.try_emplace(path, port, path).first->second;
}

void AddressBook::resolve(Destination& destination) {
    const Timeouts& timeouts = domain_.timeouts;
    const Duration pause = doubled(timeouts.ping / 8, destination.failures_, timeouts.attempt);
    // The send whose completion was to free a handle may have been refused.
    if (destination.resolving_) return serve();
    if (!owner_.port().gid_index(destination.path.local_gid, destination.path.kind) ||
        (destination.failures_ != 0 && Clock::now() - destination.failed_at_ < pause))
        return;
    destination.resolving_ = true;
    wanting_.push_back(&destination);
    serve();
}

// After a refusal, others have the rest of our share for now.
bool AddressBook::has_room() const {
    return count_ == 0 ||
           (count_ < share_ && Clock::now() - refused_at_ > domain_.timeouts.attempt);
}

void AddressBook::serve() {
    if (!owner_.running()) return;
    const auto oldest_is_idle = [this] {
        return !retired_.empty() && !owner_.is_outstanding(retired_.front().last_send);
    };
    const auto take_oldest = [this] {
        AddressHandle handle = std::move(retired_.front().handle);
        retired_.pop_front();
        return handle;
    };
    for (; !wanting_.empty(); wanting_.pop_front()) {
        if (has_room()) {
            ++count_;
            create(*wanting_.front(), nullptr);
            continue;
        }
        if (retired_.empty() && !retire_least_used()) return;
        if (!oldest_is_idle()) return owner_.hasten_completion(retired_.front());
        create(*wanting_.front(), take_oldest());
    }
    while (oldest_is_idle()) destroy(take_oldest());
}

// A handle is kept at least until the datagrams that waited for it have been posted.
bool AddressBook::retire_least_used() {
    const auto rank = [this](const Destination* holder) {
        return std::pair(holder->waiting_.empty(), owner_.sends_since(holder->address_.last_send));
    };
    const auto least_used = std::ranges::max_element(holders_, {}, rank);
    if (least_used == holders_.end() || !(*least_used)->waiting_.empty()) return false;
    retire(**least_used);
    holders_.erase(least_used);
    return true;
}

void AddressBook::retire(Destination& destination) {
    retired_.push_back(std::move(destination.address_));
}

void AddressBook::forget_all() {
    ++epoch_;
    for (Destination* holder : std::exchange(holders_, {})) retire(*holder);
    for (Destination* waiter : std::exchange(wanting_, {})) waiter->resolving_ = false;
    for (auto& [path, destination] : destinations_) {
        destination.drop_waiting();
        destination.failures_ = 0;
    }
    serve();
}

// On RoCE, making an address handle can wait a second for ARP.
void AddressBook::create(Destination& destination, AddressHandle replaced) {
    const Port& port = owner_.port();
    domain_.control.offload(
        {CallQueue::Kind::kAddresses, port.index},
        [this, &destination, epoch = epoch_,
         attributes = address_vector(port, destination.path, domain_.config.queue_pair),
         old = std::make_shared<AddressHandle>(std::move(replaced))]() mutable {
            DataLock::forbid("ibv_create_ah");
            old->reset();
            AddressEntry address;
            if (!shut_down_)
                address.handle.reset(ibv_create_ah(adapter_.device.domain.get(), &attributes));
            const int code = address.handle || shut_down_ ? 0 : errno;
            address.vector = adapter_.driver.vector_of(address.handle.get());
            const std::lock_guard hold(domain_.lock);
            if (epoch == epoch_) {
                on_created(destination, address, code);
            } else {
                destination.resolving_ = false;
                destination.drop_waiting();
                destroy(std::move(address.handle));
            }
            serve();
        });
}

void AddressBook::on_created(Destination& destination, AddressEntry& address, int code) {
    if (address.handle) {
        destination.resolving_ = false;
        destination.failures_ = 0;
        destination.address_ = std::move(address);
        holders_.push_back(&destination);
        return owner_.on_resolved(destination);
    }
    --count_;
    if (lacks_room(code)) refused_at_ = Clock::now();
    if (lacks_room(code) && count_ != 0) return wanting_.push_front(&destination);
    destination.resolving_ = false;
    destination.failures_ += destination.failures_ < UINT8_MAX;
    destination.failed_at_ = Clock::now();
    destination.drop_waiting();
    if (!lacks_room(code) || destination.failures_ != kRefusalsBeforeReport) return;
    const std::string text = fmt::format(
        "{} refuses address handles ({}), so datagrams cannot be sent from it. All processes of "
        "the host share its {} (max_ah). Run fewer ranks a host, or end the jobs that hold them.",
        owner_.port().card.name, std::generic_category().message(code),
        adapter_.device.attributes.max_ah);
    domain_.control.post([&log = log_, text] { log.report("address-handles", text); });
}

void AddressBook::destroy(AddressHandle handle) {
    domain_.control.offload({CallQueue::Kind::kAddresses, owner_.port().index},
                            [this, old = std::make_shared<AddressHandle>(std::move(handle))] {
                                old->reset();
                                const std::lock_guard hold(domain_.lock);
                                --count_;
                                serve();
                            });
}

}  // namespace openib
