// Every way of losing pages must reach the release log. An MPI program, as the hooks are Open
// MPI's.
#include "opal/mca/common/openib/memory_hooks.h"

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include "btl_openib/memory/release_log.h"
#include "opal/mca/common/openib/compat.h"

namespace openib {
namespace {

constexpr size_t kSize = 1 << 20;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS;

char* map(int flags = kAnonymous, int file = -1) {
    return static_cast<char*>(mmap(nullptr, kSize, kReadWrite, flags, file, 0));
}

class Hooks : public testing::Test {
protected:
    void SetUp() override {
        ASSERT_TRUE(hooks_);
        hooks_->start(log_);
    }

    std::vector<AddressRange> watch(const void* start) {
        const auto begin = reinterpret_cast<uintptr_t>(start);
        return hooks_->watch({begin, begin + kSize});
    }

    // Whether `action` marks the last byte of the kSize at `start`.
    bool marks(const void* start, const std::function<void()>& action) {
        const uintptr_t last = reinterpret_cast<uintptr_t>(start) + kSize - 1;
        bool marked = false;
        log_.drain([](uintptr_t, uintptr_t) {});
        action();
        log_.drain([&](uintptr_t begin, uintptr_t end) { marked |= begin <= last && last < end; });
        return marked;
    }

    ReleaseLog log_;
    std::unique_ptr<MemoryHooks> hooks_ = MemoryHooks::install();
};

TEST_F(Hooks, SeeMappingsGo) {
    char* pages = map();
    EXPECT_TRUE(marks(pages, [&] {
        EXPECT_EQ(mmap(pages, kSize, kReadWrite, kAnonymous | MAP_FIXED, -1, 0), pages);
    }));
    EXPECT_TRUE(marks(pages, [&] { EXPECT_EQ(mremap(pages, kSize, kSize / 2, 0), pages); }));
    pages = map();
    EXPECT_TRUE(marks(pages, [&] { munmap(pages, kSize); }));
}

TEST_F(Hooks, SeeTheTargetOfAMove) {
    char* source = map();
    char* target = map();
    source[0] = 7;
    EXPECT_TRUE(marks(target, [&] {
        EXPECT_EQ(mremap(source, kSize, kSize, MREMAP_MAYMOVE | MREMAP_FIXED, target), target);
    }));
    EXPECT_EQ(target[0], 7);
}

TEST_F(Hooks, SeeAdviceThatDiscards) {
    char* pages = map();
    for (const int advice : {MADV_DONTNEED, MADV_FREE, MADV_REMOVE, MADV_DONTNEED_LOCKED}) {
        EXPECT_TRUE(marks(pages, [&] { madvise(pages, kSize, advice); })) << advice;
    }
    EXPECT_FALSE(marks(pages, [&] { madvise(pages, kSize, MADV_DONTFORK); }));
    EXPECT_EQ(madvise(pages + 1, kSize, MADV_DONTNEED), -1);
    EXPECT_EQ(errno, EINVAL);
}

TEST_F(Hooks, SeeTheHeapShrink) {
    void* block = malloc(64 * kSize);
    EXPECT_TRUE(marks(block, [&] { free(block); }));
    char* top = static_cast<char*>(sbrk(kSize));
    EXPECT_TRUE(marks(top, [&] { brk(top); }));
}

TEST_F(Hooks, SeeAllOfASplitSegmentDetach) {
    const int id = shmget(IPC_PRIVATE, kSize, 0600);
    ASSERT_GE(id, 0);
    void* segment = shmat(id, nullptr, 0);
    shmctl(id, IPC_RMID, nullptr);
    mprotect(segment, kSize / 2, PROT_READ);
    EXPECT_TRUE(marks(segment, [&] { shmdt(segment); }));
}

// Any process can cut a file short.
TEST_F(Hooks, VouchOnlyForPrivateAnonymousMemory) {
    const int file = memfd_create("cut", 0);
    ASSERT_EQ(ftruncate(file, kSize), 0);
    EXPECT_TRUE(watch(map(MAP_SHARED, file)).empty());
    EXPECT_TRUE(watch(map(MAP_PRIVATE, file)).empty());
    EXPECT_TRUE(watch(map(MAP_SHARED | MAP_ANONYMOUS)).empty());
    EXPECT_FALSE(watch(map()).empty());
    close(file);
}

TEST_F(Hooks, DoNotVouchForALibrarysVariables) {
    const auto in_c_library = reinterpret_cast<uintptr_t>(dlsym(RTLD_NEXT, "environ"));
    const AddressRange page{in_c_library & ~uintptr_t{4095}, (in_c_library | 4095) + 1};
    ASSERT_FALSE(PrivateMemory().mappings_of(page).empty());
    EXPECT_TRUE(hooks_->watch(page).empty());
}

TEST_F(Hooks, MarkNothingOnceUnwatched) {
    hooks_->stop();
    char* pages = map();
    EXPECT_FALSE(marks(pages, [&] { munmap(pages, kSize); }));
}

int unhooked_munmap(void* start, size_t size) {
    return static_cast<int>(syscall(SYS_munmap, start, size));
}

// Last, as it cannot be undone.
TEST_F(Hooks, NoticeAnotherLibraryTakingThemOver) {
    const auto parts = watch(map());
    EXPECT_EQ(hooks_->check(parts), MemoryEvents::Verdict::kWatched);
    opal_patcher->patch_address(reinterpret_cast<uintptr_t>(dlsym(RTLD_NEXT, "munmap")),
                                reinterpret_cast<uintptr_t>(&unhooked_munmap));
    EXPECT_EQ(hooks_->check(parts), MemoryEvents::Verdict::kLost);
    EXPECT_TRUE(watch(map()).empty());
    EXPECT_FALSE(MemoryHooks::install());
}

}  // namespace
}  // namespace openib

int main(int argc, char** argv) {
    MPI_Init(&argc, &argv);
    testing::InitGoogleTest(&argc, argv);
    const int status = RUN_ALL_TESTS();
    MPI_Finalize();
    return status;
}
