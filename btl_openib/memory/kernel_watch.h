// Has the kernel report the release of private anonymous memory, whatever code makes the call.
//
// The kernel frees an unmapped address before it reports that, so another thread can map it and
// pass it to MPI while the event is still on its way. It also reports nothing when shmat replaces a
// mapping. So check() asks the kernel each time.
#pragma once

#include <atomic>
#include <optional>
#include <thread>

#include "btl_openib/base/host.h"
#include "btl_openib/memory/mappings.h"
#include "btl_openib/memory/userfault.h"

namespace openib {

class KernelWatch final : public MemoryEvents {
public:
    // Throws as Userfault does.
    explicit KernelWatch(Log& log) : log_(log) {}
    KernelWatch(const KernelWatch&) = delete;
    KernelWatch& operator=(const KernelWatch&) = delete;
    ~KernelWatch() override { stop(); }

    void start(ReleaseLog& releases) override { releases_ = &releases; }
    void stop() override;

    std::vector<AddressRange> watch(AddressRange pages) override;
    Verdict check(std::span<const AddressRange> parts) override;
    void tend() override;
    bool may_be_discarding() const override;

private:
    bool has_reader();
    void read_events();
    Verdict probe(AddressRange range) const;
    bool watch_part(const Mapping& mapping, AddressRange part);
    bool unwatch_all() const;

    Log& log_;
    ReleaseLog* releases_ = nullptr;
    std::optional<Userfault> userfault_{std::in_place};
    PrivateMemory private_memory_;

    std::mutex mutex_;  // guards the next four
    std::thread reader_;
    uint32_t reads_when_counted_ = 0;
    size_t watches_since_count_ = 0;
    bool has_room_ = true;

    Bell stop_;
    std::atomic<bool> reader_runs_{false};
    std::atomic<uint32_t> reads_{0};  // odd while events may have been read and not yet marked
    std::atomic<Time> discarded_at_{};
};

}  // namespace openib
