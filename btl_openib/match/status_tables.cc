// What openib_top shows of matching: posted receives, unexpected messages and waiting sends.
#include "btl_openib/api/engine.h"
#include "btl_openib/match/protocol.h"

namespace openib::match {
namespace {

using status::Entries;
using status::kRow;
using status::Place;

Entries envelope_entries(const Place<Envelope>& envelope) {
    return {number("context", envelope / &Envelope::context),
            number("source", envelope / &Envelope::source),
            number("tag", envelope / &Envelope::tag)};
}

Entries process_entries(const Place<ProcessName>& name) {
    return {number("job", name / &ProcessName::job), number("rank", name / &ProcessName::rank)};
}

Entries process_entries(const Place<Endpoint*>& endpoint) {
    return process_entries(endpoint / &Endpoint::peer / &Peer::name) +
           process_entries((*endpoint).as<NamedEndpoint>(&Endpoint::peer) / &NamedEndpoint::name);
}

}  // namespace

Entries PostedReceives::status(const Entries& callers) {
    const auto receive = kRow<Receive>;
    return {table("posted", Table::items(kRow<PostedReceives> / &PostedReceives::table_),
                  envelope_entries(receive / &Receive::envelope) +
                      Entries{number("bytes", receive / &Receive::data / &Data::size),
                              number("order", receive / &Receive::number)} +
                      callers)};
}

Entries UnexpectedMessages::status() {
    const auto message = kRow<Message>;
    const auto all = each(kRow<UnexpectedMessages> / &UnexpectedMessages::in_order_);
    return {table("unexpected", all.as<Message>(&UnexpectedEntry::envelope),
                  envelope_entries(message / &Message::envelope) +
                      Entries{number("bytes", message / &Message::size)} +
                      process_entries(message / &Message::endpoint))};
}

Entries RendezvousSender::status() {
    using Table = decltype(pending_);
    const auto send = kRow<Table::Entry> / &Pending::send;
    const auto all = each(kRow<RendezvousSender> / &RendezvousSender::pending_ / Table::rows());
    return {
        table("sends", all.unless_zero(&Pending::state),
              Entries{number("bytes", send / &Send::data / &Data::size), number("address", send)} +
                  process_entries(kRow<Table::Entry> / &Table::Entry::borrower))};
}

Entries Protocol::status(const Entries& of_receive) {
    const auto protocol = kRow<Protocol>;
    return entries_of(protocol / &Protocol::posted_, PostedReceives::status(of_receive)) +
           entries_of(protocol / &Protocol::unexpected_) +
           entries_of(protocol / &Protocol::rendezvous_sender_);
}

}  // namespace openib::match
