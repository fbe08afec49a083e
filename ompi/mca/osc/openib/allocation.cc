#include "ompi/mca/osc/openib/allocation.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ompi/mca/osc/openib/dev_shm.h"
#include "ompi/mca/osc/openib/module.h"

namespace openib::osc {
namespace {

// No host has more, and the sum of its ranks' parts cannot overflow.
constexpr uint64_t kLargestSharedPart = uint64_t{1} << 46;

struct HostPart {
    uint64_t size;
    uint64_t alignment;
    uint32_t rank;
    uint32_t unit;
};

size_t round_up(size_t size, size_t step) { return (size + step - 1) / step * step; }

// The segment holds a RankState for each rank, a post flag for each pair of ranks, and the parts,
// each on pages of its own.
class Segment {
public:
    Segment(MPI_Comm host, const HostPart& own) : host_(host), parts_(ompi_comm_size(host)) {
        PMPI_Allgather(&own, sizeof own, MPI_BYTE, parts_.data(), sizeof own, MPI_BYTE, host);
        const size_t count = parts_.size();
        starts_.push_back(round_up(count * sizeof(window::RankState) + count * count, page_));
        for (const HostPart& part : parts_)
            starts_.push_back(starts_.back() + round_up(part.size, page_));
    }

    bool is_possible() const {
        return parts_.size() > 1 && std::ranges::all_of(parts_, [this](const HostPart& part) {
                   return part.alignment <= page_ && part.size <= kLargestSharedPart;
               });
    }

    // Collective over the host. Null on all of its ranks if one fails.
    Allocation map(uint64_t id, Log& log) const {
        const std::string name = fmt::format("/openib-window-{:x}-{}", id, parts_.front().rank);
        const bool leads = own_ == 0;
        int file = leads ? shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600) : -1;
        constexpr uint64_t kNoRoom = UINT64_MAX;
        uint64_t to_leave =
            file < 0 ? kNoRoom : bytes_to_leave(file, starts_.back()).value_or(kNoRoom);
        if (leads && to_leave == kNoRoom) explain(file < 0 ? errno : ENOSPC, log);
        PMPI_Bcast(&to_leave, 1, MPI_UINT64_T, 0, host_);
        if (!leads && to_leave != kNoRoom) file = shm_open(name.c_str(), O_RDWR, 0);
        const bool opened = all_agree(file >= 0 && to_leave != kNoRoom, host_);
        if (leads && file >= 0) shm_unlink(name.c_str());
        Allocation mapping = opened ? fill_and_map(file, to_leave, log) : nullptr;
        if (file >= 0) close(file);
        return all_agree(mapping != nullptr, host_) ? mapping : nullptr;
    }

    void describe(std::byte* mapping, window::Setup& setup) const {
        const size_t count = parts_.size();
        auto* states = reinterpret_cast<window::RankState*>(mapping);
        auto* posts = reinterpret_cast<std::atomic<uint8_t>*>(states + count);
        setup.base = mapping + starts_[own_];
        setup.shared_state = &states[own_];
        for (size_t other = 0; other < count; ++other) {
            if (other == own_) continue;
            const HostPart& part = parts_[other];
            setup.neighbours.push_back({part.rank, part.unit, mapping + starts_[other], part.size,
                                        &states[other], &posts[other * count + own_],
                                        &posts[own_ * count + other]});
        }
    }

private:
    static void explain(int error, Log& log) {
        log.trace(fmt::format("a window is not shared: /dev/shm: {}", std::strerror(error)));
    }

    // Each rank takes its own pages, which then lie near it.
    Allocation fill_and_map(int file, uint64_t to_leave, Log& log) const {
        const size_t begin = own_ == 0 ? 0 : starts_[own_];
        if (const int error = take_pages(file, begin, starts_[own_ + 1], to_leave)) {
            explain(error, log);
            return nullptr;
        }
        const size_t size = starts_.back();
        void* mapping = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        if (mapping == MAP_FAILED) return nullptr;
        return {mapping, [size](void* memory) { munmap(memory, size); }};
    }

    MPI_Comm host_;
    const size_t own_ = ompi_comm_rank(host_);
    const size_t page_ = getpagesize();
    std::vector<HostPart> parts_;
    std::vector<size_t> starts_;  // of each part, and the end of the last
};

Allocation allocate_shared(MPI_Comm communicator, size_t alignment, window::Setup& setup,
                           Log& log) {
    MPI_Comm host = MPI_COMM_NULL;
    if (PMPI_Comm_split_type(communicator, MPI_COMM_TYPE_SHARED, static_cast<int>(setup.rank),
                             MPI_INFO_NULL, &host) != MPI_SUCCESS) {
        return nullptr;
    }
    const Segment segment(host, {setup.size, alignment, setup.rank, setup.unit});
    Allocation mapping = segment.is_possible() ? segment.map(setup.id, log) : nullptr;
    if (mapping) segment.describe(static_cast<std::byte*>(mapping.get()), setup);
    PMPI_Comm_free(&host);
    return mapping;
}

}  // namespace

Allocation allocate_window(ompi_communicator_t* communicator, size_t alignment, bool share,
                           window::Setup& setup, Log& log) {
    Allocation memory = share ? allocate_shared(communicator, alignment, setup, log) : nullptr;
    if (!memory && posix_memalign(&setup.base, alignment, std::max<size_t>(setup.size, 1)) == 0)
        memory.reset(setup.base, free);
    return all_agree(memory != nullptr, communicator) ? memory : nullptr;
}

}  // namespace openib::osc
