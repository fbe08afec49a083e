// GPUDirect by a peer-memory module, the choice of adapters by where the GPU is, and the end of GPU
// transfers when a peer or the engine goes. The MPI tests cover dma-buf and the data of staging.
#include <sys/mman.h>

#include <filesystem>
#include <fstream>

#include "btl_openib/gpu/gpu_memory.h"
#include "btl_openib/gpu/kernel_support.h"
#include "tests/unit/engine_rig.h"
#include "tests/unit/host_gpu.h"

namespace openib::engine_test {
namespace {

constexpr size_t kGpuMiB = size_t{1} << 20;

// Its allocations are the host's, which an ordinary registration takes as it does a GPU's under
// such a module.
struct PeerMemoryGpu : gpu::HostGpu {
    std::optional<Allocation> allocation_of(const void* address) override {
        for (size_t index = 0; index < allocations.size(); ++index) {
            const auto begin = reinterpret_cast<uintptr_t>(allocations[index].data());
            const size_t size = allocations[index].size();
            if (reinterpret_cast<uintptr_t>(address) - begin < size)
                return Allocation{begin, begin + size, id + 100 * index};
        }
        return std::nullopt;
    }
    std::string pci_folder(int /*gpu*/) override { return folder; }
    bool is_coherent(int /*gpu*/) override { return coherent; }
    void copy(void* to, const void* from, size_t size) override {
        std::memcpy(to, from, size);
        if (adapters_see_other_bytes) *static_cast<std::byte*>(to) ^= std::byte{1};
    }

    const ByteView bytes = sample(1, kGpuMiB);
    std::vector<ByteView> allocations{bytes};
    std::atomic<uint64_t> id{1};
    std::string folder;
    bool coherent = true;
    bool adapters_see_other_bytes = false;
};

struct SilentGpuLog : Log {
    void report(std::string_view /*topic*/, std::string_view text) override {
        ADD_FAILURE() << text;
    }
    bool tracing() const override { return false; }
    void trace(std::string_view /*text*/) override {}
};

// Rank 1 has the GPU, and two adapters.
class GpuDirect : public testing::Test {
protected:
    using Fallback = gpu::DirectMemory::Fallback;

    void TearDown() override { std::filesystem::remove_all(sysfs_); }

    void open(const gpu::Config& config = {}) {
        cache_.emplace(*cluster_[1].engine, gpu_, config, counters_, log_);
    }
    Region* acquire(size_t offset = 0) { return acquire(gpu_.bytes.subspan(offset)); }
    Region* acquire(ByteView bytes, Fallback fallback = Fallback::kMessages) {
        return cache_->acquire(bytes.data(), bytes.size(), kRemoteRead, kAllDevices, fallback);
    }
    bool is_direct() {
        Region* region = acquire();
        if (region) cache_->release(region);
        return region != nullptr;
    }
    // Of which only the first MiB lies in the first step that is registered.
    ByteView allocate(size_t size) {
        constexpr size_t kStep = 64 * kGpuMiB;
        void* pages = mmap(nullptr, 3 * kStep, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        mappings_.emplace_back(pages, [](void* mapped) { munmap(mapped, 3 * kStep); });
        const size_t offset = 2 * kStep - reinterpret_cast<uintptr_t>(pages) % kStep - kGpuMiB;
        return gpu_.allocations.emplace_back(static_cast<std::byte*>(pages) + offset, size);
    }
    uint64_t pinned_bytes() { return cluster_[1].counters().pinned_bytes; }
    void read(Region& region) {
        cluster_[0].get(1, gpu_.bytes.data(), region.remote, gpu_.bytes, true, {});
        EXPECT_TRUE(cluster_.settle());
        EXPECT_EQ(cluster_[0].failed_transfers, 0U);
    }
    int64_t reads_on(unsigned rail) {
        return softhca_counter("reads", cluster_[0].adapter(rail).c_str(), 0);
    }

    std::string pci_device(const char* path, int node) {
        std::filesystem::create_directories(sysfs_ / path);
        std::ofstream(sysfs_ / path / "numa_node") << node;
        return sysfs_ / path;
    }
    void place_adapter(unsigned rail, const char* path, int node) {
        const std::string device = pci_device(path, node);
        const std::filesystem::path folder = sysfs_ / cluster_[1].adapter(rail);
        std::filesystem::create_directories(folder);
        std::filesystem::create_directory_symlink(device, folder / "device");
        auto& known = cluster_[1].contexts[rail]->device->ibdev_path;
        snprintf(known, sizeof known, "%s", folder.c_str());
    }

    const std::filesystem::path sysfs_ = testing::TempDir() + "gpu" + std::to_string(getpid());
    Cluster cluster_{{.rails = 2}};
    std::vector<std::shared_ptr<void>> mappings_;
    PeerMemoryGpu gpu_;
    SilentGpuLog log_;
    Counters counters_;
    std::optional<gpu::DirectMemory> cache_;
};

TEST_F(GpuDirect, PeerMemoryIsRegisteredOnceForEachAllocation) {
    open();
    for (const uint64_t id : {1, 1, 2, 2}) {
        gpu_.id = id;
        cache_->release(acquire(5000));
        Region* region = acquire();
        read(*region);
        cache_->release(region);
        EXPECT_EQ(counters_.gpu_registrations, id);
    }
}

TEST_F(GpuDirect, TheNearestAdapterCarriesItUntilThatFails) {
    gpu_.folder = pci_device("pci0000:00/0000:00:02.0/0000:05:00.0", 0);
    place_adapter(0, "pci0000:00/0000:00:01.0/0000:01:00.0", 0);
    place_adapter(1, "pci0000:00/0000:00:02.0/0000:06:00.0", 0);
    open();
    Region* region = acquire();
    ASSERT_TRUE(cluster_.run_until([&] {
        read(*region);
        return cluster_[0].counters().connections == 2;
    }));
    const int64_t far_before = reads_on(0);
    const int64_t near_before = reads_on(1);
    constexpr int kReads = 20;
    for (int i = 0; i < kReads; ++i) read(*region);
    EXPECT_GE(reads_on(1) - near_before, kReads);
    EXPECT_LT(reads_on(0) - far_before, kReads / 2);  // an idle link is probed by reads too

    cluster_[1].set_link(SOFTHCA_LINK_DOWN, 1);
    read(*region);
    cache_->release(region);
}

TEST_F(GpuDirect, AcrossNumaNodesItIsOnlyOnRequest) {
    gpu_.folder = pci_device("pci0000:80/0000:80:01.0", 1);
    place_adapter(0, "pci0000:00/0000:00:01.0", 0);
    place_adapter(1, "pci0000:00/0000:00:02.0", 0);
    open();
    EXPECT_EQ(acquire(), nullptr);
    open({.direct = true});
    Region* region = acquire();
    ASSERT_NE(region, nullptr);
    cache_->release(region);
}

TEST_F(GpuDirect, ItNeedsASharedBridgeOrACoherentLink) {
    gpu_.coherent = false;
    open();
    EXPECT_FALSE(is_direct()) << "where the GPU's place is unknown";

    // A virtual machine's bus is named like a bridge, and is none.
    const std::string root = "VMBUS:01/pci0000:00/";
    place_adapter(0, (root + "0000:00:01.0/0000:01:00.0").c_str(), 0);
    place_adapter(1, (root + "0000:00:02.0/0000:02:00.0/0000:03:00.0/0000:04:00.0").c_str(), 0);
    gpu_.folder = pci_device((root + "0000:00:03.0/0000:07:00.0").c_str(), 0);
    open();
    EXPECT_FALSE(is_direct()) << "through the root complex";
    open({.direct = true});
    EXPECT_TRUE(is_direct());
    gpu_.coherent = true;
    open();
    EXPECT_TRUE(is_direct());

    gpu_.coherent = false;
    gpu_.folder =
        pci_device((root + "0000:00:02.0/0000:02:00.0/0000:03:01.0/0000:05:00.0").c_str(), 0);
    open();
    EXPECT_TRUE(is_direct()) << "behind one switch";
}

TEST_F(GpuDirect, EachAdapterIsTriedOnce) {
    open();
    const int64_t before = device_counter("reads");
    EXPECT_TRUE(is_direct());
    const int64_t after = device_counter("reads");
    EXPECT_EQ(after - before, 4);  // of the host's memory, and then of the GPU's
    ++gpu_.id;
    EXPECT_TRUE(is_direct());
    EXPECT_EQ(device_counter("reads"), after);
}

TEST_F(GpuDirect, AnAdapterThatReadsWrongDataIsNeverUsed) {
    open();
    gpu_.adapters_see_other_bytes = true;
    EXPECT_FALSE(is_direct());
    gpu_.adapters_see_other_bytes = false;
    ++gpu_.id;
    EXPECT_FALSE(is_direct());
}

TEST_F(GpuDirect, ATrialThatCannotBeMadeIsRepeated) {
    open();
    cluster_[1].arm("fail_create_qp", 1);
    EXPECT_FALSE(is_direct());
    ++gpu_.id;
    EXPECT_TRUE(is_direct());
}

TEST_F(GpuDirect, WholeAllocationsCountAgainstTheCap) {
    const std::array buffers{allocate(30 * kGpuMiB), allocate(30 * kGpuMiB),
                             allocate(50 * kGpuMiB)};
    open({.cached_bytes = 40 * kGpuMiB});
    const uint64_t before = pinned_bytes();
    for (const ByteView buffer : buffers) {
        cache_->release(acquire(buffer.first(100)));
        EXPECT_EQ(pinned_bytes() - before, 2 * kGpuMiB);  // one step, with both adapters
    }
    // The one above the cap has displaced nothing, and is not worth registering for little.
    cache_->release(acquire(buffers[1].first(100), Fallback::kStaging));
    EXPECT_EQ(acquire(buffers[2].first(100), Fallback::kStaging), nullptr);
    EXPECT_EQ(counters_.gpu_registrations, 3U);
}

TEST_F(GpuDirect, AnAllocationCountsOnceForAllItsRegistrations) {
    const ByteView buffer = allocate(3 * kGpuMiB);
    open({.cached_bytes = buffer.size()});
    for (int round = 0; round < 3; ++round) {
        cache_->release(acquire(buffer.first(100)));
        cache_->release(acquire(buffer.last(100)));
    }
    EXPECT_EQ(counters_.gpu_registrations, 2U);
    cache_->release(acquire());  // another allocation, which displaces both
    cache_->release(acquire(buffer.last(100)));
    EXPECT_EQ(counters_.gpu_registrations, 4U);
}

TEST_F(GpuDirect, FreedMemoryIsLetGoWithNoFurtherCall) {
    open();
    const uint64_t before = pinned_bytes();
    EXPECT_TRUE(is_direct());
    cluster_.run_for(30ms);
    EXPECT_GT(pinned_bytes(), before);
    ++gpu_.id;
    EXPECT_TRUE(cluster_.run_until([&] { return pinned_bytes() == before; }));
}

TEST_F(GpuDirect, RocmNeedsBothKernelOptions) {
    const auto suffices = [this](const char* options) {
        std::filesystem::create_directories(sysfs_);
        std::ofstream(sysfs_ / "config") << "CONFIG_PCI=y\n" << options;
        return gpu::kernel_has_peer_dmabuf(sysfs_ / "config");
    };
    EXPECT_TRUE(suffices("CONFIG_PCI_P2PDMA=y\nCONFIG_DMABUF_MOVE_NOTIFY=y\n"));
    EXPECT_FALSE(suffices("CONFIG_PCI_P2PDMA=y\n# CONFIG_DMABUF_MOVE_NOTIFY is not set\n"));
    EXPECT_FALSE(suffices("CONFIG_DMABUF_MOVE_NOTIFY=y\n"));
    EXPECT_FALSE(gpu::kernel_has_peer_dmabuf(sysfs_ / "absent"));
}

// Each rank has a GPU.
class GpuTransfers : public testing::Test {
protected:
    struct Awaited : Transfer {
        bool ended = false;
    };

    struct Rank {
        PeerMemoryGpu gpu;
        Counters counters;
        std::optional<gpu::GpuMemory> memory;
    };

    explicit GpuTransfers(bool job_per_node = false) : cluster_(layout(job_per_node)) {}

    void open(const gpu::Config& config) {
        for (unsigned index = 0; index < ranks_.size(); ++index) {
            Rank& rank = ranks_[index];
            Engine& engine = *cluster_[index].engine;
            rank.memory.emplace(engine, &rank.gpu, config, rank.counters, log_);
            cluster_[index].on_other_message = [&engine](Peer& from, uint8_t tag, ByteView bytes) {
                engine.dispatch(from, tag, bytes);
            };
            if (index != 0) cluster_[0].send(index, 8);
        }
        ASSERT_TRUE(cluster_.settle());
    }

    // Starts reading all of the owner's GPU into the reader's window. The owner exposes all but the
    // last `withheld` bytes.
    Awaited& read(unsigned reader, unsigned owner, size_t withheld = 0) {
        const ByteView source = ranks_[owner].gpu.bytes;
        Awaited& transfer = transfers_.emplace_back();
        transfer.run = [](Completion& own) { static_cast<Awaited&>(own).ended = true; };
        transfer.op = Transfer::Op::kGet;
        transfer.local = cluster_[reader].window();
        transfer.region = cluster_[reader].window_region;
        transfer.size = source.size();
        transfer.remote_address = reinterpret_cast<uintptr_t>(source.data());
        transfer.key =
            ranks_[owner]
                .memory
                ->register_memory(source.data(), source.size() - withheld, kRemoteRead, kAllDevices)
                ->remote;
        ranks_[reader].memory->start(cluster_[reader].peer(owner), transfer);
        return transfer;
    }

    void rank_0_loses(unsigned rank) {
        cluster_[rank].set_link(SOFTHCA_LINK_DOWN);
        cluster_[0].send(rank, 8);
        cluster_[rank].stop_expecting(0);
        ASSERT_TRUE(cluster_.run_until([&] { return !cluster_[0].lost_peers.empty(); }));
        ranks_[0].memory->on_peer_lost(cluster_[0].peer(rank));
    }

    bool window_has_the_data(unsigned rank) {
        const ByteView expected = ranks_[0].gpu.bytes;
        return std::ranges::equal(ByteView(cluster_[rank].window(), expected.size()), expected);
    }

    static Layout layout(bool job_per_node) {
        Layout layout{.nodes = 3, .port = "bytes_per_second = 20M", .job_per_node = job_per_node};
        layout.config.reconnect_timeout = 200ms;
        return layout;
    }

    static constexpr size_t kLeastStaging = size_t{64} << 10;

    SilentGpuLog log_;
    std::list<Awaited> transfers_;
    Cluster cluster_;
    std::array<Rank, 3> ranks_;
};

TEST_F(GpuTransfers, AStagedReadFailsWhenItsPeerIsLost) {
    open({.direct = false});
    cluster_[1].in_mpi = false;
    const Awaited& waiting = read(0, 1);
    rank_0_loses(1);
    EXPECT_TRUE(waiting.ended && waiting.failed);

    const Awaited& later = read(0, 1);
    ranks_[0].memory->progress();
    EXPECT_TRUE(later.ended && later.failed);
}

TEST_F(GpuTransfers, ARefusedPieceFailsItsTransferAndCostsNoStagingBuffer) {
    open({.direct = false, .staging_bytes = kLeastStaging});
    const Awaited& refused = read(1, 0, kGpuMiB - 10'000);
    ASSERT_TRUE(cluster_.run_until([&] { return refused.ended; }));
    EXPECT_TRUE(refused.failed);

    const uint64_t& lent = ranks_[0].counters.gpu_staged_bytes;
    const uint64_t before = lent;
    cluster_[1].in_mpi = false;
    const Awaited& next = read(1, 0);
    ASSERT_TRUE(cluster_.run_until([&] { return lent - before == kLeastStaging / 2; }));
    cluster_[1].in_mpi = true;
    ASSERT_TRUE(cluster_.run_until([&] { return next.ended; }));
    EXPECT_TRUE(!next.failed && window_has_the_data(1));
}

TEST_F(GpuTransfers, ALostReaderLeavesTheOthersAllTheStagingBuffers) {
    constexpr uint64_t kAllChunks = kLeastStaging / 2;
    open({.direct = false, .staging_bytes = kLeastStaging});
    const uint64_t& lent = ranks_[0].counters.gpu_staged_bytes;
    cluster_[1].in_mpi = cluster_[2].in_mpi = false;
    read(1, 0);
    ASSERT_TRUE(cluster_.run_until([&] { return lent == kAllChunks; }));
    rank_0_loses(1);

    const Awaited& other = read(2, 0);
    ASSERT_TRUE(cluster_.run_until([&] { return lent == 2 * kAllChunks; }));
    cluster_[2].in_mpi = true;
    ASSERT_TRUE(cluster_.run_until([&] { return other.ended; }));
    EXPECT_TRUE(window_has_the_data(2));
}

TEST_F(GpuTransfers, TheEngineHasFinishedBeforeTheirMemoryGoes) {
    open({});
    const ByteView source = ranks_[0].gpu.bytes;
    Awaited& put = transfers_.emplace_back();
    put.local = const_cast<std::byte*>(source.data());
    put.size = source.size();
    put.region = ranks_[0].memory->register_memory(source.data(), source.size(), 0, kAllDevices);
    put.remote_address = reinterpret_cast<uintptr_t>(cluster_[1].window());
    put.key = cluster_[1].window_region->remote;
    ranks_[0].memory->start(cluster_[0].peer(1), put);
    ranks_[0].memory.reset();
    cluster_[0].close();
    EXPECT_TRUE(window_has_the_data(1));
    EXPECT_EQ(cluster_[0].reports(), std::vector<std::string>{});
}

class GpuTransfersBetweenJobs : public GpuTransfers {
protected:
    GpuTransfersBetweenJobs() : GpuTransfers(true) {}
};

TEST_F(GpuTransfersBetweenJobs, AReaderIsNotFreedWhileItHasLoans) {
    open({.direct = false, .staging_bytes = kLeastStaging});
    const auto peers = [this] { return cluster_[0].counters().peers; };
    cluster_[1].in_mpi = false;
    const Awaited& transfer = read(1, 0);
    ASSERT_TRUE(cluster_.run_until([&] { return ranks_[0].counters.gpu_staged_bytes != 0; }));
    cluster_[0].release(1);
    cluster_[0].release(2);
    ASSERT_TRUE(cluster_.run_until([&] { return peers() < 2; }));
    cluster_.run_for(200ms);
    ASSERT_EQ(peers(), 1U);

    cluster_[1].in_mpi = true;
    ASSERT_TRUE(cluster_.run_until([&] { return transfer.ended; }));
    EXPECT_TRUE(window_has_the_data(1));
    EXPECT_TRUE(cluster_.run_until([&] { return peers() == 0; }));
}

}  // namespace
}  // namespace openib::engine_test
