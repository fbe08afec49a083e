#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <random>

#include "btl_openib/base/text.h"
#include "btl_openib/fabric/address.h"
#include "btl_openib/fabric/device_files.h"
#include "btl_openib/fabric/filters.h"
#include "btl_openib/fabric/receive_queues.h"
#include "tests/unit/fabric_support.h"

namespace openib::fabric_test {
namespace {

using Strings = std::vector<std::string>;

std::string blanks() { return pick_one({"", "", " ", "\t", "  ", "\xc2\xa0"}); }

std::string any_case(std::string text) {
    for (char& letter : text)
        if (pick(0, 1) == 1) letter = static_cast<char>(std::toupper(letter));
    return text;
}

std::string dressed(const std::string& value) {
    const std::string mark = pick_one({"", "\"", "'"});
    return pick_one({"", "\xef\xbb\xbf"}) + blanks() + mark + value + mark + blanks() +
           pick_one({"", "\r\n", " # why, and: when"});
}

std::string soup(const Strings& pieces) {
    std::string text;
    for (uint32_t n = pick(0, 14); n > 0; --n) text += pick_one(pieces);
    return text;
}

TEST(Text, NumbersMustFillTheirField) {
    EXPECT_EQ(parse_decimal(" 010 "), 10U);
    EXPECT_EQ(parse_integer("010"), 8);
    EXPECT_EQ(parse_integer("0X2c9"), 0x2c9);
    EXPECT_EQ(parse_integer("-1"), -1);
    for (const char* bad : {"", "0x", "1k", "1 2", "08", "--1", "1.0", "9223372036854775808"})
        EXPECT_EQ(parse_integer(bad), std::nullopt) << bad;
    EXPECT_EQ(parse_boolean("TRUE"), true);
    EXPECT_EQ(parse_boolean("off"), false);
    EXPECT_EQ(parse_boolean("maybe"), std::nullopt);
}

TEST(Text, AnyNameBecomesPrintableAndThenStaysTheSame) {
    EXPECT_EQ(printable("a\"b\\c\n\033\xff\xc3\xa9"), "a\"b\\c\\n\\x1b\\xff\xc3\xa9");
    constexpr std::string_view kAlphabet = "a\"\\\n\033\x7f\x80\x9b\xa9\xc2\xc3\xe2\xed\xf0\xff";
    std::mt19937 random(1);
    for (int round = 0; round < 5000; ++round) {
        std::string name(random() % 7, ' ');
        for (char& letter : name) letter = kAlphabet[random() % kAlphabet.size()];
        const std::string text = printable(name);
        ASSERT_EQ(printable(text), text);
        ASSERT_EQ(text.find_first_of("\n\033\x7f\xff"), std::string::npos) << text;
        ASSERT_NO_THROW(nlohmann::json(text).dump()) << "not UTF-8: " << text;
    }
}

TEST(Text, QuotedTextStaysOnOneLine) { EXPECT_EQ(quote("a\n\"{}"), R"("a\n\"{}")"); }

TEST(Text, TypedListsReadAsCleanOnes) {
    EXPECT_TRUE(holds([] {
        Strings entries;
        std::string typed;
        for (uint32_t n = pick(0, 5); n > 0; --n) {
            const std::string head = pick_one({"mlx5_0", "10.1.0.0", "rxe1"});
            const std::string joint = pick_one({"", ":", "/"});
            entries.push_back(joint.empty() ? head : head + joint + "2");
            typed += joint.empty() ? head : head + blanks() + joint + blanks() + "2";
            typed += blanks() + pick_one({",", ";", " ", ",,", "\n"}) + blanks();
        }
        RC_ASSERT(split_list(dressed(typed)) == entries);
    }));
}

TEST(Network, ContainsWhatItsPrefixCovers) {
    const auto contains = [](const char* network, const char* address) {
        return parse_network(network).value().contains(parse_network(address).value().address);
    };
    EXPECT_TRUE(contains("10.1.0.0/16", "10.1.200.3"));
    EXPECT_TRUE(contains("10.1.2.3/255.255.254.0", "10.1.3.9"));
    EXPECT_FALSE(contains("10.1.2.3/23", "10.1.4.9"));
    EXPECT_TRUE(contains("FD00::/8", "fd12::1"));
    EXPECT_FALSE(contains("::/0", "10.1.0.1"));
    for (const char* bad : {"10.1/16", "10.0.0.0/33", "::/129", "10.0.0.0/", "1.0.0.0/255.0.255.0"})
        EXPECT_FALSE(parse_network(bad)) << bad;
}

TEST(ReceiveQueues, TheLastEntryDecides) {
    const auto shared = parse_receive_queues("P,128,256,192,128:S,65536,1024,1008,64");
    EXPECT_TRUE(shared.shared);
    EXPECT_EQ(shared.payload_size, 65536U);
    EXPECT_EQ(shared.count, 1024U);
    EXPECT_EQ(shared.initial_count, 256U);
    EXPECT_FALSE(parse_receive_queues("P,65536,64").shared);
    EXPECT_EQ(parse_receive_queues("X,128,,,,7").initial_count, 7U);
    EXPECT_EQ(parse_receive_queues("X,128,").payload_size, kMinReceivePayload);
    EXPECT_EQ(parse_receive_queues("S,99999999,8").payload_size, kMaxReceivePayload);
}

TEST(ReceiveQueues, RefusalsNameTheField) {
    const std::vector<std::pair<const char*, const char*>> cases = {
        {"Q,128,256", "type is \"Q\""},
        {"P,128", "2 to 5 fields"},
        {"P,1,9,1,1,1,1", "2 to 5 fields"},
        {"S,64k,256", "size field is \"64k\""},
        {"S,,256", "size field"},
        {"P,128,-4:S,128,8", "buffers field is \"-4\""},
        {"S,128,0", "buffers field"},
        {"S,128,8,8", "low watermark"},
        {"P,128,8,4,0", "credit window"},
        {"S,128,8,4,2,9", "initial buffers"},
        {"S,128,8,4,2,4,9", "limit"},
        {"X,128,8:S,256,8", "cannot be mixed"},
        {" : ", "no entry"},
    };
    for (const auto& bad : cases)
        EXPECT_TRUE(mentions(refusal([&] { parse_receive_queues(bad.first); }), bad.second));
}

TEST(ReceiveQueues, TypedValuesReadAsCleanOnes) {
    EXPECT_TRUE(holds([] {
        std::string typed;
        ReceiveLayout last;
        for (uint32_t n = pick(1, 4); n > 0; --n) {
            last = {pick(0, 1) == 1, pick(kMinReceivePayload, kMaxReceivePayload), pick(1, 9999)};
            typed += fmt::format("{}{},{}{},{}{}", any_case(last.shared ? "s" : "p"), blanks(),
                                 blanks(), last.payload_size, last.count, blanks());
            if (n > 1) typed += ":" + blanks();
        }
        const ReceiveLayout read = parse_receive_queues(dressed(typed));
        RC_ASSERT(read.shared == last.shared);
        RC_ASSERT(read.payload_size == last.payload_size);
        RC_ASSERT(read.count == last.count);
    }));
}

TEST(ReceiveQueues, AnyTextIsRefusedOrUsable) {
    EXPECT_TRUE(holds([] {
        const std::string text =
            "S," + soup({"P", ",", ",", ",", ":", "0", "7", "4096", "4294967296", " ", "\xff"});
        ReceiveLayout layout;
        if (refusal([&] { layout = parse_receive_queues(text); }) != "accepted") return;
        RC_ASSERT(layout.payload_size >= kMinReceivePayload);
        RC_ASSERT(layout.payload_size <= kMaxReceivePayload);
        RC_ASSERT(layout.initial_count >= 1U);
        RC_ASSERT(layout.initial_count <= layout.count);
    }));
}

TEST(Filters, RefusalsNameTheParameterAndTheEntry) {
    const auto refuse = [](std::string FabricConfig::*setting, const char* text) {
        FabricConfig config;
        config.*setting = text;
        return refusal([&] {
            const PortFilter ports(config);
            const AddressFilter addresses(config);
        });
    };
    EXPECT_TRUE(mentions(refuse(&FabricConfig::if_include, "a,b:x"), "if_include: \"b:x\""));
    EXPECT_TRUE(mentions(refuse(&FabricConfig::if_exclude, "b:0"), "if_exclude: \"b:0\""));
    EXPECT_TRUE(mentions(refuse(&FabricConfig::if_exclude, "b:1:2"), "\"b:1:2\""));
    EXPECT_TRUE(
        mentions(refuse(&FabricConfig::ipaddr_include, "eth0"), "ipaddr_include: \"eth0\""));
    EXPECT_TRUE(mentions(refuse(&FabricConfig::gid, "256"), "gid_index: \"256\""));
    EXPECT_TRUE(mentions(refuse(&FabricConfig::gid, "10.0.0/8"), "gid_index: \"10.0.0/8\""));

    FabricConfig both;
    both.if_include = "a";
    both.if_exclude = "b";
    EXPECT_TRUE(mentions(refusal([&] { const PortFilter ports(both); }), "are both set"));
}

TEST(DeviceFiles, LaterSectionsOverrideKeyByKey) {
    ReportList log;
    const auto sections = parse_device_file(
        "[a]\nvendor_id = 0x2c9,7\nvendor_part_id = 1,2\nmtu = 2048\nuse_eager_rdma = 1\n"
        "[a]\nvendor_id = 7\nvendor_part_id = 2\nmtu = 512\nreceive_queues = P,65536,64\n"
        "[default]\nvendor_id = 0\nvendor_part_id = 0\nmtu = 1024\nmax_inline_data = 128\n",
        "f", log);
    EXPECT_EQ(settings_for(sections, 0x2c9, 2).mtu_bytes, 2048U);
    EXPECT_EQ(settings_for(sections, 9, 9).mtu_bytes, 1024U);
    const DeviceSettings both = settings_for(sections, 7, 2);
    EXPECT_EQ(both.mtu_bytes, 512U);
    EXPECT_EQ(both.use_rings, true);
    EXPECT_EQ(both.max_inline, 128U);
    EXPECT_EQ(both.receives.value().count, 64U);
    EXPECT_EQ(log.texts, Strings{});
}

TEST(DeviceFiles, RefusalsNameTheFileLineAndField) {
    const std::vector<std::pair<std::string, const char*>> cases = {
        {"[a]\r\n\r\nmtu = 1500", "\"f.ini\", line 3: mtu: \"1500\""},
        {"/* a\nb */\n[a]\nvendor_id = 1,x", "line 4: vendor_id: \"x\""},
        {"[a]\nreceive_queues = S,1k,8", "line 2: receive_queues: entry \"S,1k,8\": the size"},
        {"[a]\nignore_device = perhaps", "line 2: ignore_device: \"perhaps\""},
        {"[a]\nmax_inline_data = -2", "line 2: max_inline_data"},
        {"[a]\nmtu 1024", "line 2: \"mtu 1024\" is neither"},
        {"[a\nmtu = 1024", "line 1: \"[a\" is neither"},
        {"[a] mtu = 1024", "line 1: \"[a] mtu = 1024\" is neither"},
        {"mtu = 1024", "line 1: \"mtu\" stands before"},
        {"[a]\n/* mtu = 1024", "line 2: this /* comment"},
        {std::string("[\0a\0]\0", 6), "UTF-16"},
    };
    ReportList log;
    for (const auto& bad : cases)
        EXPECT_TRUE(
            mentions(refusal([&] { parse_device_file(bad.first, "f.ini", log); }), bad.second));
}

TEST(DeviceFiles, WhatIsIgnoredIsReported) {
    ReportList log;
    parse_device_file("[a]\nvendor_id = 1\nmut = 512\n", "f.ini", log);
    EXPECT_TRUE(read_device_files("/no/such.ini : /", log).empty());
    ASSERT_EQ(log.texts.size(), 3U);
    EXPECT_TRUE(mentions(log.texts[0], "line 3: unknown key \"mut\""));
    EXPECT_TRUE(mentions(log.texts[0], "line 1: the section needs"));
    EXPECT_TRUE(mentions(log.texts[1], "\"/no/such.ini\": No such file"));
    EXPECT_TRUE(mentions(log.texts[2], "Is a directory"));
}

TEST(DeviceFiles, AFilePastTheLimitIsRefused) {
    ReportList log;
    std::string text = "[a]\nvendor_id = 1\nvendor_part_id = 2\nmtu = 512";
    text.resize(kLargestDeviceFile, ' ');
    EXPECT_EQ(settings_for(parse_device_file(text, "f", log), 1, 2).mtu_bytes, 512U);
    EXPECT_TRUE(mentions(refusal([&] { parse_device_file(text + " ", "f", log); }), "than 1 MiB"));
    EXPECT_TRUE(mentions(refusal([&] { read_device_files("/dev/zero", log); }), "than 1 MiB"));
}

TEST(DeviceFiles, MessagesStayShort) {
    const std::string word(100000, 'x');
    ReportList log;
    for (const std::string& line :
         {word, "mtu = " + word, "vendor_id = " + word, "receive_queues = S," + word,
          std::string(50000, ' ') + "x" + std::string(50000, ';')}) {
        const std::string message = refusal([&] { parse_device_file("[a]\n" + line, "f", log); });
        EXPECT_TRUE(mentions(message, "line 2"));
        EXPECT_LT(message.size(), 400U);
    }
    std::string unknown = "[a]\n" + word + " = 1\n";
    for (int count = 0; count < 1000; ++count) unknown += "key = 1\n";
    parse_device_file(unknown, "f", log);
    ASSERT_EQ(log.texts.size(), 1U);
    EXPECT_TRUE(mentions(log.texts[0], "and 992 more"));
    EXPECT_LT(log.texts[0].size(), 600U);
}

TEST(DeviceFiles, TypedFilesReadAsCleanOnes) {
    EXPECT_TRUE(holds([] {
        const std::string line_end = pick_one({"\n", "\r\n", "\r"});
        std::string text = pick_one({"", "\xef\xbb\xbf"});
        const auto add_line = [&](const std::string& line) {
            text += pick_one({"", line_end, "; see /* this" + line_end,
                              "/* mtu = 1" + line_end + "[x] */" + line_end});
            text += blanks() + line + blanks() +
                    pick_one({"", "# c", " // c [", " /* c */", " ; c", "\t; c /*"}) + line_end;
        };
        const auto add_setting = [&](const std::string& key, const std::string& value) {
            add_line(any_case(key) + blanks() + "=" + blanks() + value);
        };
        std::vector<uint32_t> parts(pick(1, 80));
        std::string part_list;
        for (uint32_t& part : parts) {
            part = pick(0, 0xffff);
            if (!part_list.empty()) part_list += "," + blanks();
            part_list += pick(0, 1) == 1 ? fmt::format("{:#x}", part) : std::to_string(part);
        }
        add_line(pick_one({"[Chelsio T5]", "[ A//B #2 ]", "[" + std::string(300, 'x') + "]"}));
        add_setting("vendor_id", any_case("0x02c9"));
        add_setting("vendor_part_id", part_list);
        add_setting("receive_queues", "P,128,8 : S,4096,32");

        ReportList log;
        const auto sections = parse_device_file(text, "f", log);
        RC_ASSERT(log.texts.empty());
        RC_ASSERT(sections.size() == 1U);
        RC_ASSERT(sections[0].parts == parts);
        RC_ASSERT(settings_for(sections, 0x2c9, parts.back()).receives.value().count == 32U);
    }));
}

TEST(DeviceFiles, AnyTextIsReadOrRefusedWithItsLine) {
    EXPECT_TRUE(holds([] {
        const std::string text =
            "[a]\n" + soup({"[", "]", "\n", "mtu", "vendor_id", "=", "512", ",", "/*", "*/", "#",
                            ";", " ", std::string(130, ' '), "\xff"});
        ReportList log;
        const std::string outcome = refusal([&] { parse_device_file(text, "f", log); });
        RC_ASSERT(outcome == "accepted" || outcome.starts_with("\"f\", line "));
    }));
}

}  // namespace
}  // namespace openib::fabric_test
