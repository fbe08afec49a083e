// What the cache keeps, and that it lets go of pages however they leave. softhca pins nothing, so
// these tests count hits; the guests' pages.* tests show the bytes.
#include <gtest/gtest.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <map>
#include <random>
#include <thread>

#include "btl_openib/base/report_list.h"
#include "btl_openib/memory/cache_mode.h"
#include "btl_openib/memory/kernel_watch.h"
#include "btl_openib/memory/pages.h"
#include "tests/unit/engine_rig.h"

namespace openib::engine_test {
namespace {

class CacheTest : public testing::Test {
protected:
    static constexpr size_t kBytes = 256 << 10;
    static constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS;

    void start(std::unique_ptr<MemoryEvents> chosen) {
        events = std::move(chosen);
        cache.emplace(cluster[0].engine->registrar(), *events,
                      RegistrationCache::Limits{true, SIZE_MAX, SIZE_MAX}, counters);
    }

    // By system calls, which no sanitizer or hook sees.
    static char* map(int flags = kPrivate, void* where = nullptr, int file = -1) {
        return reinterpret_cast<char*>(
            syscall(SYS_mmap, where, kBytes, PROT_READ | PROT_WRITE, flags, file, 0));
    }
    static void unmap(void* pages) { syscall(SYS_munmap, pages, kBytes); }

    bool hits(const void* buffer, size_t size = kBytes) {
        const uint64_t before = counters.cache_hits;
        Region* region = cache->acquire(buffer, size, kRemoteRead);
        EXPECT_NE(region, nullptr);
        if (region) cache->release(region);
        return counters.cache_hits != before;
    }
    bool is_kept(const void* buffer, size_t size = kBytes) {
        hits(buffer, size);
        return hits(buffer, size);
    }
    bool is_registered_for(Need need, const void* buffer, size_t size) {
        Region* region = cache->acquire(buffer, size, 0, kAllDevices, need);
        if (region) cache->release(region);
        return region != nullptr;
    }

    Cluster cluster{{.nodes = 1}};
    Counters counters;
    ReportList log;
    std::unique_ptr<MemoryEvents> events;
    std::optional<RegistrationCache> cache;
};

class UnwatchedCache : public CacheTest {
    void SetUp() override { start(std::make_unique<MemoryEvents>()); }
};

class WatchedCache : public CacheTest {
    void SetUp() override {
        const CacheMode mode = CacheMode::choose(true, false);
        if (mode.kind != CacheMode::kUserfaultfd) GTEST_SKIP() << mode.obstacle;
        start(std::make_unique<KernelWatch>(log));
    }
};

// Vouches for all pages, and the test marks those that go.
struct ScriptedEvents : MemoryEvents {
    void start(ReleaseLog& log) override { releases = &log; }
    std::vector<AddressRange> watch(AddressRange pages) override { return {pages}; }

    ReleaseLog* releases = nullptr;
};

TEST_F(CacheTest, HitsExactlyWhatAnUnreleasedRegistrationCovers) {
    constexpr size_t kPages = 512;
    const Pages pages(kPages * page_size());
    start(std::make_unique<ScriptedEvents>());
    std::vector<AddressRange> kept;
    std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): every run is the same
    const auto pick = [&](size_t most_pages) {
        const size_t count = 1 + random() % most_pages;
        const uintptr_t begin =
            reinterpret_cast<uintptr_t>(pages.data()) + random() % (kPages - count) * page_size();
        return AddressRange{begin, begin + count * page_size()};
    };
    const int64_t regions = device_counter("live_mrs");
    for (int step = 0; step < 2000; ++step) {
        const AddressRange range = pick(step % 250 == 249 ? kPages - 1 : 3);
        if (step % 100 == 50) {
            static_cast<ScriptedEvents&>(*events).releases->mark(range.begin, range.size());
            std::erase_if(kept, [&](const AddressRange& each) {
                return each.begin < range.end && range.begin < each.end;
            });
            continue;
        }
        const bool covered =
            std::ranges::any_of(kept, [&](const auto& each) { return each.contains(range); });
        ASSERT_EQ(hits(reinterpret_cast<void*>(range.begin), range.size()), covered) << step;
        if (covered) continue;
        std::erase_if(kept, [&](const AddressRange& each) { return range.contains(each); });
        kept.push_back(range);
    }
    EXPECT_EQ(device_counter("live_mrs") - regions, std::ssize(kept));
}

TEST_F(CacheTest, ABufferThatSlidesLeavesFewRegistrationsOfEachPage) {
    constexpr size_t kSteps = 256;
    const Pages pages(2 * kSteps * page_size());
    start(std::make_unique<ScriptedEvents>());
    const int64_t regions = device_counter("live_mrs");
    for (size_t step = 0; step < kSteps; ++step)
        EXPECT_TRUE(is_kept(pages.data() + step * page_size(), kSteps * page_size()));
    EXPECT_LE(device_counter("live_mrs") - regions, 32);
}

TEST_F(UnwatchedCache, FindsARegistrationBehindManyThatDoNotServe) {
    char* pages = map();
    const size_t count = kBytes / page_size();
    cache->own(pages, kBytes);
    ASSERT_TRUE(is_kept(pages));
    for (size_t page = 1; page < count; ++page)
        cache->release(cache->acquire(pages + page * page_size(), 1, kRemoteWrite));
    EXPECT_TRUE(hits(pages + kBytes - 1, 1));
}

TEST_F(UnwatchedCache, KeepsOnlyItsOwnMemory) {
    char* pages = map();
    EXPECT_FALSE(is_kept(pages));
    cache->own(pages + 100, kBytes / 2);
    EXPECT_TRUE(is_kept(pages + 100, kBytes / 2));
    EXPECT_FALSE(is_kept(pages + 100, kBytes - 100));
    const int64_t regions = device_counter("live_mrs");
    cache->disown(pages + 100);
    EXPECT_EQ(device_counter("live_mrs"), regions - 1);
    EXPECT_FALSE(hits(pages + 100, kBytes / 2));
    EXPECT_FALSE(hits(pages + 100, kBytes / 2));
}

TEST_F(UnwatchedCache, LeavesToACopyWhatIsNotWorthOneRegistration) {
    char* pages = map();
    EXPECT_FALSE(is_registered_for(Need::kOrCopy, pages, 32 << 10));
    EXPECT_TRUE(is_registered_for(Need::kOrCopy, pages, kBytes));
    EXPECT_FALSE(is_registered_for(Need::kAhead, pages, kBytes));
    cache->own(pages, kBytes);
    EXPECT_TRUE(is_registered_for(Need::kOrCopy, pages, 32 << 10));
    EXPECT_EQ(counters.registration_failures, 0U);
}

TEST_F(WatchedCache, KeepsPrivateAnonymousMemoryOfEveryKind) {
    static std::array<char, 3 * kBytes> variable;
    std::array<char, kBytes> on_stack{};
    const std::vector<char> allocated(kBytes);
    char* split = map();
    madvise(split + kBytes / 2, kBytes / 2, MADV_DONTDUMP);
    for (const char* buffer : std::array<const char*, 5>{map(), variable.data() + kBytes,
                                                         on_stack.data(), allocated.data(), split})
        EXPECT_TRUE(is_kept(buffer));
}

TEST_F(WatchedCache, KeepsNothingThatAnotherProcessCanEmpty) {
    const Descriptor file(memfd_create("pages", 0), "memfd_create");
    ASSERT_EQ(ftruncate(file.fd(), kBytes), 0);
    EXPECT_FALSE(is_kept(map(MAP_SHARED, nullptr, file.fd())));
    EXPECT_FALSE(is_kept(map(MAP_PRIVATE, nullptr, file.fd())));
    EXPECT_FALSE(is_kept(map(MAP_SHARED | MAP_ANONYMOUS)));
}

TEST_F(WatchedCache, SeesEachSystemCallThatReplacesPages) {
    const auto attach_segment_over = [](char* pages) {
        const int segment = shmget(IPC_PRIVATE, page_size(), 0600);
        syscall(SYS_shmat, segment, pages, SHM_REMAP);
        shmctl(segment, IPC_RMID, nullptr);
    };
    constexpr int kMoveButKeepMapping = MREMAP_MAYMOVE | 4;  // MREMAP_DONTUNMAP
    const std::map<std::string, std::function<void(char*)>> ways{
        {"munmap", [](char* at) { unmap(at), map(kPrivate | MAP_FIXED, at); }},
        {"mmap", [](char* at) { map(kPrivate | MAP_FIXED, at); }},
        {"discard", [](char* at) { syscall(SYS_madvise, at + page_size(), 1, MADV_DONTNEED); }},
        {"free", [](char* at) { syscall(SYS_madvise, at, kBytes, MADV_FREE); }},
        {"move away",
         [](char* at) { syscall(SYS_mremap, at, kBytes, kBytes, kMoveButKeepMapping, nullptr); }},
        {"move over",
         [](char* at) {
             syscall(SYS_mremap, map(), kBytes, kBytes, MREMAP_MAYMOVE | MREMAP_FIXED, at);
         }},
        {"shmat", attach_segment_over},
        {"shmat, and then memory that is watched anew",
         [&](char* at) {
             attach_segment_over(at);
             map(kPrivate | MAP_FIXED, at);
             is_registered_for(Need::kAlways, at, 1);
         }},
    };
    for (const auto& [name, replace] : ways) {
        char* pages = map();
        ASSERT_TRUE(is_kept(pages)) << name;
        replace(pages);
        EXPECT_FALSE(hits(pages)) << name;
    }
}

TEST_F(WatchedCache, SeesTheProgramDiscardOurOwnMemory) {
    char* pages = map();
    cache->own(pages, kBytes);
    ASSERT_TRUE(is_kept(pages));
    syscall(SYS_madvise, pages, kBytes, MADV_DONTNEED);
    EXPECT_FALSE(hits(pages));
}

TEST_F(WatchedCache, GoesOnKeepingWhatItDisownsUntilItsPagesGo) {
    char* pages = map();
    cache->own(pages, kBytes);
    ASSERT_TRUE(is_kept(pages));
    cache->disown(pages);
    EXPECT_TRUE(hits(pages));
    map(kPrivate | MAP_FIXED, pages);
    EXPECT_FALSE(hits(pages));
}

// Unwatched, each new page would merge with its neighbours again.
TEST_F(WatchedCache, StopsWatchingBeforeTheProcessRunsOutOfMappings) {
    constexpr size_t kPages = 24000;
    const Pages pages(kPages * page_size() + 1);
    ASSERT_TRUE(is_kept(pages.data()));
    for (size_t page = 0; page < kPages; page += 2) {
        syscall(SYS_mmap, pages.data() + page * page_size(), page_size(), PROT_READ | PROT_WRITE,
                kPrivate | MAP_FIXED, -1, 0);
        if (page % 1000 == 0) cache->drop_released();
    }
    size_t mappings = 0;
    for_each_mapping([&](const Mapping&) { return ++mappings != 0; });
    EXPECT_LT(mappings, 22000U);
    EXPECT_FALSE(is_kept(pages.data()));
}

// The address is free again before the kernel has reported the munmap.
TEST_F(WatchedCache, MissesAnAddressThatAnotherThreadIsStillUnmapping) {
    for (int round = 0; round < 300; ++round) {
        char* pages = map();
        // The cache may decline pages while it is unsure of a recent release.
        for (int tries = 1; !is_kept(pages); ++tries) ASSERT_LT(tries, 10) << "round " << round;
        std::atomic<bool> unmapped = false;
        const std::jthread other([&] { unmap(pages), unmapped = true; });
        char* again = nullptr;
        for (bool last = false; again != pages && !last; std::this_thread::yield()) {
            last = unmapped;
            again = map(kPrivate | MAP_FIXED_NOREPLACE, pages);
            if (again == pages) {
                ASSERT_FALSE(hits(pages)) << "round " << round;
                unmap(pages);
            }
        }
    }
}

TEST_F(WatchedCache, SpansNoGapsJustAfterADiscard) {
    char* pages = map();
    ASSERT_TRUE(is_registered_for(Need::kAhead, pages, kBytes));
    syscall(SYS_madvise, pages, page_size(), MADV_DONTNEED);
    EXPECT_FALSE(is_registered_for(Need::kAhead, pages, kBytes));
}

TEST_F(WatchedCache, LeavesAMappingWholeSoThatItCanGrow) {
    char* pages = map();
    ASSERT_TRUE(is_kept(pages + kBytes / 2, kBytes / 4));
    EXPECT_NE(syscall(SYS_mremap, pages, kBytes, 4 * kBytes, MREMAP_MAYMOVE, nullptr), -1);
}

TEST_F(WatchedCache, LeavesAloneWhatAnotherUserfaultfdWatches) {
    char* pages = map(kPrivate | MAP_NORESERVE);
    const AddressRange range{reinterpret_cast<uintptr_t>(pages),
                             reinterpret_cast<uintptr_t>(pages) + kBytes};
    const Userfault programs_own;
    ASSERT_TRUE(programs_own.watch(range));
    ASSERT_TRUE(is_kept(map()));
    EXPECT_FALSE(is_kept(pages));
    cache.reset();
    EXPECT_EQ(programs_own.probe(range), MemoryEvents::Verdict::kWatched);
}

TEST_F(WatchedCache, NoReleaseWaitsForItAfterItsEndThoughAChildHasItsDescriptor) {
    char* pages = map();
    ASSERT_TRUE(is_kept(pages));
    const Bell leave;
    const auto child = static_cast<pid_t>(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0));
    if (child == 0) {
        pollfd told{leave.fd(), POLLIN, 0};
        const timespec patience{20, 0};
        syscall(SYS_exit_group, syscall(SYS_ppoll, &told, 1, &patience, nullptr, 0) == 1 ? 0 : 1);
    }
    cache.reset();
    unmap(pages);
    leave.ring();
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0) << "the munmap ended only with the child";
}

TEST_F(WatchedCache, AHitWaitsForNoOtherThreadsRegistration) {
    char* warm = map();
    ASSERT_TRUE(is_kept(warm));
    cluster[0].arm("slow_register ms=2000");
    const int64_t faults = device_counter("faults");
    std::atomic<bool> registered = false;
    const std::jthread other([&] { registered = is_registered_for(Need::kAlways, map(), kBytes); });
    ASSERT_TRUE(cluster.run_until([&] { return device_counter("faults") != faults; }));
    EXPECT_TRUE(hits(warm));
    EXPECT_FALSE(registered);
}

}  // namespace
}  // namespace openib::engine_test
