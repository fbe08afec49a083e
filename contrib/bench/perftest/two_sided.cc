#include "contrib/bench/perftest/two_sided.h"

#include <algorithm>
#include <barrier>
#include <thread>
#include <vector>

#include "contrib/bench/perftest/payload.h"
#include "contrib/bench/perftest/timing.h"

namespace openib::perftest {
namespace {

constexpr int kTag = 1;
constexpr size_t kSmall = 8;
constexpr size_t kMostBytesInFlight = size_t{16} << 20;

// Windows of nonblocking messages from the leader, each answered by an empty message.
class Stream {
public:
    Stream(const Partner& partner, size_t size, size_t most_bytes = kMostBytesInFlight)
        : partner_(partner),
          payload_(size, int(std::clamp<size_t>(most_bytes / size, 1, kWindow)),
                   partner.world_rank),
          requests_(payload_.count()) {}

    int window() const { return payload_.count(); }

    double timed_run(int64_t windows) {
        ++seed_;
        if (partner_.i_lead) payload_.fill(seed_);
        meet(partner_);
        const double start = MPI_Wtime();
        run(windows);
        const double elapsed = MPI_Wtime() - start;
        if (!partner_.i_lead) payload_.check_fill(seed_);
        return elapsed;
    }

    void run(int64_t windows) {
        for (int64_t i = 0; i < windows; ++i) partner_.i_lead ? send_window() : receive_window();
    }

private:
    void send_window() {
        for (int i = 0; i < window(); ++i) {
            payload_.stamp(i, ++serial_);
            MPI_Isend(payload_.message(i), payload_.size(), MPI_BYTE, partner_.rank, kTag,
                      partner_.comm, &requests_[i]);
        }
        MPI_Waitall(window(), requests_.data(), MPI_STATUSES_IGNORE);
        MPI_Recv(nullptr, 0, MPI_BYTE, partner_.rank, kTag, partner_.comm, MPI_STATUS_IGNORE);
    }

    void receive_window() {
        for (int i = 0; i < window(); ++i) {
            MPI_Irecv(payload_.message(i), payload_.size(), MPI_BYTE, partner_.rank, kTag,
                      partner_.comm, &requests_[i]);
        }
        MPI_Waitall(window(), requests_.data(), MPI_STATUSES_IGNORE);
        for (int i = 0; i < window(); ++i) payload_.check_stamp(i, ++serial_);
        MPI_Send(nullptr, 0, MPI_BYTE, partner_.rank, kTag, partner_.comm);
    }

    Partner partner_;
    Payload payload_;
    std::vector<MPI_Request> requests_;
    uint64_t serial_ = 0;
    uint64_t seed_ = 0;
};

double messages_per_microsecond(const Partner& partner, size_t size, double seconds) {
    Stream stream(partner, size);
    const double per_window = seconds_per_repetition(
        partner, seconds, [&](int64_t windows) { return stream.timed_run(windows); });
    return stream.window() / per_window / 1e6;
}

}  // namespace

double measure_latency(const Partner& partner, size_t size, double seconds) {
    const Payload out(size, 1, partner.world_rank);
    const Payload in(size, 1, partner.world_rank);
    uint64_t serial = 0;
    uint64_t seed = 0;
    const auto send = [&] {
        out.stamp(0, ++serial);
        MPI_Send(out.message(0), out.size(), MPI_BYTE, partner.rank, kTag, partner.comm);
    };
    const auto receive = [&] {
        MPI_Recv(in.message(0), in.size(), MPI_BYTE, partner.rank, kTag, partner.comm,
                 MPI_STATUS_IGNORE);
        in.check_stamp(0, ++serial);
    };
    const auto round_trips = [&](int64_t count) {
        out.fill(++seed);
        meet(partner);
        const double start = MPI_Wtime();
        for (int64_t i = 0; i < count; ++i) {
            if (partner.i_lead) send();
            receive();
            if (!partner.i_lead) send();
        }
        const double elapsed = MPI_Wtime() - start;
        meet(partner);  // the last message may need both ends, so neither turns to checking yet
        in.check_fill(seed);
        return elapsed;
    };
    return seconds_per_repetition(partner, seconds, round_trips) / 2 * 1e6;
}

double measure_bandwidth(const Partner& partner, size_t size, double seconds) {
    return messages_per_microsecond(partner, size, seconds) * double(size);
}

std::vector<std::vector<double>> measure_bursts_in_turn(const Partner& partner, size_t size,
                                                        size_t ways, int rounds,
                                                        double most_seconds,
                                                        const std::function<void(size_t)>& select) {
    constexpr size_t kBurstBytes = size_t{4} << 20;
    Stream stream(partner, size, kBurstBytes);
    const double megabytes = stream.window() * double(size) / 1e6;
    const double deadline = MPI_Wtime() + most_seconds;
    std::vector<std::vector<double>> figures(ways);
    for (int round = 0; round < rounds; ++round) {
        if (round >= 2 && leaders_value(partner, double(MPI_Wtime() > deadline)) != 0) break;
        for (size_t way = 0; way < ways; ++way) {
            select(way);
            figures[way].push_back(megabytes / leaders_value(partner, stream.timed_run(1)));
        }
    }
    return figures;
}

double measure_rate(const Partner& partner, double seconds) {
    return messages_per_microsecond(partner, kSmall, seconds);
}

double measure_thread_rate(const Partner& partner, int threads, double seconds) {
    std::vector<Partner> partners(threads, partner);
    for (Partner& own : partners) MPI_Comm_dup(partner.comm, &own.comm);

    std::barrier in_step(threads + 1);
    int64_t windows = 0;  // per thread in the next batch; none means the end
    std::vector<std::jthread> workers;
    workers.reserve(threads);
    for (const Partner& own : partners) {
        workers.emplace_back([&] {
            Stream stream(own, kSmall);
            while (in_step.arrive_and_wait(), windows > 0) {
                stream.run(windows);
                in_step.arrive_and_wait();
            }
        });
    }
    const double per_window = seconds_per_repetition(partner, seconds, [&](int64_t count) {
        windows = count;
        meet(partner);
        const double start = MPI_Wtime();
        in_step.arrive_and_wait();
        in_step.arrive_and_wait();
        return MPI_Wtime() - start;
    });
    windows = 0;
    in_step.arrive_and_wait();
    workers.clear();

    for (Partner& own : partners) MPI_Comm_free(&own.comm);
    return threads * kWindow / per_window / 1e6;
}

double measure_matching(const Partner& partner, int depth, double seconds) {
    const Payload payload(kSmall, depth, partner.world_rank);
    std::vector<MPI_Request> requests(depth);
    uint64_t serial = 0;
    const auto receive_all = [&] {
        for (int i = 0; i < depth; ++i) {
            MPI_Irecv(payload.message(i), payload.size(), MPI_BYTE, partner.rank, kTag + i,
                      partner.comm, &requests[i]);
        }
        // One way only: a reply would have to be matched behind all those receives.
        MPI_Send(nullptr, 0, MPI_BYTE, partner.rank, kTag, partner.comm);
        const double start = MPI_Wtime();
        MPI_Waitall(depth, requests.data(), MPI_STATUSES_IGNORE);
        const double elapsed = MPI_Wtime() - start;
        for (int i = 0; i < depth; ++i) payload.check_stamp(i, ++serial);
        return elapsed;
    };
    const auto send_all = [&] {
        for (int i = 0; i < depth; ++i) payload.stamp(i, ++serial);
        MPI_Recv(nullptr, 0, MPI_BYTE, partner.rank, kTag, partner.comm, MPI_STATUS_IGNORE);
        for (int i = depth - 1; i >= 0; --i) {
            MPI_Isend(payload.message(i), payload.size(), MPI_BYTE, partner.rank, kTag + i,
                      partner.comm, &requests[i]);
        }
        MPI_Waitall(depth, requests.data(), MPI_STATUSES_IGNORE);
        return 0.0;
    };
    const auto passes = [&](int64_t count) {
        double elapsed = 0;
        for (int64_t i = 0; i < count; ++i) elapsed += partner.i_lead ? receive_all() : send_all();
        return elapsed;
    };
    return seconds_per_repetition(partner, seconds, passes) / depth * 1e9;
}

}  // namespace openib::perftest
