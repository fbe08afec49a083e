// What the owner of a queue and its peers both do to it.
#pragma once

#include <functional>
#include <optional>

#include "contrib/softhca/layout.h"

namespace softhca {

void complete_send(Node& node, SharedCq& cq, SharedQp& qp, const ibv_wc& wc, uint32_t slots);

// The rest need the node's `inbound` lock.

// Consumes the oldest receive, whose id goes into the completion.
void complete_receive(Node& node, SharedQp& qp, ibv_wc wc, bool solicited);
void flush_receives(Node& node, SharedQp& qp);
// Enters the error state. The owner flushes the send queue when it next looks at it.
// `report_cause` runs after the state has changed, and before anything is flushed.
void fail_qp(Node& node, SharedQp& qp, std::optional<ibv_event_type> event,
             const std::function<void()>& report_cause = {});

// The real address of a range in a region, if the key grants `access` to all of it. The owner may
// hold its own mutex instead of `inbound`.
std::optional<uint64_t> translate(const Node& node, uint32_t domain, const ibv_sge& range,
                                  uint32_t access);

}  // namespace softhca
