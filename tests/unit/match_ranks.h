// A job whose ranks run scripts of blocking calls. Time passes only while they all poll.
#pragma once

#include <functional>

#include "tests/unit/match_support.h"

namespace openib::match::test {

class Ranks {
public:
    static constexpr size_t kMessageSize = TestEndpoint::kEagerLimit;
    static constexpr size_t kCostOfMessage = kMessageSize + kEagerOverhead;
    static constexpr int kPollsPerMillisecond = 10;

    class Rank {
    public:
        Rank(Ranks& job, int rank, int size, const Limits& limits)
            : received_from(size), job_(job), rank_(rank), protocol_(limits, kPacker, threaded_) {
            for (int peer = 0; peer < size; ++peer) endpoints_.emplace_back(protocol_);
        }

        // These add to its script. Up to `window` sends are under way at once.
        Rank& send(int to, int tag, size_t count = 1, size_t window = 1) {
            return add({Call::kSend, to, tag, count, window});
        }
        Rank& receive(int source, int tag, size_t count = 1) {
            return add({Call::kReceive, source, tag, count});
        }
        Rank& poll(size_t times) { return add({Call::kPoll, 0, 0, times}); }

        bool is_done() const { return script_.empty() && sends_.empty() && !receive_; }
        size_t announcements() {
            size_t count = 0;
            for (TestEndpoint& endpoint : endpoints_) count += endpoint.sent[Opcode::kReadyToSend];
            return count;
        }

        unsigned overdrafts = 0;
        std::vector<size_t> received_from;
        // Messages whose sends have ended and whose receives have not: to it, and from it.
        int64_t held = 0;
        int64_t ahead = 0;
        size_t most_held = 0;
        size_t most_ahead = 0;

    private:
        friend class Ranks;

        struct Call {
            enum Kind : uint8_t { kSend, kReceive, kPoll } kind;
            int peer;
            int tag;
            size_t times;
            size_t window = 1;
        };
        struct Sending : TestSend {
            Sending(Bytes bytes, int to) : TestSend(std::move(bytes), false), to(to) {}
            int to;
        };

        Rank& add(const Call& call) {
            if (call.times != 0) script_.push_back(call);
            return *this;
        }

        // Each message holds its number among those with the same ends and tag.
        static Bytes numbered(size_t number) {
            Bytes bytes(kMessageSize);
            std::memcpy(bytes.data(), &number, sizeof number);
            return bytes;
        }

        // False if there was nothing to do.
        bool take_one(TestEndpoint& endpoint) {
            if (!endpoint.reads.empty()) {
                Read* read = endpoint.reads.back();
                endpoint.reads.pop_back();
                read->run(*read);
                return true;
            }
            auto& inbox = endpoint.other->outbox;
            if (inbox.empty()) return false;
            const auto [opcode, bytes] = std::move(inbox.front());
            inbox.pop_front();
            EXPECT_TRUE(protocol_.deliver(endpoint, static_cast<uint8_t>(opcode), bytes));
            return true;
        }

        void collect() {
            while (Request* request = protocol_.take_finished()) {
                if (request->is_receive) {
                    const Envelope& got = receive_->envelope;
                    EXPECT_TRUE(receive_->bytes == numbered(next_from_[{got.source, got.tag}]++));
                    ++received_from[got.source];
                    --held;
                    --job_[got.source].ahead;
                    receive_.reset();
                } else {
                    end(*static_cast<Sending*>(request));
                }
            }
        }

        void end(Sending& send) {
            Rank& to = job_[send.to];
            to.most_held = std::max<int64_t>(to.most_held, ++to.held);
            most_ahead = std::max<int64_t>(most_ahead, ++ahead);
            send.over = true;
            while (!sends_.empty() && sends_.front().over) sends_.pop_front();
        }

        bool start_call() {
            if (script_.empty() || receive_) return false;
            Call& call = script_.front();
            if (call.kind == Call::kPoll || sends_.size() >= call.window) return false;
            if (call.kind == Call::kSend) {
                Sending& send =
                    sends_.emplace_back(numbered(next_to_[{call.peer, call.tag}]++), call.peer);
                if (protocol_.send(endpoints_[call.peer], {1, rank_, call.tag}, send, false))
                    end(send);
            } else {
                receive_.emplace(Bytes(kMessageSize), false).envelope = {1, call.peer, call.tag};
                protocol_.receive(*receive_);
            }
            if (--call.times == 0) script_.pop_front();
            return true;
        }

        bool step(size_t choice) {
            const auto take_any = [&] {
                for (size_t at = 0; at < endpoints_.size(); ++at) {
                    if (take_one(endpoints_[(choice / 2 + at) % endpoints_.size()])) return true;
                }
                return false;
            };
            const bool did =
                choice % 2 == 0 ? take_any() || start_call() : start_call() || take_any();
            collect();
            return did;
        }

        void tick(Time now) {
            overdrafts += protocol_.on_polling(now);
            collect();
            const bool polls = !receive_ && !script_.empty() && script_.front().kind == Call::kPoll;
            if (polls && --script_.front().times == 0) script_.pop_front();
        }

        Ranks& job_;
        const int rank_;
        const bool threaded_ = false;
        Protocol protocol_;
        std::deque<TestEndpoint> endpoints_;
        std::deque<Call> script_;
        std::deque<Sending> sends_;
        std::optional<TestReceive> receive_;
        std::map<std::pair<int, int>, size_t> next_to_;
        std::map<std::pair<int, int>, size_t> next_from_;
    };

    Ranks(int size, const Limits& limits, uint32_t seed = 1) : limits_(limits), random_(seed) {
        for (int rank = 0; rank < size; ++rank) ranks_.emplace_back(*this, rank, size, limits);
        for (Rank& rank : ranks_) {
            for (int peer = 0; peer < size; ++peer)
                rank.endpoints_[peer].other = &ranks_[peer].endpoints_[rank.rank_];
        }
    }

    Rank& operator[](int rank) { return ranks_[rank]; }
    Duration elapsed() const { return now_ - Time(); }

    // Both are false if the job is stuck.
    bool run() {
        return run_until([&] { return std::ranges::all_of(ranks_, &Rank::is_done); });
    }
    bool run_until(const std::function<bool()>& condition) {
        for (int idle_polls = 0; idle_polls < 1000 * kPollsPerMillisecond; ++idle_polls) {
            while (step()) idle_polls = 0;
            if (condition()) return true;
            now_ += Duration(std::chrono::milliseconds(1)) / kPollsPerMillisecond;
            for (Rank& rank : ranks_) rank.tick(now_);
        }
        return false;
    }

    // Once all has been received, no credit has been made or lost.
    void expect_no_debts() {
        const InitialCredit initial = UnexpectedBudget(limits_).initial_credit();
        for (Rank& rank : ranks_) {
            EXPECT_FALSE(rank.protocol_.has_debtors());
            EXPECT_EQ(rank.protocol_.overdrawn(), 0);
            for (const TestEndpoint& from : rank.endpoints_) {
                const int64_t unrefunded = initial.until_refund - from.until_refund;
                EXPECT_EQ(from.other->credit + unrefunded, initial.credit + from.granted);
            }
        }
    }

private:
    bool step() {
        const size_t first = random_();
        for (size_t at = 0; at < ranks_.size(); ++at) {
            if (ranks_[(first + at) % ranks_.size()].step(random_())) return true;
        }
        return false;
    }

    const Limits limits_;
    std::minstd_rand random_;
    std::deque<Rank> ranks_;
    Time now_;
};

}  // namespace openib::match::test
