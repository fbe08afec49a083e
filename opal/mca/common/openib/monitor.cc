#include "opal/mca/common/openib/monitor.h"

#include "btl_openib/api/status_tables.h"

namespace openib {

Monitor::Monitor(std::string host, const Directory& directory, const Counters& counters,
                 const Engine& engine, const health::Journal& journal, const Transport& transport)
    : host_(std::move(host)),
      self_(directory.self()),
      job_size_(directory.job_size()),
      board_(entries(counters, engine, journal, transport)) {}

status::Entries Monitor::entries(const Counters& counters, const Engine& engine,
                                 const health::Journal& journal, const Transport& transport) const {
    using status::place_of;
    status::Entries fields;
    for (const CounterField& field : kCounterFields)
        fields.push_back(number(field.name, status::kRow<Counters> / field.member));
    status::Entries names;
    for (const auto& [key, field] : kTransportFields)
        names.push_back(text(key, status::kRow<Transport> / field));
    status::Entries entries{text("host", place_of(host_)),
                            number("job", place_of(self_.job)),
                            number("rank", place_of(self_.rank)),
                            number("size", place_of(job_size_)),
                            object("transport", place_of(transport), names),
                            object("counters", place_of(counters), fields)};
    for (const status::Entries& more : {EngineTables::of(engine), journal.status_entries()})
        entries.insert(entries.end(), more.begin(), more.end());
    return entries;
}

}  // namespace openib
