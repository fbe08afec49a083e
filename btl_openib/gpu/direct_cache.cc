#include "btl_openib/gpu/direct_cache.h"

#include <fmt/format.h>
#include <unistd.h>

#include "btl_openib/base/thread.h"

namespace openib::gpu {
namespace {

// Registering takes a millisecond or so whatever the size, and programs cut their buffers from huge
// allocations, of which the adapter may be unable to see all at once.
constexpr uintptr_t kRegistrationStep = uintptr_t{64} << 20;
// Less than this is staged in the time that a registration takes.
constexpr size_t kLeastForOneUse = size_t{8} << 20;
constexpr auto kSweepInterval = std::chrono::milliseconds(10);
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

DirectCache::DirectCache(Engine& engine, Accelerator& accelerator, const Config& config,
                         Counters& counters, Log& log)
    : registrar_(engine.registrar()),
      accelerator_(accelerator),
      config_(config),
      counters_(counters),
      log_(log),
      paths_(engine, accelerator, config, log) {
    accelerator.set_free_listener([this](uintptr_t begin) {
        forget([begin](const Source& source) { return source.begin == begin; });
    });
}

DirectCache::~DirectCache() {
    accelerator_.set_free_listener({});
    {
        const std::lock_guard hold(mutex_);
        sweeping_ = false;
    }
    wake_sweeper_.notify_one();
    if (sweeper_.joinable()) sweeper_.join();
}

Region* DirectCache::acquire(const void* address, size_t size, Rights rights, DeviceSet devices,
                             Fallback fallback) {
    const auto begin = reinterpret_cast<uintptr_t>(address);
    if (config_.direct == false || size == 0) return nullptr;
    const auto allocation = accelerator_.allocation_of(address);
    if (!allocation || size > allocation->end - begin) return nullptr;
    // One registration serves the sends and the receives of a buffer, and the trial read.
    rights |= rights & kRemoteWrite ? kRemoteRead : kRemoteRead | kGetDestination;
    const Terms wanted{allocation->id, begin, begin + size, rights,
                       static_cast<DeviceSet>(devices & registrar_.in_use())};
    if (Entry* entry = use(wanted)) return entry;
    const std::lock_guard hold(adding_);
    Entry* added_meanwhile = use(wanted);
    return added_meanwhile ? added_meanwhile : add(wanted, *allocation, fallback);
}

void DirectCache::release(Region* region) {
    auto& entry = static_cast<Entry&>(*region);
    const std::lock_guard hold(mutex_);
    if (--entry.users != 0) return;
    const Source& source = *entry.source;
    if (!source.freed && (source.watched || (sweeping_ && fits_cap(source)))) {
        count_as_idle(entry, true);
    } else {
        entries_.remove_if([&](const Entry& each) { return &each == &entry; });
    }
    while ((idle_bytes_ > config_.cached_bytes || entries_.size() > kMostEntries) && evict_oldest())
        continue;
}

DirectCache::Entry* DirectCache::use(const Terms& wanted) {
    const std::lock_guard hold(mutex_);
    const auto found = std::ranges::find_if(
        entries_, [&](const Entry& each) { return each.terms.covers(wanted); });
    if (found == entries_.end()) return nullptr;
    if (found->users++ == 0) count_as_idle(*found, false);
    entries_.splice(entries_.begin(), entries_, found);
    return &*found;
}

bool DirectCache::fits_cap(const Allocation& allocation) const {
    return allocation.end - allocation.begin <= config_.cached_bytes;
}

DirectCache::Entry* DirectCache::add(const Terms& wanted, const Allocation& allocation,
                                     Fallback fallback) {
    const auto far = paths_.far_devices(allocation.gpu, wanted.devices);
    if (!far || is_refused(wanted)) return nullptr;
    const bool watched = accelerator_.watch(allocation);
    const ByteView bytes(reinterpret_cast<std::byte*>(wanted.begin), wanted.end - wanted.begin);
    if (!watched && !fits_cap(allocation) && bytes.size() < kLeastForOneUse &&
        fallback == Fallback::kStaging && config_.direct != true)
        return nullptr;

    drop_freed();
    Terms terms = wanted;
    auto registration = pin_around(terms, allocation);
    if (!registration) return nullptr;
    if (!paths_.prove(allocation.gpu, terms.devices, *registration, bytes)) {
        refusals_.push_front({terms, Clock::now() + kRefusalLasts});
        return nullptr;
    }
    if (!watched) start_sweeper();

    const std::lock_guard hold(mutex_);
    const auto sibling = std::ranges::find_if(
        entries_, [&](const Entry& each) { return each.terms.allocation == allocation.id; });
    auto source = sibling != entries_.end() ? sibling->source
                                            : std::make_shared<Source>(Source{allocation, watched});
    Entry& entry = entries_.emplace_front();
    entry.remote = {.keys = registration->remote_keys, .on_gpu = true, .far_devices = *far};
    entry.local_keys = &registration->local_keys;
    entry.terms = terms;
    entry.source = std::move(source);
    entry.registration = std::move(registration);
    entry.users = 1;
    add_atomically(counters_.gpu_registrations, 1);
    wake_sweeper_.notify_one();
    return &entry;
}

// Widens `terms` to what it has registered.
std::unique_ptr<Registration> DirectCache::pin_around(Terms& terms, const Allocation& allocation) {
    const auto widened = [&allocation, wanted = terms](uintptr_t step) {
        Terms wider = wanted;
        wider.begin =
            round_down(std::max(round_down(wanted.begin, step), allocation.begin), page_size());
        wider.end = round_up(std::min(round_up(wanted.end, step), allocation.end), page_size());
        return wider;
    };
    const Terms wide = terms = widened(kRegistrationStep);
    if (auto registration = pin(wide)) return registration;

    // The GPU's window on the bus may be full.
    int cause = errno;
    terms = widened(page_size());
    bool may_help = !terms.covers(wide);
    {
        const std::lock_guard hold(mutex_);
        while (evict_oldest()) may_help = true;
    }
    if (may_help) {
        if (auto registration = pin(terms)) return registration;
        cause = errno;
    }
    refuse(wide, cause);
    return nullptr;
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

void DirectCache::start_sweeper() {
    if (sweeper_.joinable()) return;
    const std::lock_guard hold(mutex_);
    try {
        sweeper_ = start_thread("openib-gpu", log_, [this] { sweep(); });
        sweeping_ = true;
    } catch (const std::system_error& error) {
        log_.trace(fmt::format("GPU memory is registered for each use: {}", error.what()));
    }
}

void DirectCache::sweep() {
    const auto is_unwatched = [](const Entry& entry) { return !entry.source->watched; };
    for (;; drop_freed()) {
        std::unique_lock hold(mutex_);
        wake_sweeper_.wait(
            hold, [&] { return !sweeping_ || std::ranges::any_of(entries_, is_unwatched); });
        if (wake_sweeper_.wait_for(hold, kSweepInterval, [this] { return !sweeping_; })) return;
    }
}

void DirectCache::drop_freed() {
    std::map<uint64_t, Allocation> suspects;
    {
        const std::lock_guard hold(mutex_);
        for (const Entry& entry : entries_) {
            if (entry.users == 0 && !entry.source->watched)
                suspects.emplace(entry.source->id, *entry.source);
        }
    }
    std::erase_if(suspects, [this](const auto& each) { return accelerator_.is_live(each.second); });
    if (!suspects.empty())
        forget([&](const Source& source) { return suspects.contains(source.id); });
}

// An entry that is in use goes when it is released.
void DirectCache::forget(const std::function<bool(const Source&)>& is_freed) {
    const std::lock_guard hold(mutex_);
    entries_.remove_if([&](const Entry& entry) {
        if (!is_freed(*entry.source)) return false;
        entry.source->freed = true;
        if (entry.users == 0) count_as_idle(entry, false);
        return entry.users == 0;
    });
}

void DirectCache::count_as_idle(const Entry& entry, bool idle) {
    Source& source = *entry.source;
    const bool alone = (idle ? source.idle_entries++ : --source.idle_entries) == 0;
    const size_t whole = alone ? source.end - source.begin : 0;
    const size_t bytes = source.watched ? entry.terms.end - entry.terms.begin : whole;
    idle_bytes_ = idle ? idle_bytes_ + bytes : idle_bytes_ - bytes;
}

bool DirectCache::evict_oldest() {
    const auto oldest = std::find_if(entries_.rbegin(), entries_.rend(),
                                     [](const Entry& entry) { return entry.users == 0; });
    if (oldest == entries_.rend()) return false;
    count_as_idle(*oldest, false);
    entries_.erase(std::next(oldest).base());
    return true;
}

bool DirectCache::is_refused(const Terms& wanted) {
    const Time now = Clock::now();
    while (!refusals_.empty() && (now > refusals_.back().until || refusals_.size() > kMostEntries))
        refusals_.pop_back();
    return std::ranges::any_of(refusals_, [&](const Refusal& refusal) {
        return refusal.terms.covers(wanted) && refusal.terms.devices == wanted.devices;
    });
}

void DirectCache::refuse(const Terms& terms, int cause) {
    refusals_.push_front({terms, Clock::now() + kRefusalLasts});
    const std::string text = fmt::format(
        "an adapter refuses GPU memory ({}), so it is copied through the host. GPUDirect needs "
        "dma-buf in the drivers of the GPU and of every adapter in use, or a peer-memory module "
        "such as nvidia-peermem. For ROCm's dma-buf, see btl_openib_gpu_kernel_config_file.",
        std::generic_category().message(cause));
    config_.direct == true ? log_.report("gpu-direct", text) : log_.trace(text);
}

}  // namespace openib::gpu
