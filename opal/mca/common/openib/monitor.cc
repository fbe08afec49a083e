#include "opal/mca/common/openib/monitor.h"

namespace openib {

Monitor::Monitor(std::string_view host, const Directory& directory, const Counters& counters,
                 const status::Entries& parts)
    : host_(host),
      self_(directory.self()),
      job_size_(directory.job_size()),
      board_(entries(counters) + parts) {}

status::Entries Monitor::entries(const Counters& counters) const {
    using status::place_of;
    status::Entries fields;
    for (const CounterField& field : kCounterFields)
        fields.push_back(number(field.name, status::kRow<Counters> / field.member));
    return {text("host", place_of(host_)), number("job", place_of(self_.job)),
            number("rank", place_of(self_.rank)), number("size", place_of(job_size_)),
            object("counters", place_of(counters), fields)};
}

}  // namespace openib
