#include "contrib/softgpu/gpu.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>

namespace softgpu {
namespace {

std::string variable(const char* name) {
    const char* text = getenv(name);
    return text ? text : "";
}

// 0 if the variable is unset.
double read_amount(const char* name) {
    const std::string text = variable(name);
    char* end = nullptr;
    const double number = strtod(text.c_str(), &end);
    const size_t power =
        *end ? std::string_view("kmg").find(static_cast<char>(tolower(*end))) + 1 : 0;
    if (!(number == 0 || (number >= 1 && number < 1e18)) ||
        (*end && (power == 0 || end[1] || end == text.c_str())))
        throw std::runtime_error(std::string(name) + " must be a number, such as 500M");
    return number * static_cast<double>(uint64_t{1} << 10 * power);
}

std::string read_choice(const char* name, std::initializer_list<std::string_view> choices,
                        const char* if_unset = "") {
    std::string text = variable(name);
    if (text.empty()) return if_unset;
    std::string all;
    for (const std::string_view choice : choices) {
        if (text == choice) return text;
        (all += all.empty() ? "" : ", ") += choice;
    }
    throw std::runtime_error(std::string(name) + " must be one of " + all);
}

}  // namespace

Gpu::Gpu()
    : failing_(read_choice("SOFTGPU_FAIL", {"copy", "stream", "pin"})),
      vendor_(read_choice("SOFTGPU_DMABUF", {"cuda", "hsa", "none"}, "cuda")),
      link_(read_choice("SOFTGPU_LINK", {"coherent", "pcie"})),
      memory_(static_cast<size_t>(read_amount("SOFTGPU_BYTES"))),
      copies_(memory_, read_amount("SOFTGPU_BYTES_PER_SECOND")) {}

Gpu& Gpu::get() try {
    static Gpu* const gpu = new Gpu;  // never destroyed: a program's allocations outlive MPI
    return *gpu;
} catch (const std::exception& error) {
    fprintf(stderr, "softgpu: %s\n", error.what());
    _exit(1);
}

std::optional<Memory::Allocation> Gpu::find(const void* address) {
    if (!in_range(address)) return std::nullopt;
    const std::lock_guard hold(mutex_);
    const Memory::Allocation* allocation = memory_.find(address);
    return allocation ? std::optional(*allocation) : std::nullopt;
}

void* Gpu::allocate(size_t size, Memory::Kind kind) {
    is_current = true;
    const std::lock_guard hold(mutex_);
    return memory_.allocate(size, kind);
}

bool Gpu::release(const void* address) {
    std::unique_lock hold(mutex_);
    while (const auto watcher = watchers_.extract(reinterpret_cast<uintptr_t>(address))) {
        hold.unlock();
        watcher.mapped()();
        hold.lock();
    }
    return !address || memory_.release(address);
}

bool Gpu::remap(const void* address) {
    const std::lock_guard hold(mutex_);
    return memory_.remap(address);
}

bool Gpu::watch(const void* address, std::function<void()> before_free) {
    const auto allocation = find(address);
    if (!allocation || allocation->kind != Memory::Kind::kPlain) return false;
    const std::lock_guard hold(mutex_);
    watchers_.emplace(allocation->begin, std::move(before_free));
    return true;
}

int Gpu::export_pages(std::string_view exporter, const void* address, size_t size,
                      uint64_t& offset) {
    const auto allocation = find(address);
    if (!is_of(exporter) || !allocation || allocation->kind == Memory::Kind::kManaged) return -1;
    offset = reinterpret_cast<uintptr_t>(address) - allocation->begin;
    if (offset != Memory::whole_pages(offset) || size != Memory::whole_pages(size) ||
        size > Memory::whole_pages(allocation->size) - offset)
        return -1;
    return fcntl(allocation->fd, F_DUPFD_CLOEXEC, 0);
}

bool Gpu::pin(const void* address, size_t size) {
    const std::lock_guard hold(mutex_);
    return failing_ != "pin" && pinned_.emplace(reinterpret_cast<uintptr_t>(address), size).second;
}

bool Gpu::unpin(const void* address) {
    const std::lock_guard hold(mutex_);
    return pinned_.erase(reinterpret_cast<uintptr_t>(address)) != 0;
}

bool Gpu::is_pinned(const void* address, size_t size) const {
    const auto begin = reinterpret_cast<uintptr_t>(address);
    const auto after = pinned_.upper_bound(begin);
    return in_range(address) ||
           (after != pinned_.begin() &&
            begin + size <= std::prev(after)->first + std::prev(after)->second);
}

Copies::Stream* Gpu::new_stream() {
    const std::lock_guard hold(mutex_);
    return failing_ == "stream" ? nullptr : &streams_.emplace_back();
}

bool Gpu::copy(const Copies::Copy& copy) {
    if (failing_ == "copy") return false;
    std::unique_lock hold(mutex_);
    const auto due = copies_.schedule(copy);
    const bool copied = copies_.carry_out(copy);
    hold.unlock();
    while (Copies::Clock::now() < due) continue;
    return copied;
}

bool Gpu::start_copy(Copies::Stream& stream, const Copies::Copy& copy) {
    std::unique_lock hold(mutex_);
    if (failing_ == "copy" || !is_pinned(copy.to, copy.size) || !is_pinned(copy.from, copy.size)) {
        hold.unlock();
        return this->copy(copy);
    }
    copies_.start(stream, copy);
    return true;
}

Gpu::Mark Gpu::mark(Copies::Stream& stream) {
    const std::lock_guard hold(mutex_);
    return {&stream, stream.started()};
}

Gpu::Progress Gpu::progress_at(Mark mark) {
    if (!mark.stream) return Progress::kDone;
    const std::lock_guard hold(mutex_);
    if (!copies_.has_reached(*mark.stream, mark.count)) return Progress::kBusy;
    return mark.stream->failed ? Progress::kFailed : Progress::kDone;
}

bool Gpu::copy_unseen(const Copies::Copy& copy) {
    const std::lock_guard hold(mutex_);
    return copies_.carry_out(copy);
}

uint64_t Gpu::copied_bytes() {
    const std::lock_guard hold(mutex_);
    return copies_.copied_bytes();
}

}  // namespace softgpu
