// What waits for the application's next call of Engine::progress, or for a background call.
#pragma once

#include "btl_openib/base/bytes.h"
#include "btl_openib/base/completion.h"
#include "btl_openib/base/queue.h"
#include "btl_openib/memory/buffer_pool.h"

namespace openib {

class Mailbox {
public:
    Mailbox() = default;
    Mailbox(const Mailbox&) = delete;
    Mailbox& operator=(const Mailbox&) = delete;
    ~Mailbox() {
        while (Buffer* message = messages_.pop()) release(message);
        while (Buffer* message = background_messages.pop()) release(message);
    }

    // Takes a heap buffer, with its sender, tag and size set.
    void post(Buffer* message) {
        wants_attention = true;
        if (message->tag >= kFirstBackgroundTag) return background_messages.push(message);
        bytes_ += sizeof(Buffer) + message->size;
        messages_.push(message);
    }

    void post_copy(Peer& sender, uint8_t tag, ByteView payload) {
        Buffer* message = allocate_heap_buffer(payload.size());
        copy_bytes(payload, message->data);
        message->sender = &sender;
        message->tag = tag;
        message->size = payload.size();
        post(message);
    }

    void post(Completion& completion, bool failed) {
        completion.failed = failed;
        (completion.background ? background_completions : completions_).push(&completion);
        wants_attention = true;
    }

    Buffer* take_message() {
        Buffer* message = messages_.pop();
        if (message) bytes_ -= sizeof(Buffer) + message->size;
        return message;
    }

    // Undoes take_message() for these, which become the oldest again.
    void put_back(Queue<Buffer> taken) {
        for (const Buffer* message = taken.front(); message; message = message->next)
            bytes_ += sizeof(Buffer) + message->size;
        taken.append(messages_);
        messages_ = taken;
    }

    Completion* take_completion() { return completions_.pop(); }
    bool has_messages() const { return !messages_.empty(); }
    bool has_background() const {
        return !background_messages.empty() || !background_completions.empty();
    }
    bool empty() const { return messages_.empty() && completions_.empty() && !has_background(); }
    // A completion does not say whose it is.
    bool may_refer_to(const Peer& peer) const {
        const Buffer* message = messages_.front();
        while (message && message->sender != &peer) message = message->next;
        return message || !completions_.empty() || has_background();
    }

    // The application is not keeping up, so senders are paused until it has read half.
    bool overfull() const { return bytes_ > kMostBytes; }
    bool has_drained() const { return bytes_ <= kMostBytes / 2; }
    // Datagrams that come out of order are kept only up to a limit for all peers together.
    bool takes_early() const { return early_bytes < kMostBytes / 2; }

    // While set, progress must not take from a ring directly: older messages may be in here.
    bool wants_attention = false;
    bool in_background_call = false;  // one at a time, with the lock released
    Queue<Buffer> background_messages;
    Queue<Completion> background_completions;
    size_t early_bytes = 0;

private:
    static constexpr size_t kMostBytes = size_t{8} << 20;

    Queue<Buffer> messages_;
    Queue<Completion> completions_;
    size_t bytes_ = 0;
};

}  // namespace openib
