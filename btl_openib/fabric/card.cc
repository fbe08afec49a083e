#include "btl_openib/fabric/card.h"

#include <fmt/format.h>
#include <infiniband/verbs.h>

#include <algorithm>

#include "btl_openib/base/error.h"
#include "btl_openib/base/text.h"

namespace openib {
namespace {

// Every wire version starts with the magic, the version and the host, so any two can name each
// other. Numbers are little-endian; a text or a list follows its one-byte length.
constexpr uint32_t kMagic = 0x4342494f;  // "OIBC"
constexpr uint8_t kNoDevice = 0xff;
constexpr uint32_t kLargestQpn = 0xffffff;

// Writer and Reader have the same calls, so that code_port() and code_card() list each field once.
// Only the reader checks.
struct Writer {
    template <class Number>
    void number(Number value, const char* /*field*/, uint64_t /*least*/ = 0,
                uint64_t /*most*/ = 0) {
        for (size_t i = 0; i < sizeof(Number); ++i)
            bytes.push_back(static_cast<std::byte>(static_cast<uint64_t>(value) >> (8 * i)));
    }
    void count(const auto& list, const char* field, uint64_t /*most*/) {
        number(static_cast<uint8_t>(list.size()), field);
    }
    void text(std::string_view text, const char* field) {
        text = text.substr(0, UINT8_MAX);
        count(text, field, UINT8_MAX);
        for (const char letter : text) number(letter, field);
    }
    void device(std::optional<uint8_t> index, const char* field) {
        number(index.value_or(kNoDevice), field);
    }
    static void require(bool /*holds*/, std::string_view /*why*/) {}

    Bytes bytes;
};

struct Reader {
    template <class Number>
    void number(Number& to, const char* field, uint64_t least = 0, uint64_t most = UINT64_MAX) {
        if (rest.size() < sizeof(Number))
            require(false, fmt::format("it ends before its {}", field));
        uint64_t value = 0;
        for (size_t i = 0; i < sizeof(Number); ++i)
            value |= std::to_integer<uint64_t>(rest[i]) << (8 * i);
        rest = rest.subspan(sizeof(Number));
        if (value < least || value > most)
            require(false, fmt::format("its {} is {}", field, value));
        to = static_cast<Number>(value);
    }
    void count(auto& list, const char* field, uint64_t most) {
        uint8_t size = 0;
        number(size, field, 0, most);
        list.resize(size);
    }
    // These names end up in messages.
    void text(std::string& text, const char* field) {
        count(text, field, UINT8_MAX);
        for (char& letter : text) number(letter, field);
        // Spelling out may lengthen it, and the cut may split a character.
        for (text = printable(text); text.size() > UINT8_MAX || text != printable(text);)
            text.pop_back();
    }
    void device(std::optional<uint8_t>& index, const char* field) {
        const bool none = !rest.empty() && rest.front() == std::byte{kNoDevice};
        number(index.emplace(), field, 0, none ? kNoDevice : kMaxDevices - 1);
        if (none) index.reset();
    }
    void expect_end() const {
        if (!rest.empty()) require(false, fmt::format("{} bytes follow its end", rest.size()));
    }
    static void require(bool holds, std::string_view why) {
        if (!holds) throw Error(fmt::format("a peer's address card is malformed: {}", why));
    }

    ByteView rest;
};

bool belongs_to(AddressKind kind, LinkLayer link_layer) {
    if (kind == AddressKind::kInfiniBand) return link_layer == LinkLayer::kInfiniBand;
    if (kind == AddressKind::kIwarp) return link_layer == LinkLayer::kIwarp;
    return link_layer == LinkLayer::kRoce;
}

void code_port(auto& coder, auto& port) {
    coder.text(port.name, "port name");
    coder.number(port.device, "device index", 0, kMaxDevices - 1);
    coder.number(port.link_layer, "link layer", 0, static_cast<int>(LinkLayer::kIwarp));
    coder.number(port.lid, "LID");
    coder.number(port.mtu, "MTU code", IBV_MTU_256, IBV_MTU_4096);
    coder.number(port.needs_grh, "routing header flag", 0, 1);
    coder.number(port.megabits, "speed", 1);
    coder.number(port.datagram_qpn, "datagram queue pair number", 0, kLargestQpn);
    coder.count(port.addresses, "address count", kMaxAddressesPerPort);
    for (auto& address : port.addresses) {
        for (auto& byte : address.gid) coder.number(byte, "GID");
        coder.number(address.kind, "GID type", 0, static_cast<int>(AddressKind::kIwarp));
        coder.require(belongs_to(address.kind, port.link_layer),
                      "a GID type does not fit its port's link layer");
        coder.number(address.prefix_bits, "prefix length", 0, 128);
        coder.number(address.listening_port, "listening port");
    }
    coder.count(port.pkeys, "pkey count", kMaxPkeysPerPort);
    for (auto& pkey : port.pkeys) coder.number(pkey, "pkey");
}

void code_card(auto& coder, auto& card) {
    uint32_t magic = kMagic;
    uint16_t version = kWireVersion;
    coder.number(magic, "magic number", kMagic, kMagic);
    coder.number(version, "wire version");
    coder.text(card.host, "host name");
    if (version != kWireVersion)
        throw Error(fmt::format(
            "the openib on host {} speaks wire version {}, and this one speaks version {}. "
            "Install the same release of openib on every host.",
            quote(card.host), version, kWireVersion));
    coder.number(card.secret, "secret");
    coder.number(card.datagram_priority, "udcm priority");
    coder.number(card.rdmacm_priority, "rdmacm priority");
    coder.number(card.name_service_priority, "name service priority");
    coder.number(card.datagram_mtu, "datagram MTU code", 0, IBV_MTU_4096);
    coder.device(card.atomic_device, "atomic device");
    coder.count(card.ports, "port count", kMaxPorts);
    for (auto& port : card.ports) code_port(coder, port);
}

}  // namespace

const char* name_of(LinkLayer link_layer) {
    constexpr std::array kNames = {"InfiniBand", "RoCE", "iWARP"};
    return kNames.at(static_cast<size_t>(link_layer));
}

const char* name_of(AddressKind kind) {
    constexpr std::array kNames = {"InfiniBand", "RoCE v1", "RoCE v2", "iWARP"};
    return kNames.at(static_cast<size_t>(kind));
}

const char* name_of(CarrierKind carrier) {
    if (carrier == CarrierKind::kDatagram) return "udcm";
    return carrier == CarrierKind::kRdmacm ? "rdmacm" : "pmix";
}

Bytes encode_card(const Card& card) {
    Writer out;
    code_card(out, card);
    return std::move(out.bytes);
}

Bytes encode_port(const CardPort& port) {
    Writer out;
    code_port(out, port);
    return std::move(out.bytes);
}

CardPort decode_port(ByteView bytes) {
    Reader in{bytes};
    CardPort port;
    code_port(in, port);
    in.expect_end();
    return port;
}

Card decode_card(ByteView bytes) {
    Reader in{bytes};
    Card card;
    code_card(in, card);
    in.expect_end();
    return card;
}

}  // namespace openib
