#include "contrib/bench/perftest/retest.h"

#include <chrono>
#include <ctime>
#include <limits>
#include <thread>

#include "contrib/bench/perftest/rails.h"

namespace openib::perftest {
namespace {

constexpr double kSecondsForAQuietMoment = 3;
constexpr int kRemeasurements = 3;

// A rank polls while it waits, so it has had its processor to itself if it has used all of it.
class LoadMeter {
public:
    bool was_disturbed(const Partner& partner) const {
        constexpr double kLeastShare = 0.9;
        const bool here = used_seconds() - used_ < kLeastShare * (MPI_Wtime() - start_);
        return leaders_value(partner, double(here)) +
                   leaders_value(reversed(partner), double(here)) !=
               0;
    }

private:
    static double used_seconds() {
        timespec used{};
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
        return double(used.tv_sec) + double(used.tv_nsec) / 1e9;
    }

    double start_ = MPI_Wtime();
    double used_ = used_seconds();
};

// Other work on a host only ever makes a figure worse, so one good try clears a link. A bad try
// counts at once only if nothing disturbed it.
template <class IsSlow, class Try>
void try_until_sure(const Partner& partner, Link& link, IsSlow is_slow, Try try_again) {
    const double deadline = MPI_Wtime() + kSecondsForAQuietMoment;
    while (is_slow()) {
        const LoadMeter meter;
        try_again();
        link.was_disturbed = meter.was_disturbed(partner);
        if (!link.was_disturbed || leaders_value(partner, double(MPI_Wtime() > deadline)) != 0)
            return;
        // On waking, the rank may get another processor.
        std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
}

}  // namespace

void retest_link(const Partner& partner, const Fabric& fabric, const Options& options, Link& link) {
    if (link.has_bad_rail()) retest_rails(partner, fabric.ends, options.slow_factor, link);
    const auto lags = [&] { return link.latency >= options.slow_factor * fabric.typical_latency; };
    try_until_sure(partner, link, lags, [&] {
        link.latency = std::min(link.latency, link_latency(partner, options.seconds));
    });
    if (lags()) return;
    try_until_sure(
        partner, link,
        [&] { return link.bandwidth * options.slow_factor <= fabric.typical_bandwidth; },
        [&] {
            link.bandwidth = std::max(link.bandwidth, link_bandwidth(partner, options.seconds));
        });
}

void remeasure_link(const Partner& partner, const Options& options, Link& link) {
    link.latency = std::numeric_limits<double>::max();
    link.bandwidth = 0;
    for (int round = 0; round < kRemeasurements; ++round) {
        link.latency = std::min(link.latency, link_latency(partner, options.seconds));
        link.bandwidth = std::max(link.bandwidth, link_bandwidth(partner, options.seconds));
    }
}

}  // namespace openib::perftest
