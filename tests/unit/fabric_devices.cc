#include <sched.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include <bit>
#include "btl_openib/fabric/address.h"
#include "btl_openib/fabric/fabric.h"
#include "btl_openib/fabric/locality.h"
#include "btl_openib/fabric/paths.h"
#include "contrib/softhca/softhca.h"
#include "tests/unit/fabric_support.h"

namespace openib::fabric_test {
namespace {

using Strings = std::vector<std::string>;

constexpr const char* kTwoByTwo = "[device a]\n[port 2]\n[device b]\n[port 2]\n";
constexpr const char* kRoceWithHoles =
    "[device a]\ntransport = roce\n[port 1]\ngid.0 = empty\ngid.1 = error\ngid.4 = fe80::1 v1\n"
    "gid.5 = fe80::1 v2\ngid.7 = fd00::1 v2\ngid.9 = 10.1.0.1 v2 netdev=lo\ngid.11 = 10.2.0.1 v2\n";

class Devices : public testing::Test {
protected:
    void TearDown() override {
        fabric_ = {};
        softhca_clear_faults();
        softhca_load_profile(nullptr);
    }

    Strings open(const std::string& profile) {
        fabric_ = {};
        log_.texts.clear();
        EXPECT_EQ(softhca_load_profile(("version = 1\n" + profile).c_str()), 0);
        fabric_ = open_fabric(config_, log_);
        Strings names;
        for (const Port& port : fabric_.ports) names.push_back(port.card.name);
        return names;
    }

    std::vector<int> gid_slots(const std::string& profile) {
        if (open(profile).empty()) return {};
        return {fabric_.ports[0].gid_indices.begin(), fabric_.ports[0].gid_indices.end()};
    }

    Config config_;
    FabricConfig& wanted_ = config_.fabric;
    ReportList log_;
    Fabric fabric_;
};

TEST_F(Devices, NoneIsNoFault) {
    wanted_.if_include = "mlx5_0";
    EXPECT_EQ(open(""), Strings{});
    EXPECT_FALSE(fabric_.faulty);
    EXPECT_EQ(log_.texts, Strings{});
}

TEST_F(Devices, AFailingOneLeavesTheOthers) {
    EXPECT_EQ(open("[device a]\n[device b]\nopen_error = EACCES\n[device c]\n[port 1]\n"
                   "state = init\n[device d]\n"),
              (Strings{"a:1", "d:1"}));
    EXPECT_TRUE(fabric_.faulty);
    EXPECT_EQ(fabric_.ports[1].card.device, 1);
    EXPECT_TRUE(mentions(fabric_.left_out.at(0), "b: ibv_open_device: Permission denied"));
    EXPECT_TRUE(mentions(fabric_.left_out.at(1), "subnet manager"));
}

TEST_F(Devices, AdaptersComeBeforeSecondPorts) {
    EXPECT_EQ(open(kTwoByTwo), (Strings{"a:1", "b:1", "a:2", "b:2"}));
    wanted_.max_ports = 1;
    EXPECT_EQ(open(kTwoByTwo), Strings{"a:1"});
    EXPECT_EQ(fabric_.devices.size(), 1U);
}

TEST_F(Devices, TheCardHasRoomForAllThatAreTaken) {
    std::string profile;
    for (char name = 'a'; name < 'k'; ++name)
        profile += std::string("[device ") + name + "]\n[port 3]\n";
    EXPECT_EQ(open(profile).size(), kMaxPorts);
    EXPECT_EQ(fabric_.devices.size(), kMaxDevices);
}

TEST_F(Devices, FiltersSelectAndReportWhatMatchesNothing) {
    wanted_.if_include = "B : 2, a";
    EXPECT_EQ(open(kTwoByTwo), (Strings{"a:1", "b:2", "a:2"}));
    EXPECT_EQ(log_.texts, Strings{});
    wanted_.if_include = "";
    wanted_.if_exclude = "a,b:1,b:3,c";
    EXPECT_EQ(open(kTwoByTwo), Strings{"b:2"});
    EXPECT_TRUE(mentions(log_.texts.at(0), "if_exclude: \"b:3\", \"c\" matches no"));
    wanted_.warn_nonexistent_if = false;
    open(kTwoByTwo);
    EXPECT_EQ(log_.texts, Strings{});
}

TEST_F(Devices, TypesCanBeBarred) {
    const char* mixed = "[device a]\n[device b]\ntransport = roce\n[device c]\ntransport = iwarp\n";
    wanted_.allow_ib = false;
    EXPECT_EQ(open(mixed), (Strings{"b:1", "c:1"}));
    wanted_.device_type = DeviceType::kInfiniBand;
    EXPECT_EQ(open(mixed), Strings{"b:1"});
    wanted_.device_type = DeviceType::kIwarp;
    EXPECT_EQ(open(mixed), Strings{"c:1"});
}

TEST_F(Devices, LimitsAreWhatCreationGrants) {
    open(
        "[device a]\nmax_inline = 101\nsrq = fails\nud = fails\natomics = no\nmax_qp_wr = 16\n"
        "[device b]\nmax_inline = 0\n[device c]\n");
    const DeviceLimits& limits = fabric_.devices.at(0)->limits;
    EXPECT_EQ(limits.max_inline, 96U);
    EXPECT_EQ(limits.max_qp_depth, 16U);
    EXPECT_EQ(limits.max_srq_depth, 0U);
    EXPECT_FALSE(limits.datagrams || limits.atomics);
    EXPECT_EQ(fabric_.devices.at(1)->limits.max_inline, 0U);
    const DeviceLimits& ample = fabric_.devices.at(2)->limits;
    EXPECT_EQ(ample.max_inline, kDefaultInline);
    EXPECT_TRUE(ample.datagrams && ample.atomics && ample.max_srq_depth > 0);
    for (const char* counter : {"live_qps", "live_cqs", "live_srqs"})
        EXPECT_EQ(softhca_counter(counter, nullptr, 0), 0) << counter;
}

TEST_F(Devices, SpeedCodesOnlyGiveWeights) {
    open(
        "[device a]\n[port 1]\nspeed = 64\nwidth = 16\n[port 2]\nspeed = 128\nwidth = 1\n"
        "[port 3]\nspeed = 0\nwidth = 99\n");
    EXPECT_EQ(fabric_.ports.at(0).card.megabits, 100'000U);
    EXPECT_EQ(fabric_.ports.at(1).card.megabits, 100'000U);
    EXPECT_GT(fabric_.ports.at(2).card.megabits, 0U);
}

TEST_F(Devices, GidsAreOrderedByTypeAndCanBeNamed) {
    using Slots = std::vector<int>;
    EXPECT_EQ(gid_slots(kRoceWithHoles), (Slots{9, 11, 7, 5, 4}));
    for (const auto& [setting, slot] : {std::pair{"7", 7}, {"LO", 9}, {"10.2.0.0/16", 11}}) {
        wanted_.gid = setting;
        EXPECT_EQ(gid_slots(kRoceWithHoles), Slots{slot}) << setting;
    }
    wanted_.gid = "0";
    EXPECT_EQ(gid_slots(kRoceWithHoles), Slots{});
    EXPECT_TRUE(mentions(log_.texts.at(0), "btl_openib_gid_index \"0\""));
}

TEST_F(Devices, NetworksFilterAddresses) {
    using Slots = std::vector<int>;
    wanted_.ipaddr_exclude = "10.1.0.0/16";
    EXPECT_EQ(gid_slots(kRoceWithHoles), (Slots{11, 7}));
    wanted_.ipaddr_exclude = "";
    wanted_.ipaddr_include = "10.0.0.0/8";
    EXPECT_EQ(gid_slots(kRoceWithHoles), (Slots{9, 11}));
    EXPECT_EQ(log_.texts, Strings{});
    wanted_.ipaddr_include = "192.168.0.0/16";
    EXPECT_EQ(gid_slots(kRoceWithHoles), Slots{});
    EXPECT_TRUE(mentions(log_.texts.at(0), "\"192.168.0.0/16\" matches no address"));
}

TEST_F(Devices, AnIwarpPortTakesItsNetdevsAddresses) {
    open("[device a]\ntransport = iwarp\n[port 1]\ngid.0 = 200:0:1:: netdev=lo\n");
    EXPECT_EQ(format_address(fabric_.ports.at(0).card.addresses.at(0)), "127.0.0.1/8");
}

TEST_F(Devices, FullPkeysComeFirst) {
    const char* profile = "[device a]\n[port 1]\npkeys = 0x7fff, 0, 0x0003, 0x8002, 0x8003\n";
    open(profile);
    EXPECT_EQ(fabric_.ports.at(0).card.pkeys, (std::vector<uint16_t>{0x8002, 0x8003, 0x7fff}));
    EXPECT_EQ(fabric_.ports.at(0).pkey_index(3), 4);
    wanted_.pkey = 0xffff;
    open(profile);
    EXPECT_EQ(fabric_.ports.at(0).card.pkeys, std::vector<uint16_t>{0x7fff});
    wanted_.pkey = 9;
    EXPECT_EQ(open(profile), Strings{});
    EXPECT_TRUE(mentions(log_.texts.at(0), "partition 0x0009"));
}

TEST_F(Devices, ThePkeyTableIsReadOnlyAsFarAsItIsFilled) {
    const int64_t before = std::max<int64_t>(softhca_counter("pkey_queries", "long", 0), 0);
    open("[device long]\n[port 1]\npkey_tbl_len = 128\npkeys = 0xffff, 0x8002\n");
    EXPECT_EQ(fabric_.ports.at(0).card.pkeys, (std::vector<uint16_t>{0xffff, 0x8002}));
    EXPECT_LT(softhca_counter("pkey_queries", "long", 0) - before, 16);
}

// Stands for a part of sysfs.
class Folders : public testing::Test {
protected:
    void TearDown() override { std::filesystem::remove_all(root_); }

    std::string with_file(const std::string& folder, const std::string& name, const char* text) {
        const std::filesystem::path file = root_ / folder / name;
        std::filesystem::create_directories(file.parent_path());
        std::ofstream(file) << text;
        return root_ / folder;
    }

    const std::filesystem::path root_ = testing::TempDir() + "sysfs" + std::to_string(getpid());
};

TEST_F(Folders, TheSitesTrafficClassIsTheAdaptersOrElseThatOfRdmacm) {
    const std::string rdmacm = with_file("cm", "ports/1/default_roce_tos", "96\n");
    const auto class_with = [&](const char* text, unsigned port) {
        return site_traffic_class(with_file("ib", "tc/1/traffic_class", text), rdmacm, port);
    };
    EXPECT_EQ(class_with("Global tclass=106\n", 1), 106);
    EXPECT_EQ(class_with("", 1), 96);
    EXPECT_EQ(class_with("Global tclass=-1\n", 1), 96);
    EXPECT_EQ(class_with("tclass=16,src_ip=10.0.0.1\n", 1), 96);
    EXPECT_EQ(class_with("Global tclass=106\n", 2), 0);
}

TEST_F(Folders, DevicesAreNearerTheMoreBridgesTheyShare) {
    const auto device = [&](const char* path, const char* node) {
        return with_file(path, "numa_node", node);
    };
    const std::string gpu = device("pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0", "0");
    const auto nearness = [&](const char* path, const char* node) {
        return pci_nearness(gpu, device(path, node));
    };
    EXPECT_EQ(nearness("pci0000:00/0000:00:01.0/0000:01:00.0/0000:03:00.0", "0"), 4U);
    EXPECT_EQ(nearness("pci0000:00/0000:00:02.0", "0"), 2U);
    EXPECT_EQ(nearness("pci0000:40/0000:40:01.0", "-1"), 1U);
    EXPECT_EQ(nearness("pci0000:80/0000:80:01.0", "1"), 0U);
    EXPECT_EQ(pci_nearness(gpu, "/absent"), 1U);
}

TEST_F(Devices, RefreshFollowsAGidAndKeepsItsListener) {
    open(kRoceWithHoles);
    Port& port = fabric_.ports.at(0);
    port.card.addresses[0].listening_port = 77;
    Path path{
        .kind = AddressKind::kRoceV2, .local_gid = port.card.addresses[0].gid, .global = true};
    const ibv_gid hole{};
    const auto moved = std::bit_cast<ibv_gid>(path.local_gid);
    softhca_set_gid("a", 1, 9, &hole);
    softhca_set_gid("a", 1, 11, &moved);
    port.refresh(wanted_);
    EXPECT_EQ(port.card.addresses[0].listening_port, 77);
    port.traffic_class = 96;
    EXPECT_EQ(address_vector(port, path, {}).grh.traffic_class, 96);
    config_.queue_pair.traffic_class = 106;
    const ibv_ah_attr vector = address_vector(port, path, config_.queue_pair);
    EXPECT_EQ(vector.grh.sgid_index, 11);
    EXPECT_EQ(vector.grh.traffic_class, 106);

    softhca_set_gid("a", 1, 11, &hole);
    port.refresh(wanted_);
    EXPECT_TRUE(mentions(refusal([&] { address_vector(port, path, {}); }), "10.1.0.1"));
    softhca_set_link("a", 1, SOFTHCA_LINK_DOWN);
    port.refresh(wanted_);
    EXPECT_FALSE(port.active);
}

TEST_F(Devices, ParametersOverrideDeviceFiles) {
    wanted_.device_param_files = testing::TempDir() + "devices-" + std::to_string(getpid());
    std::ofstream(wanted_.device_param_files)
        << "[a]\nvendor_id = 1\nvendor_part_id = 1\nignore_device = 1\n"
           "[b]\nvendor_id = 1\nvendor_part_id = 2\nmtu = 512\nmax_inline_data = 32\n"
           "use_eager_rdma = 0\nreceive_queues = P,4096,8\n";
    const char* profile = "[device a]\nvendor = 1\npart = 1\n[device b]\nvendor = 1\npart = 2\n";
    EXPECT_EQ(open(profile), Strings{"b:1"});
    EXPECT_EQ(fabric_.ports.at(0).card.mtu, IBV_MTU_512);
    EXPECT_EQ(fabric_.devices.at(0)->limits.max_inline, 32U);
    EXPECT_FALSE(fabric_.use_rings || fabric_.receives.shared);

    wanted_.mtu_bytes = 2048;
    config_.queue_pair.max_inline = 64;
    config_.use_rings = true;
    config_.receives = ReceiveLayout{};
    open(profile);
    std::remove(wanted_.device_param_files.c_str());
    EXPECT_EQ(fabric_.ports.at(0).card.mtu, IBV_MTU_2048);
    EXPECT_EQ(fabric_.devices.at(0)->limits.max_inline, 64U);
    EXPECT_TRUE(fabric_.use_rings && fabric_.receives.shared);
}

TEST(Locality, TheNodeOfOurCpuIsNearest) {
    cpu_set_t before;
    ASSERT_EQ(sched_getaffinity(0, sizeof before, &before), 0);
    const int cpu = sched_getcpu();
    cpu_set_t bound;
    CPU_ZERO(&bound);
    CPU_SET(cpu, &bound);
    ASSERT_EQ(sched_setaffinity(0, sizeof bound, &bound), 0);
    // A machine in which CPU n is alone on node n.
    setenv("HWLOC_SYNTHETIC", ("numa:" + std::to_string(cpu + 2) + " pu:1").c_str(), 1);
    setenv("HWLOC_THISSYSTEM", "1", 1);
    const auto distances = distances_to({cpu + 1, cpu, std::nullopt});
    unsetenv("HWLOC_SYNTHETIC");
    unsetenv("HWLOC_THISSYSTEM");
    sched_setaffinity(0, sizeof before, &before);
    EXPECT_GT(distances[0], distances[1]);
    EXPECT_EQ(distances[1], distances[2]);
}

}  // namespace
}  // namespace openib::fabric_test
