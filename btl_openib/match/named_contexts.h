// The contexts of communicators whose processes share only a name for them (MPI-4 sessions).
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "btl_openib/match/endpoint.h"

namespace openib::match {

// Gives each name a local number, and remembers the number (alias) that each sender uses for it.
class NamedContexts {
public:
    // The name is known from its communicator's creation or its first alias, whichever comes first.
    uint32_t number_of(const ContextName& name);
    void add_alias(const Endpoint& sender, uint32_t alias, const ContextName& name);
    // Nothing if the context has been closed.
    std::optional<uint32_t> resolve(const Endpoint& sender, uint32_t alias) const;
    // Forgets the name and its aliases. The number will be used again.
    void close(uint32_t number);

    // Gives how many aliases it has looked at.
    size_t add_endpoints_in_use(EndpointSet& in_use) const;

private:
    using SenderAlias = std::pair<const Endpoint*, uint32_t>;
    struct Context {
        ContextName name;
        std::vector<SenderAlias> aliases;
    };

    std::map<ContextName, uint32_t> numbers_;
    std::map<uint32_t, Context> contexts_;
    std::map<SenderAlias, uint32_t> aliases_;
    std::vector<uint32_t> free_numbers_;
};

}  // namespace openib::match
