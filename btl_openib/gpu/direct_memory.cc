#include "btl_openib/gpu/direct_memory.h"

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
constexpr size_t kMostKept = 256;  // registrations, and refusals
// A refusal is slow, and is usually for good.
constexpr auto kRefusalLasts = std::chrono::seconds(10);

}  // namespace

DirectMemory::DirectMemory(Engine& engine, Accelerator& accelerator, const Config& config,
                           Counters& counters, Log& log)
    : registrar_(engine.registrar()),
      accelerator_(accelerator),
      config_(config),
      counters_(counters),
      log_(log),
      cache_(
          registrar_, no_events_,
          {.idle_bytes = config.cached_bytes, .total_bytes = SIZE_MAX, .idle_regions = kMostKept},
          unreported_),
      paths_(engine, accelerator, config, log) {
    accelerator.set_free_listener([this](uintptr_t begin) {
        cache_.forget_allocations([begin](const Allocation& each) { return each.begin == begin; });
    });
}

DirectMemory::~DirectMemory() {
    accelerator_.set_free_listener({});
    {
        const std::lock_guard hold(mutex_);
        closing_ = true;
    }
    wake_sweeper_.notify_one();
    if (sweeper_.joinable()) sweeper_.join();
}

Region* DirectMemory::acquire(const void* address, size_t size, Rights rights, DeviceSet devices,
                              Fallback fallback) {
    const auto begin = reinterpret_cast<uintptr_t>(address);
    if (config_.direct == false || size == 0) return nullptr;
    const auto allocation = accelerator_.allocation_of(address);
    if (!allocation || size > allocation->end - begin) return nullptr;
    // One registration serves the sends and the receives of a buffer, and the trial read.
    rights |= rights & kRemoteWrite ? kRemoteRead : kRemoteRead | kGetDestination;
    const Terms wanted{{begin, begin + size},
                       rights,
                       static_cast<DeviceSet>(devices & registrar_.in_use()),
                       allocation->id};
    if (Region* region = cache_.reuse(wanted)) return region;
    const std::lock_guard hold(mutex_);
    Region* added_meanwhile = cache_.reuse(wanted);
    return added_meanwhile ? added_meanwhile : add(wanted, *allocation, fallback);
}

Region* DirectMemory::add(const Terms& wanted, const Allocation& allocation, Fallback fallback) {
    using enum RegistrationCache::Charge;
    const auto far = paths_.far_devices(allocation.gpu, wanted.devices);
    if (!far || is_refused(wanted)) return nullptr;
    const bool watched = accelerator_.watch(allocation);
    const bool fits_cap = allocation.size() <= config_.cached_bytes;
    const ByteView bytes(reinterpret_cast<std::byte*>(wanted.pages.begin), wanted.pages.size());
    if (!watched && !fits_cap && bytes.size() < kLeastForOneUse && fallback == Fallback::kStaging &&
        config_.direct != true)
        return nullptr;

    drop_freed();
    Terms terms = wanted;
    auto registration = pin_around(terms, allocation);
    if (!registration || !paths_.prove(allocation.gpu, terms.devices, *registration, bytes)) {
        refusals_.push_front({terms, Clock::now() + kRefusalLasts});
        return nullptr;
    }
    add_atomically(counters_.gpu_registrations, 1);
    const auto charge = watched ? kPages : fits_cap && has_sweeper() ? kAllocation : kNotKept;
    wake_sweeper_.notify_one();
    return cache_.adopt(terms, std::move(registration), {.on_gpu = true, .far_devices = *far},
                        allocation, charge);
}

// Widens `terms` to what it has registered, or to all that was refused.
std::unique_ptr<Registration> DirectMemory::pin_around(Terms& terms, const Allocation& allocation) {
    Terms narrow = terms;
    narrow.pages = terms.pages.widened(page_size());
    terms.pages = terms.pages.widened(kRegistrationStep)
                      .within({allocation.begin, allocation.end})
                      .widened(page_size());
    if (auto registration = pin(terms)) return registration;

    // The GPU's window on the bus may be full.
    int cause = errno;
    if (cache_.evict_idle() || !narrow.covers(terms)) {
        if (auto registration = pin(narrow)) {
            terms = narrow;
            return registration;
        }
        cause = errno;
    }
    const std::string text = fmt::format(
        "an adapter refuses GPU memory ({}), so it is copied through the host. GPUDirect needs "
        "dma-buf in the drivers of the GPU and of every adapter in use, or a peer-memory module "
        "such as nvidia-peermem. For ROCm's dma-buf, see btl_openib_gpu_kernel_config_file.",
        std::generic_category().message(cause));
    config_.direct == true ? log_.report("gpu-direct", text) : log_.trace(text);
    return nullptr;
}

// With a peer-memory module in the kernel, an ordinary registration takes a GPU's address.
std::unique_ptr<Registration> DirectMemory::pin(const Terms& terms) {
    auto* address = reinterpret_cast<void*>(terms.pages.begin);
    const size_t size = terms.pages.size();
    if (const auto dmabuf = accelerator_.export_dmabuf(terms.pages.begin, size)) {
        auto registration = registrar_.pin(address, size, terms.rights, terms.devices, &*dmabuf);
        close(dmabuf->fd);
        if (registration) return registration;
    }
    return registrar_.pin(address, size, terms.rights, terms.devices);
}

bool DirectMemory::has_sweeper() try {
    if (sweeper_.joinable()) return true;
    sweeper_ = start_thread("openib-gpu", log_, [this] {
        for (std::unique_lock hold(mutex_); !closing_;)
            drop_freed() ? void(wake_sweeper_.wait_for(hold, kSweepInterval))
                         : wake_sweeper_.wait(hold);
    });
    return true;
} catch (const std::system_error& error) {
    log_.trace(fmt::format("GPU memory is registered for each use: {}", error.what()));
    return false;
}

// True if an allocation is left whose free no driver will announce.
bool DirectMemory::drop_freed() {
    auto freed = cache_.charged_allocations();
    const size_t live = std::erase_if(
        freed, [this](const auto& each) { return accelerator_.is_live(each.second); });
    if (!freed.empty())
        cache_.forget_allocations([&](const Allocation& each) { return freed.contains(each.id); });
    return live != 0;
}

bool DirectMemory::is_refused(const Terms& wanted) {
    const Time now = Clock::now();
    while (!refusals_.empty() && (now > refusals_.back().until || refusals_.size() > kMostKept))
        refusals_.pop_back();
    return std::ranges::any_of(refusals_, [&](const Refusal& refusal) {
        return refusal.terms.covers(wanted) && refusal.terms.devices == wanted.devices;
    });
}

}  // namespace openib::gpu
