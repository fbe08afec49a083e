// A command that is written to a device file. It and its reply each have a part for the kernel's
// core, followed by one for the driver.
#pragma once

#include <rdma/ib_user_verbs.h>

#include <cstring>
#include <span>

#include "contrib/softhca/connectx/uverbs.h"

namespace softhca::connectx {

class Command {
public:
    explicit Command(std::span<const char> bytes) : in_(bytes) {
        const auto header = take<ib_uverbs_cmd_hdr>();
        number_ = header.command;
        if (is_extended()) {
            const auto more = take<ib_uverbs_ex_cmd_hdr>();
            core_in_ = size_t{header.in_words} * 8;
            core_out_ = size_t{header.out_words} * 8;
            out_ = {at_address<char>(more.response),
                    core_out_ + size_t{more.provider_out_words} * 8};
        } else if (header.out_words != 0) {
            out_ = {at_address<char>(peek<uint64_t>(8)), size_t{header.out_words} * 4};
        }
        std::ranges::fill(out_, 0);
    }

    [[nodiscard]] uint32_t number() const { return number_; }
    [[nodiscard]] bool is_extended() const {
        return (number_ & IB_USER_VERBS_CMD_FLAG_EXTENDED) != 0;
    }

    // Call these in this order. What an older library leaves out reads as 0.
    template <class Core>
    Core core() {
        return take<Core>(is_extended() ? core_in_ : sizeof(Core));
    }
    template <class Driver>
    Driver driver() {
        return take<Driver>();
    }
    template <class Core>
    void reply(const Core& part) {
        put(part, is_extended() ? core_out_ : sizeof part);
    }
    template <class Driver>
    void driver_reply(const Driver& part) {
        put(part, sizeof part);
    }

private:
    template <class Part>
    [[nodiscard]] Part peek(size_t size) const {
        Part part{};
        std::memcpy(&part, in_.data(), std::min({size, sizeof part, in_.size()}));
        return part;
    }
    template <class Part>
    Part take(size_t size = sizeof(Part)) {
        const Part part = peek<Part>(size);
        in_ = in_.subspan(std::min(size, in_.size()));
        return part;
    }
    template <class Part>
    void put(const Part& part, size_t room) {
        room = std::min(room, out_.size());
        std::copy_n(reinterpret_cast<const char*>(&part), std::min(room, sizeof part), out_.data());
        out_ = out_.subspan(room);
    }

    std::span<const char> in_;
    std::span<char> out_;
    uint32_t number_ = 0;
    size_t core_in_ = 0;
    size_t core_out_ = 0;
};

// In queue_commands.cc.
void create_channel(Session& session, Command& command);
void create_cq(Session& session, Command& command);
void resize_cq(Session& session, Command& command);
void destroy_cq(Session& session, Command& command);
void create_srq(Session& session, Command& command);
void modify_srq(Session& session, Command& command);
void query_srq(Session& session, Command& command);
void destroy_srq(Session& session, Command& command);

// In qp_commands.cc.
void create_qp(Session& session, Command& command);
void modify_qp(Session& session, Command& command);
void query_qp(Session& session, Command& command);
void destroy_qp(Session& session, Command& command);

}  // namespace softhca::connectx
