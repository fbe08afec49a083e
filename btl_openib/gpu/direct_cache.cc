#include "btl_openib/gpu/direct_cache.h"

#include <fmt/format.h>
#include <unistd.h>

#include "btl_openib/fabric/locality.h"

namespace openib::gpu {
namespace {

// Registering takes a millisecond or so whatever the size, and programs cut their buffers from huge
// allocations, of which the adapter may be unable to see all at once.
constexpr uintptr_t kRegistrationStep = uintptr_t{64} << 20;
constexpr size_t kMostEntries = 256;
// A refusal is slow, and is usually for good.
constexpr auto kRefusalLasts = std::chrono::seconds(10);

uintptr_t round_down(uintptr_t address, uintptr_t step) { return address & ~(step - 1); }
uintptr_t round_up(uintptr_t address, uintptr_t step) {
    return round_down(address + step - 1, step);
}

}  // namespace

bool DirectCache::Terms::covers(const Terms& wanted) const {
    return allocation == wanted.allocation && begin <= wanted.begin && wanted.end <= end &&
           (wanted.rights & ~rights) == 0 && (wanted.devices & ~devices) == 0;
}

Region* DirectCache::acquire(const void* address, size_t size, Rights rights, DeviceSet devices) {
    const auto begin = reinterpret_cast<uintptr_t>(address);
    if (config_.direct == false || size == 0) return nullptr;
    const auto allocation = accelerator_.allocation_of(address);
    if (!allocation || size > allocation->end - begin) return nullptr;
    // One registration serves both the sends and the receives of a buffer.
    if (!(rights & kRemoteWrite)) rights |= kRemoteRead | kGetDestination;
    const Terms wanted{allocation->id, begin, begin + size, rights,
                       static_cast<DeviceSet>(devices & registrar_.in_use())};

    const std::lock_guard hold(mutex_);
    const auto found = std::ranges::find_if(
        entries_, [&](const Entry& each) { return each.terms.covers(wanted); });
    if (found == entries_.end()) return add(wanted, *allocation);
    if (found->users++ == 0) idle_bytes_ -= found->terms.end - found->terms.begin;
    entries_.splice(entries_.begin(), entries_, found);
    return &*found;
}

void DirectCache::release(Region* region) {
    auto& entry = static_cast<Entry&>(*region);
    const std::lock_guard hold(mutex_);
    if (--entry.users == 0) idle_bytes_ += entry.terms.end - entry.terms.begin;
    while ((idle_bytes_ > config_.cached_bytes || entries_.size() > kMostEntries) && evict_oldest())
        continue;
}

DirectCache::Entry* DirectCache::add(const Terms& wanted, const Allocation& allocation) {
    const Time now = Clock::now();
    while (!refusals_.empty() && (now > refusals_.back().until || refusals_.size() > kMostEntries))
        refusals_.pop_back();
    const auto is_like_this = [&](const Refusal& refusal) {
        return refusal.terms.covers(wanted) && refusal.terms.devices == wanted.devices;
    };
    const auto far = far_devices(allocation.gpu, wanted.devices);
    if (!far || std::ranges::any_of(refusals_, is_like_this)) return nullptr;
    drop_freed();

    const auto widened = [&](uintptr_t step) {
        Terms terms = wanted;
        terms.begin =
            round_down(std::max(round_down(wanted.begin, step), allocation.begin), page_size());
        terms.end = round_up(std::min(round_up(wanted.end, step), allocation.end), page_size());
        return terms;
    };
    Terms terms = widened(kRegistrationStep);
    auto registration = pin(terms);
    if (!registration) {
        // The GPU's window on the bus may be full.
        int cause = errno;
        const Terms narrow = widened(page_size());
        const bool may_help = idle_bytes_ != 0 || !narrow.covers(terms);
        while (evict_oldest()) continue;
        if (may_help && !(registration = pin(narrow))) cause = errno;
        if (!registration) {
            refuse(terms, cause);
            return nullptr;
        }
        terms = narrow;
    }
    Entry& entry = entries_.emplace_front();
    entry.remote = {.keys = registration->remote_keys, .on_gpu = true, .far_devices = *far};
    entry.local_keys = &registration->local_keys;
    entry.terms = terms;
    entry.witness = wanted.begin;
    entry.registration = std::move(registration);
    entry.users = 1;
    add_atomically(counters_.gpu_registrations, 1);
    return &entry;
}

// With a peer-memory module in the kernel, an ordinary registration takes a GPU's address.
std::unique_ptr<Registration> DirectCache::pin(const Terms& terms) {
    auto* address = reinterpret_cast<void*>(terms.begin);
    const size_t size = terms.end - terms.begin;
    if (const auto dmabuf = accelerator_.export_dmabuf(terms.begin, size)) {
        auto registration = registrar_.pin(address, size, terms.rights, terms.devices, &*dmabuf);
        close(dmabuf->fd);
        if (registration) return registration;
    }
    return registrar_.pin(address, size, terms.rights, terms.devices);
}

std::optional<DeviceSet> DirectCache::far_devices(int gpu, DeviceSet devices) {
    DeviceSet nearest = 0;
    unsigned best = 0;
    for (unsigned index = 0; index < kMaxDevices; ++index) {
        if (!(devices & device_bit(index))) continue;
        const auto [known, is_new] = nearness_.try_emplace({gpu, index}, 1);
        if (const std::string folder = is_new ? accelerator_.pci_folder(gpu) : ""; !folder.empty())
            known->second = pci_nearness(folder, pci_folder_of(registrar_.device(index)));
        if (known->second > best) nearest = 0;
        best = std::max(best, known->second);
        if (known->second == best) nearest |= device_bit(index);
    }
    if (best == 0 && config_.direct != true) return std::nullopt;
    return devices & ~nearest;
}

// A registration can keep the GPU from reusing the memory.
void DirectCache::drop_freed() {
    entries_.remove_if([this](const Entry& entry) {
        if (entry.users != 0) return false;
        const auto now = accelerator_.allocation_of(reinterpret_cast<void*>(entry.witness));
        if (now && now->id == entry.terms.allocation) return false;
        idle_bytes_ -= entry.terms.end - entry.terms.begin;
        return true;
    });
}

bool DirectCache::evict_oldest() {
    const auto oldest = std::find_if(entries_.rbegin(), entries_.rend(),
                                     [](const Entry& entry) { return entry.users == 0; });
    if (oldest == entries_.rend()) return false;
    idle_bytes_ -= oldest->terms.end - oldest->terms.begin;
    entries_.erase(std::next(oldest).base());
    return true;
}

void DirectCache::refuse(const Terms& terms, int cause) {
    refusals_.push_front({terms, Clock::now() + kRefusalLasts});
    const std::string text = fmt::format(
        "an adapter refuses GPU memory ({}), so it is copied through the host. GPUDirect needs "
        "dma-buf in the drivers of the GPU and of every adapter in use, or a peer-memory module "
        "such as nvidia-peermem.",
        std::generic_category().message(cause));
    config_.direct == true ? log_.report("gpu-direct", text) : log_.trace(text);
}

}  // namespace openib::gpu
