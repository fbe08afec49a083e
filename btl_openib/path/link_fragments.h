// What each kind of fragment on a link means. Nothing in one is trusted.
#pragma once

#include "btl_openib/path/channel_table.h"
#include "btl_openib/path/rings.h"

namespace openib {

class LinkFragments {
public:
    LinkFragments(ChannelSet& set, ChannelTable& channels, Rings& rings)
        : set_(set), channels_(channels), rings_(rings) {}

    // With `direct`, a whole message is left where it lies for the caller to deliver.
    Receiver::Verdict on_fragment(Link& link, ByteView fragment, bool direct);

private:
    // Each gives false for what is malformed.
    bool on_hello(Link& link, const Hello& hello);
    bool on_notice(Link& link, const FragmentHeader& header, ByteView body);
    bool on_subject(Channel& channel, const FragmentHeader& header, uint64_t id);
    bool on_atomic_request(Channel& channel, const AtomicRequest& request);

    ChannelSet& set_;
    ChannelTable& channels_;
    Rings& rings_;
};

}  // namespace openib
