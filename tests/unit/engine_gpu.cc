// GPUDirect by a peer-memory module, and the choice of adapters by where the GPU is. The MPI tests
// cover dma-buf and staging.
#include <filesystem>
#include <fstream>

#include "btl_openib/gpu/direct_cache.h"
#include "tests/unit/engine_rig.h"

namespace openib::engine_test {
namespace {

// One allocation, which an ordinary registration takes, as it does under such a module.
struct PeerMemoryGpu : gpu::Accelerator {
    bool holds(const void* /*address*/) override { return true; }
    std::optional<Allocation> allocation_of(const void* /*address*/) override {
        const auto begin = reinterpret_cast<uintptr_t>(bytes.data());
        return Allocation{begin, begin + bytes.size(), id};
    }
    std::optional<Dmabuf> export_dmabuf(uintptr_t /*begin*/, size_t /*size*/) override {
        return {};
    }
    std::string pci_folder(int /*gpu*/) override { return folder; }
    void copy(void* /*to*/, const void* /*from*/, size_t /*size*/) override { ADD_FAILURE(); }
    Event* start_copy(void* to, const void* from, size_t size, Direction /*direction*/) override {
        copy(to, from, size);
        return nullptr;
    }
    bool finished(Event* /*event*/) override { return true; }
    bool pin(void* /*address*/, size_t /*size*/) override { return false; }
    void unpin(void* /*address*/) override {}

    const ByteView bytes = sample(1, size_t{1} << 20);
    uint64_t id = 1;
    std::string folder;
};

// Rank 1 has the GPU, and two adapters.
class GpuDirect : public testing::Test, Log {
protected:
    void TearDown() override { std::filesystem::remove_all(sysfs_); }

    void open(const gpu::Config& config = {}) {
        cache_.emplace(cluster_[1].engine->registrar(), gpu_, config, counters_,
                       static_cast<Log&>(*this));
    }
    Region* acquire(size_t offset = 0) {
        return cache_->acquire(&gpu_.bytes[offset], gpu_.bytes.size() - offset, kRemoteRead,
                               kAllDevices);
    }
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
    PeerMemoryGpu gpu_;
    Counters counters_;
    std::optional<gpu::DirectCache> cache_;

private:
    void report(std::string_view /*topic*/, std::string_view text) override {
        ADD_FAILURE() << text;
    }
    bool tracing() const override { return false; }
    void trace(std::string_view /*text*/) override {}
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

}  // namespace
}  // namespace openib::engine_test
