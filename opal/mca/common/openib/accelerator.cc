#include "opal/mca/common/openib/accelerator.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <map>

#include "opal/mca/common/openib/cuda_rows.h"
#include "opal/mca/common/openib/gpu_vendors.h"
#include "opal/mca/common/openib/patches/buffer_place.h"
#include "opal/mca/common/openib/patches/cuda_context.h"
#include "opal/mca/common/openib/runtime.h"

#if OMPI_MAJOR_VERSION == 4

// Only CUDA builds define these. They end the process if a copy fails.
extern "C" {
[[gnu::weak]] bool opal_cuda_check_bufs(char* first, char* second);
[[gnu::weak]] void* opal_cuda_memcpy_sync(void* to, const void* from, size_t size);
}

namespace openib {
namespace {

bool is_gpu_address(const void* address) {
    auto* bytes = static_cast<char*>(const_cast<void*>(address));
    return address && opal_cuda_check_bufs(bytes, bytes);
}

class BlockingCuda final : public gpu::BlockingAccelerator {
public:
    bool holds(const void* address) override { return is_gpu_address(address); }
    void copy(void* to, const void* from, size_t size) override {
        if (size == 0) return;
        holds(to) || holds(from) ? opal_cuda_memcpy_sync(to, from, size)
                                 : std::memmove(to, from, size);
    }
    bool copy_rows(std::span<const Rows> all, Direction direction) override {
        return holds(reinterpret_cast<void*>(all.front().gpu)) && rows_.copy(all, direction);
    }

private:
    CudaRows rows_;
};

// Open MPI takes every pointer for the host's until some transport has had it load CUDA. The call
// is in a library of its own, unless the components are linked into libopen-pal. It turns
// opal_cuda_support off if there is no driver.
void load_cuda(Log& log) {
    const std::string library =
        fmt::format("{}/libmca_common_cuda.so.40", opal_install_dirs.libdir);
    dlopen(library.c_str(), RTLD_LAZY | RTLD_GLOBAL);
    if (const DriverCall<> load("mca_common_cuda_stage_one_init"); load.function) {
        load();
    } else {
        log.report("gpu-cuda",
                   fmt::format("GPU buffers cannot be used, since {} is missing.", library));
    }
}

std::unique_ptr<gpu::Accelerator> find_accelerator(HostLog& log, const Settings& /*settings*/) {
    if (buffers_may_be_on_devices()) load_cuda(log);
    if (!buffers_may_be_on_devices()) return nullptr;
    return std::make_unique<BlockingCuda>();
}

}  // namespace
}  // namespace openib

#else

namespace openib {

struct gpu::Accelerator::Event {
    Event(opal_accelerator_event_t* created, int device) : event(created), gpu(device) {}

    opal_accelerator_event_t* event;
    int gpu;
    std::atomic<bool> in_use{false};
};

namespace {

constexpr int kAnyGpu = MCA_ACCELERATOR_NO_DEVICE_ID;
static_assert(kAnyGpu == gpu::Accelerator::kCurrentGpu);
// With more copies than this under way in one direction, the rest block.
constexpr size_t kEventsPerStream = 24;

struct GpuPlace {
    int gpu;
    bool migrates;
};

// With CUDA, this also gives a thread that has no context the buffer's.
std::optional<GpuPlace> place_of(const void* address) {
    int gpu = kAnyGpu;
    uint64_t flags = 0;
    if (opal_accelerator.check_addr(address, &gpu, &flags) <= 0) return std::nullopt;
    return GpuPlace{gpu, (flags & MCA_ACCELERATOR_FLAGS_UNIFIED_MEMORY) != 0};
}

bool is_gpu_address(const void* address) { return place_of(address).has_value(); }

const char* accelerator_name() {
    return opal_accelerator_base_selected_component.base_version.mca_component_name;
}

// From 6.0 on, there is a further argument.
int create_accelerator_event(int gpu, opal_accelerator_event_t** event) {
#if OMPI_MAJOR_VERSION == 5
    return opal_accelerator.create_event(gpu, event);
#else
    return opal_accelerator.create_event(gpu, event, false);
#endif
}

// Its events are made together with it, because CUDA wants them in one context. None is ever
// destroyed: many programs reset their GPU before MPI_Finalize, and stale handles crash the driver.
class CopyStream {
public:
    explicit CopyStream(int gpu) {
        if (opal_accelerator.create_stream(gpu, &stream) != OPAL_SUCCESS) stream = nullptr;
        opal_accelerator_event_t* event = nullptr;
        while (stream && events.size() < kEventsPerStream &&
               create_accelerator_event(gpu, &event) == OPAL_SUCCESS) {
            events.emplace_back(event, gpu);
        }
    }
    CopyStream(const CopyStream&) = delete;
    CopyStream& operator=(const CopyStream&) = delete;

    opal_accelerator_stream_t* stream = nullptr;
    std::deque<gpu::Accelerator::Event> events;
};

class FrameworkAccelerator final : public gpu::Accelerator {
public:
    FrameworkAccelerator(HostLog& log, const gpu::Config& config)
        : log_(log), vendors_(accelerator_name(), config.kernel_config) {
        if (std::string_view(accelerator_name()) == "cuda") rows_.emplace();
    }

    bool holds(const void* address) override { return is_gpu_address(address); }

    std::optional<Allocation> allocation_of(const void* address) override {
        const auto place = place_of(address);
        if (!place || place->migrates) return std::nullopt;
        // A stale registration would lose data.
        if (vendors_.is_remappable(address)) return std::nullopt;
        void* base = nullptr;
        size_t size = 0;
        opal_accelerator_buffer_id_t id = 0;
        // An old ROCm gives 0 for every buffer.
        if (opal_accelerator.get_buffer_id(place->gpu, address, &id) != OPAL_SUCCESS || id == 0 ||
            opal_accelerator.get_address_range(place->gpu, address, &base, &size) != OPAL_SUCCESS)
            return std::nullopt;
        const auto begin = reinterpret_cast<uintptr_t>(base);
        return Allocation{begin, begin + size, id, place->gpu};
    }

    bool is_live(const Allocation& allocation) override {
        const auto known = vendors_.is_live(allocation);
        return known ? *known : Accelerator::is_live(allocation);
    }
    bool watch(const Allocation& allocation) override { return vendors_.watch(allocation); }
    void set_free_listener(const FreeListener& listener) override {
        GpuVendors::set_free_listener(listener);
    }

    std::optional<Dmabuf> export_dmabuf(uintptr_t begin, size_t size) override {
        return vendors_.export_dmabuf(begin, size);
    }
    bool is_coherent(int gpu) override { return vendors_.is_coherent(gpu); }

    std::string pci_folder(int gpu) override {
        if (gpu == kCurrentGpu && opal_accelerator.get_device(&gpu) != OPAL_SUCCESS) return {};
        opal_accelerator_pci_attr_t at{};
        if (opal_accelerator.get_device_pci_attr(gpu, &at) != OPAL_SUCCESS) return {};
        return fmt::format("/sys/bus/pci/devices/{:04x}:{:02x}:{:02x}.{:x}", at.domain_id,
                           at.bus_id, at.device_id, at.function_id);
    }

    void copy(void* to, const void* from, size_t size) override {
        if (size == 0) return;
        const auto target = place_of(to);
        const auto source = place_of(from);
        if (!target && !source) return void(std::memcpy(to, from, size));
        const auto type = !target   ? MCA_ACCELERATOR_TRANSFER_DTOH
                          : !source ? MCA_ACCELERATOR_TRANSFER_HTOD
                                    : MCA_ACCELERATOR_TRANSFER_DTOD;
        check(opal_accelerator.mem_copy(target ? target->gpu : kAnyGpu,
                                        source ? source->gpu : kAnyGpu, to, from, size, type),
              target ? to : from, size);
    }

    bool copy_rows(std::span<const Rows> all, Direction direction) override {
        return rows_ && holds(reinterpret_cast<void*>(all.front().gpu)) &&
               rows_->copy(all, direction);
    }

    Event* start_copy(void* to, const void* from, size_t size, Direction direction) override {
        const bool to_gpu = direction == Direction::kToGpu;
        const void* on_gpu = to_gpu ? to : from;
        const auto place = place_of(on_gpu);
        // A datatype can have blocks in the host's memory too. The GPU checks that this is one.
        if (!place) {
            check(opal_accelerator.mem_copy(kAnyGpu, kAnyGpu, to, from, size,
                                            MCA_ACCELERATOR_TRANSFER_UNSPEC),
                  on_gpu, size);
            return nullptr;
        }
        const int gpu = place->gpu;

        std::unique_lock hold(mutex_);
        CopyStream& stream = streams_.try_emplace({gpu, direction}, gpu).first->second;
        const auto event = std::ranges::find_if(
            stream.events, [](Event& one) { return !one.in_use.exchange(true); });
        hold.unlock();
        if (event == stream.events.end()) {
            copy(to, from, size);
            return nullptr;
        }
        const auto type = to_gpu ? MCA_ACCELERATOR_TRANSFER_HTOD : MCA_ACCELERATOR_TRANSFER_DTOH;
        check(opal_accelerator.mem_copy_async(to_gpu ? gpu : kAnyGpu, to_gpu ? kAnyGpu : gpu, to,
                                              from, size, stream.stream, type),
              on_gpu, size);
        check(opal_accelerator.record_event(gpu, event->event, stream.stream), on_gpu, size);
        return &*event;
    }

    bool finished(Event* event) override {
        const int status = opal_accelerator.query_event(event->gpu, event->event);
        if (status == OPAL_ERR_RESOURCE_BUSY) return false;
        if (status != OPAL_SUCCESS) fail("a buffer", status);
        event->in_use = false;
        return true;
    }

    bool pin(void* address, size_t size) override {
        return opal_accelerator.host_register(kAnyGpu, address, size) == OPAL_SUCCESS;
    }
    void unpin(void* address) override { opal_accelerator.host_unregister(kAnyGpu, address); }

private:
    void check(int status, const void* address, size_t size) {
        if (status != OPAL_SUCCESS) fail(fmt::format("{} bytes at {}", size, address), status);
    }

    [[noreturn]] void fail(std::string_view what, int status) {
        log_.report("gpu-copy",
                    fmt::format("the GPU could not copy {} (error {} from accelerator/{}). Check "
                                "that the buffer is as long as its message and is not freed while "
                                "in use, and that no kernel has failed.",
                                what, status, accelerator_name()));
        Runtime::abort_job();
    }

    HostLog& log_;
    const GpuVendors vendors_;
    std::optional<CudaRows> rows_;
    std::mutex mutex_;
    std::map<std::pair<int, Direction>, CopyStream> streams_;
};

std::unique_ptr<gpu::Accelerator> find_accelerator(HostLog& log, const Settings& settings) {
    if (!buffers_may_be_on_devices()) return nullptr;
    if (settings.keep_cuda_context) patches::keep_cuda_context();
    return std::make_unique<FrameworkAccelerator>(log, settings.gpu);
}

}  // namespace
}  // namespace openib

#endif

namespace openib {

std::unique_ptr<gpu::Accelerator> open_accelerator(HostLog& log, const Settings& settings) {
    auto accelerator = find_accelerator(log, settings);
    if (accelerator && settings.locate_gpu_data &&
        !patches::judge_buffers_by_their_data(is_gpu_address)) {
        log.report("gpu-datatypes",
                   "this Open MPI cannot be patched to find GPU data that is passed as MPI_BOTTOM, "
                   "or with an address outside its allocation, and such a call may crash. Set "
                   "btl_openib_gpu_locate_data to false to go without the patch.");
    }
    return accelerator;
}

}  // namespace openib
