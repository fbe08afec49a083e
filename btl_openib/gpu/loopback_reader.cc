#include "btl_openib/gpu/loopback_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <thread>

#include "btl_openib/base/clock.h"
#include "btl_openib/base/error.h"

namespace openib::gpu {
namespace {

constexpr auto kReadPatience = std::chrono::seconds(2);

}  // namespace

LoopbackReader::LoopbackReader(Device& device, const LoopbackRoute& route)
    : region_(created(ibv_reg_mr(device.domain.get(), page_.data(), page_.size(),
                                 IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ),
                      "ibv_reg_mr")),
      driver_(device, Backend::kClassic, lock_),
      completions_(driver_, CqHandle(created(driver_.create_cq(2 * Loopback::kDepth, nullptr, 0),
                                             "ibv_create_cq"))),
      loopback_(driver_, completions_, nullptr, IBV_QPT_RC, route) {
    const std::span source(page_.data() + kMostBytes, kMostBytes);
    std::ranges::fill(source, std::byte{1});
    if (const auto fault =
            check({reinterpret_cast<uintptr_t>(source.data()), region_->rkey}, source))
        throw Error("a read of host memory " + *fault);
}

std::optional<std::string> LoopbackReader::check(RemoteAddress source, ByteView expected) {
    const std::span target(page_.data(), expected.size());
    std::ranges::transform(expected, target.begin(), std::bit_not());
    const Segment sink{target.data(), static_cast<uint32_t>(target.size()), region_->lkey};
    if (loopback_.sends.read(sink, source, {1, IBV_SEND_SIGNALED}) != 0) return "was refused";
    const Time deadline = Clock::now() + kReadPatience;
    ibv_wc done{};
    for (int polled = 0; polled <= 0; std::this_thread::yield()) {
        const bool late = Clock::now() > deadline;
        polled = completions_.poll(&done, 1);
        if (polled <= 0 && late) return "did not complete";
    }
    if (done.status != IBV_WC_SUCCESS)
        return fmt::format("failed: {}", ibv_wc_status_str(done.status));
    if (!std::ranges::equal(target, expected)) return "gave wrong data";
    return std::nullopt;
}

}  // namespace openib::gpu
