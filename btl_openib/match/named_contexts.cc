#include "btl_openib/match/named_contexts.h"

namespace openib::match {

uint32_t NamedContexts::number_of(const ContextName& name) {
    if (const auto known = numbers_.find(name); known != numbers_.end()) return known->second;
    auto number = static_cast<uint32_t>(kFirstNamedContext + contexts_.size());
    if (!free_numbers_.empty()) {
        number = free_numbers_.back();
        free_numbers_.pop_back();
    }
    contexts_[number].name = name;
    return numbers_[name] = number;
}

void NamedContexts::add_alias(const Endpoint& sender, uint32_t alias, const ContextName& name) {
    const uint32_t number = number_of(name);
    aliases_[{&sender, alias}] = number;
    contexts_[number].aliases.emplace_back(&sender, alias);
}

std::optional<uint32_t> NamedContexts::resolve(const Endpoint& sender, uint32_t alias) const {
    const auto found = aliases_.find({&sender, alias});
    if (found == aliases_.end()) return std::nullopt;
    return found->second;
}

void NamedContexts::close(uint32_t number) {
    const auto closed = contexts_.extract(number);
    if (!closed) return;
    for (const SenderAlias& alias : closed.mapped().aliases) {
        // A sender that closed the context before us may have given the alias to another.
        const auto found = aliases_.find(alias);
        if (found != aliases_.end() && found->second == number) aliases_.erase(found);
    }
    numbers_.erase(closed.mapped().name);
    free_numbers_.push_back(number);
}

size_t NamedContexts::add_endpoints_in_use(EndpointSet& in_use) const {
    for (const auto& [alias, number] : aliases_) in_use.insert(alias.first);
    return aliases_.size();
}

}  // namespace openib::match
