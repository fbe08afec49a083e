#include "btl_openib/fabric/card.h"

#include <fmt/format.h>
#include <infiniband/verbs.h>

#include <algorithm>
#include <limits>

#include "btl_openib/base/error.h"
#include "btl_openib/base/text.h"

namespace openib {
namespace {

// Every wire version starts with the magic, the version and the host, so any two can name each
// other. Numbers are little-endian; a text or a list follows its one-byte length.
constexpr uint32_t kMagic = 0x4342494f;  // "OIBC"
constexpr uint8_t kNoDevice = 0xff;
constexpr uint32_t kLargestQpn = 0xffffff;

class Writer {
public:
    template <class Number>
    void put(Number value) {
        for (size_t i = 0; i < sizeof(Number); ++i)
            bytes.push_back(static_cast<std::byte>(static_cast<uint64_t>(value) >> (8 * i)));
    }

    void put_text(std::string_view text) {
        text = text.substr(0, UINT8_MAX);
        put(static_cast<uint8_t>(text.size()));
        for (const char letter : text) put(letter);
    }

    Bytes bytes;
};

class Reader {
public:
    explicit Reader(ByteView bytes) : rest_(bytes) {}

    template <class Number>
    Number take(const char* field, uint64_t least = 0,
                uint64_t most = std::numeric_limits<uint64_t>::max()) {
        if (rest_.size() < sizeof(Number)) refuse(fmt::format("it ends before its {}", field));
        uint64_t value = 0;
        for (size_t i = 0; i < sizeof(Number); ++i)
            value |= std::to_integer<uint64_t>(rest_[i]) << (8 * i);
        rest_ = rest_.subspan(sizeof(Number));
        if (value < least || value > most) refuse(fmt::format("its {} is {}", field, value));
        return static_cast<Number>(value);
    }

    // These names end up in messages.
    std::string take_text(const char* field) {
        std::string text(take<uint8_t>(field), '\0');
        for (char& letter : text) letter = static_cast<char>(take<uint8_t>(field));
        // Spelling out may lengthen it, and the cut may split a character.
        for (text = printable(text); text.size() > UINT8_MAX || text != printable(text);)
            text.pop_back();
        return text;
    }

    void expect_end() const {
        if (!rest_.empty()) refuse(fmt::format("{} bytes follow its end", rest_.size()));
    }

    [[noreturn]] static void refuse(std::string_view why) {
        throw Error(fmt::format("a peer's address card is malformed: {}", why));
    }

private:
    ByteView rest_;
};

bool belongs_to(AddressKind kind, LinkLayer link_layer) {
    if (kind == AddressKind::kInfiniBand) return link_layer == LinkLayer::kInfiniBand;
    if (kind == AddressKind::kIwarp) return link_layer == LinkLayer::kIwarp;
    return link_layer == LinkLayer::kRoce;
}

void write_port(Writer& out, const CardPort& port) {
    out.put_text(port.name);
    out.put(port.device);
    out.put(port.link_layer);
    out.put(port.lid);
    out.put(port.mtu);
    out.put(port.needs_grh);
    out.put(port.megabits);
    out.put(port.datagram_qpn);
    out.put(static_cast<uint8_t>(port.addresses.size()));
    for (const PortAddress& address : port.addresses) {
        for (const uint8_t byte : address.gid) out.put(byte);
        out.put(address.kind);
        out.put(address.prefix_bits);
        out.put(address.listening_port);
    }
    out.put(static_cast<uint8_t>(port.pkeys.size()));
    for (const uint16_t pkey : port.pkeys) out.put(pkey);
}

CardPort read_port(Reader& in) {
    CardPort port;
    port.name = in.take_text("port name");
    port.device = in.take<uint8_t>("device index", 0, kMaxDevices - 1);
    port.link_layer = in.take<LinkLayer>("link layer", 0, static_cast<int>(LinkLayer::kIwarp));
    port.lid = in.take<uint16_t>("LID");
    port.mtu = in.take<uint8_t>("MTU code", IBV_MTU_256, IBV_MTU_4096);
    port.needs_grh = in.take<bool>("routing header flag", 0, 1);
    port.megabits = in.take<uint32_t>("speed", 1);
    port.datagram_qpn = in.take<uint32_t>("datagram queue pair number", 0, kLargestQpn);
    port.addresses.resize(in.take<uint8_t>("address count", 0, kMaxAddressesPerPort));
    for (PortAddress& address : port.addresses) {
        for (uint8_t& byte : address.gid) byte = in.take<uint8_t>("GID");
        address.kind = in.take<AddressKind>("GID type", 0, static_cast<int>(AddressKind::kIwarp));
        if (!belongs_to(address.kind, port.link_layer))
            Reader::refuse("a GID type does not fit its port's link layer");
        address.prefix_bits = in.take<uint8_t>("prefix length", 0, 128);
        address.listening_port = in.take<uint16_t>("listening port");
    }
    port.pkeys.resize(in.take<uint8_t>("pkey count", 0, kMaxPkeysPerPort));
    for (uint16_t& pkey : port.pkeys) pkey = in.take<uint16_t>("pkey");
    return port;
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
    out.put(kMagic);
    out.put(kWireVersion);
    out.put_text(card.host);
    out.put(card.secret);
    out.put(card.datagram_priority);
    out.put(card.rdmacm_priority);
    out.put(card.name_service_priority);
    out.put(card.datagram_mtu);
    out.put(card.atomic_device.value_or(kNoDevice));
    out.put(static_cast<uint8_t>(card.ports.size()));
    for (const CardPort& port : card.ports) write_port(out, port);
    return std::move(out.bytes);
}

Bytes encode_port(const CardPort& port) {
    Writer out;
    write_port(out, port);
    return std::move(out.bytes);
}

CardPort decode_port(ByteView bytes) {
    Reader in(bytes);
    CardPort port = read_port(in);
    in.expect_end();
    return port;
}

Card decode_card(ByteView bytes) {
    Reader in(bytes);
    in.take<uint32_t>("magic number", kMagic, kMagic);
    const auto version = in.take<uint16_t>("wire version");
    Card card;
    card.host = in.take_text("host name");
    if (version != kWireVersion)
        throw Error(fmt::format(
            "the openib on host {} speaks wire version {}, and this one speaks version {}. "
            "Install the same release of openib on every host.",
            quote(card.host), version, kWireVersion));

    card.secret = in.take<uint64_t>("secret");
    card.datagram_priority = in.take<uint8_t>("udcm priority");
    card.rdmacm_priority = in.take<uint8_t>("rdmacm priority");
    card.name_service_priority = in.take<uint8_t>("name service priority");
    card.datagram_mtu = in.take<uint8_t>("datagram MTU code", 0, IBV_MTU_4096);
    if (const auto device = in.take<uint8_t>("atomic device"); device != kNoDevice) {
        if (device >= kMaxDevices) Reader::refuse(fmt::format("its atomic device is {}", device));
        card.atomic_device = device;
    }
    card.ports.resize(in.take<uint8_t>("port count", 0, kMaxPorts));
    for (CardPort& port : card.ports) port = read_port(in);
    in.expect_end();
    return card;
}

}  // namespace openib
