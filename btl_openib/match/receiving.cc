// The receiver's side of a rendezvous.
#include <algorithm>

#include "btl_openib/match/inflow.h"
#include "btl_openib/match/protocol.h"

namespace openib::match {

bool Protocol::deliver_offer(Route& route, ByteView bytes) {
    auto offer = read_plain<Offer>(bytes);
    if (!offer || route.open_offer_ || !translate(route, offer->envelope)) return false;
    if (offer->wants_credit) top_up(route);

    Inflow& inflow = new_inflow();
    inflow.route = &route;
    inflow.ticket = offer->ticket;
    inflow.size = offer->size;
    route.open_offer_ = &inflow;
    if (!deliver_extent(route, bytes.subspan(sizeof *offer))) return false;

    if (Receive* receive = posted_.take(offer->envelope)) {
        receive->envelope = offer->envelope;
        begin(inflow, *receive);
    } else {
        Message& message = keep(route, Kind::kOffer, offer->envelope, {});
        message.size = offer->size;
        message.inflow = &inflow;
    }
    return true;
}

bool Protocol::deliver_extent(Route& route, ByteView bytes) {
    Inflow* inflow = route.open_offer_;
    const auto extent = read_plain<ExtentHeader>(bytes);
    if (!inflow || !extent || extent->size > inflow->size - inflow->offered) return false;
    const ByteView key = bytes.subspan(sizeof *extent);
    if (key.size() > kMaxKeySize) return false;

    if (extent->size != 0) {
        Read& read = inflow->reads.emplace_back();
        read.size = extent->size;
        read.remote_address = extent->address;
        read.remote_key.size = key.size();
        std::ranges::copy(key, read.remote_key.bytes.begin());
        inflow->offered += extent->size;
    }
    if (extent->size == 0 || inflow->offered == inflow->size) route.open_offer_ = nullptr;
    if (inflow->receive) advance(*inflow);
    return true;
}

void Protocol::begin(Inflow& inflow, Receive& receive) {
    fit(receive, inflow.size);
    inflow.receive = &receive;
    inflow.may_read = !receive.data.layout;
    advance(inflow);
}

// Reads the new extents, and after the last of them pulls whatever is left.
void Protocol::advance(Inflow& inflow) {
    Route& route = *inflow.route;
    const size_t wanted = inflow.receive->data.size;
    const auto untried = static_cast<ptrdiff_t>(inflow.reads.size() - inflow.reads_tried);
    for (auto read = std::prev(inflow.reads.end(), untried); read != inflow.reads.end(); ++read) {
        if (inflow.may_read && inflow.covered < wanted) start_read(inflow, *read);
    }
    inflow.reads_tried = inflow.reads.size();
    if (route.open_offer_ == &inflow) return;
    if (inflow.covered == wanted) return finish_if_whole(inflow);

    inflow.asked = inflow.covered;
    inflow.pulling = true;
    route.pulling_.push(&inflow);
    if (!route.next_to_ask_) route.next_to_ask_ = &inflow;
    ask_for_more(route);
}

void Protocol::start_read(Inflow& inflow, Read& read) {
    const Data& data = inflow.receive->data;
    read.run = on_read;
    read.inflow = &inflow;
    read.local = data.bytes + inflow.covered;
    read.size = std::min(read.size, data.size - inflow.covered);
    const Route::Reading reading = inflow.route->read(read);
    if (reading == Route::Reading::kRefused) {
        inflow.may_read = false;
        return;
    }
    inflow.covered += read.size;
    if (reading == Route::Reading::kStarted) ++inflow.reads_under_way;
}

void Protocol::on_read(Completion& completion) {
    auto& read = static_cast<Read&>(completion);
    Inflow& inflow = *read.inflow;
    Protocol& protocol = inflow.route->protocol;
    const auto guard = protocol.guard();
    inflow.route->end_read(read);
    if (read.failed) inflow.receive->outcome = Outcome::kPeerLost;
    --inflow.reads_under_way;
    protocol.finish_if_whole(inflow);
}

// The window bounds what the sender has packed and cannot send yet, however many messages wait.
void Protocol::ask_for_more(Route& route) {
    const size_t piece =
        std::max<size_t>(limits_.pull_window / 4 / route.fragment_size, 1) * route.fragment_size;
    while (route.next_to_ask_ && route.pulled_ahead_ < limits_.pull_window) {
        Inflow& inflow = *route.next_to_ask_;
        const size_t wanted = inflow.receive->data.size;
        const size_t size = std::min(piece, wanted - inflow.asked);
        if (route.pulled_ahead_ != 0 && route.pulled_ahead_ + size > limits_.pull_window) return;
        send_control(route, Kind::kPull, Pull{inflow.ticket, inflow.asked, inflow.asked + size});
        inflow.asked += size;
        route.pulled_ahead_ += size;
        if (inflow.asked == wanted) route.next_to_ask_ = inflow.next;
    }
}

bool Protocol::deliver_data(Route& route, ByteView bytes) {
    Inflow* inflow = route.pulling_.front();
    if (!inflow || inflow->covered == inflow->asked) return false;
    if (bytes.size() > inflow->size - inflow->covered) return false;
    Receive& receive = *inflow->receive;
    store(receive, inflow->covered, bytes);
    route.pulled_ahead_ -= std::min(bytes.size(), inflow->asked - inflow->covered);
    inflow->covered = std::min(inflow->covered + bytes.size(), receive.data.size);
    inflow->asked = std::max(inflow->asked, inflow->covered);
    if (inflow->covered == receive.data.size) {
        route.pulling_.pop();
        if (route.next_to_ask_ == inflow) route.next_to_ask_ = inflow->next;
        inflow->pulling = false;
        finish_if_whole(*inflow);
    }
    ask_for_more(route);
    return true;
}

void Protocol::finish_if_whole(Inflow& inflow) {
    Route& route = *inflow.route;
    if (inflow.pulling || inflow.reads_under_way != 0 || route.open_offer_ == &inflow) return;
    send_control(route, Kind::kDone, inflow.ticket);
    finished_.push(inflow.receive);
    drop(inflow);
}

Inflow& Protocol::new_inflow() {
    auto* inflow = new Inflow;
    inflows_.append(*inflow);
    return *inflow;
}

void Protocol::drop(Inflow& inflow) {
    inflow.unlink();
    delete &inflow;
}

}  // namespace openib::match
