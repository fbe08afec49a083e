// One peer's messages that have no number yet. Foreground and background messages wait in a line
// each, so that the second can move while the first is held.
#pragma once

#include "btl_openib/base/bytes.h"
#include "btl_openib/base/limits.h"
#include "btl_openib/base/queue.h"
#include "btl_openib/memory/buffer_pool.h"
#include "btl_openib/status/board.h"

namespace openib {

class Backlog {
public:
    struct Line {
        Queue<Buffer> messages;
        uint32_t segmented : 31 = 0;  // bytes of the oldest that have left
        uint32_t went_last : 1 = 0;
    };

    Backlog() = default;
    Backlog(const Backlog&) = delete;
    Backlog& operator=(const Backlog&) = delete;
    ~Backlog() {
        while (Line* line = next(true)) release(pop(*line));
    }

    void push(Buffer* message) {
        message->order = pushed_++;
        (is_background(message->tag) ? background_ : foreground_).messages.push(message);
        ++count_;
        bytes_ += sizeof(Buffer) + message->size;
    }

    // The line that goes next, or null. A background message takes turns with older foreground
    // ones, so neither starves the other, and a later foreground message never overtakes it.
    Line* next(bool foreground_may_go) {
        const Buffer* foreground = foreground_may_go ? foreground_.messages.front() : nullptr;
        const Buffer* background = background_.messages.front();
        if (!background) return foreground ? &foreground_ : nullptr;
        const bool yields =
            foreground && background_.went_last && reached(background->order, foreground->order);
        return yields ? &foreground_ : &background_;
    }
    void note_turn(const Line& line) { background_.went_last = &line == &background_; }
    // Whether more than its oldest message may leave in one turn.
    bool may_batch(const Line& line) const {
        return line.messages.front()->next && line.segmented == 0 &&
               (&line == &background_ || !has_background());
    }

    Buffer* pop(Line& line) {
        Buffer* message = line.messages.pop();
        line.segmented = 0;
        --count_;
        bytes_ -= sizeof(Buffer) + message->size;
        return message;
    }

    bool foreground_is_all(uint8_t tag) const {
        const Buffer* message = foreground_.messages.front();
        while (message && message->tag == tag) message = message->next;
        return !message;
    }
    // Only if no other foreground message waits.
    void drop_dispensable() {
        if (!foreground_is_all(kDispensableTag)) return;
        while (has_foreground()) release(pop(foreground_));
    }

    bool empty() const { return count_ == 0; }
    size_t bytes() const { return bytes_; }
    bool has_foreground() const { return !foreground_.messages.empty(); }
    Buffer* latest_foreground() const { return foreground_.messages.back(); }
    bool has_background() const { return !background_.messages.empty(); }
    uint32_t segmented(bool background) const {
        return (background ? background_ : foreground_).segmented;
    }

    static status::Entries status();

private:
    // Every peer has one, so the counts fill the lines' padding.
    [[no_unique_address]] Line foreground_;
    uint32_t count_ = 0;
    [[no_unique_address]] Line background_;
    uint32_t pushed_ = 0;
    size_t bytes_ = 0;
};

}  // namespace openib
