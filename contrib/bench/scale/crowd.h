// Any number of synthetic peers behind one UD queue pair, 128 to a host. Each has a name, a card
// and a secret of its own, and answers its first message with one.
#pragma once

#include "btl_openib/api/engine.h"

namespace openib::scale {

class Crowd : public Directory {
public:
    static constexpr uint32_t kRanksPerHost = 128;

    // The engine under test is rank 0, and must use the same port.
    Crowd(const Port& port, uint32_t peers);

    void answer();

    ProcessName self() const override { return {1, 0}; }
    uint32_t job_size() const override { return peers_ + 1; }
    uint32_t local_size() const override { return kRanksPerHost; }
    void publish_card(ByteView card) override { engine_card_ = decode_card(card); }
    std::optional<Bytes> fetch_card(ProcessName process) override;
    std::optional<Bytes> fetch_newest_card(ProcessName name) override { return fetch_card(name); }
    void post(ProcessName /*to*/, const std::string& /*key*/, ByteView /*value*/) override {}
    void await(const std::string& /*key*/,
               std::function<void(std::vector<Bytes>)> /*arrived*/) override {}

private:
    static constexpr uint32_t kDepth = 256;

    struct Datagram {
        DatagramHeader outer;
        FragmentHeader header;
        uint64_t payload;
    };

    struct Receive {
        ibv_grh route;
        Datagram datagram;
    };

    void post_receive(Receive& receive);
    void reply_to(const Datagram& heard);

    const uint32_t peers_;
    Card engine_card_;
    std::vector<Receive> receives_{kDepth};
    RegionHandle region_;
    CqHandle cq_;
    AddressHandle address_;
    QpHandle qp_;
};

}  // namespace openib::scale
