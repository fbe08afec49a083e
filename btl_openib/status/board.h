// How openib_top sees into a process. The process posts, once, where its state lies; the reader
// fetches that state with process_vm_readv. So the process does no work, and may be stopped.
//
// A class declares its own table, in a static member. The containers are in containers.h.
//
//     status::Entries Peer::status() {
//         const auto peer = status::kRow<Peer>;
//         return status::Entries{
//                    number("rank", peer / &Peer::name_ / &ProcessName::rank),
//                    label("phase", peer / &Peer::state_, {"open", "gone"}),
//                    text("host", peer / &Peer::host_ / &Host::name),  // `/` follows a pointer
//                    table("links", *each(peer / &Peer::links_)),  // Rows<unique_ptr<Link>>
//                    count("waiting", each(peer / &Peer::waiting_)),  // an intrusive list
//                } +
//                entries_of(peer / &Peer::sender_);  // adds the keys of Sender::status()
//     }
//
// The top is Board(entries_of(place_of(object))).
#pragma once

#include <optional>
#include <string>

#include "btl_openib/base/descriptor.h"
#include "btl_openib/status/place.h"

namespace openib::status {

// Of the anonymous file that holds a board. It goes with the process, and /proc shows it only to
// the owner and root.
inline constexpr const char* kBoardName = "openib-status";
// Changes when a kind of step or entry changes its meaning.
inline constexpr int kBoardFormat = 2;

// One key of the JSON object that the reader makes of a row. Of several entries with one name,
// the first that leads to a value counts.
struct Entry {
    enum Kind : uint8_t { kUnsigned, kSigned, kFlag, kLabel, kText, kCount, kObject, kTable };

    // A row of a long table is worth keeping if this entry is not 0.
    Entry&& notable() && {
        is_notable = true;
        return std::move(*this);
    }

    std::string name;
    Kind kind;
    Steps steps;
    uint32_t size = 0;  // of the number, or the most of the text
    Steps minus{};      // to a number of the same size, which is subtracted
    uint64_t base = 0;  // likewise subtracted
    std::vector<std::string> labels{};
    std::vector<Entry> entries{};
    bool is_notable = false;
};
using Entries = std::vector<Entry>;

template <class T>
Entry number(const char* name, const Place<T>& place) {
    static_assert(sizeof(T) <= sizeof(uint64_t));
    const auto kind = std::is_same_v<T, bool> ? Entry::kFlag
                      : std::is_signed_v<T>   ? Entry::kSigned
                                              : Entry::kUnsigned;
    return {name, kind, place.steps, sizeof(T)};
}

// These two wrap around as a T does.
template <class T>
Entry difference(const char* name, const Place<T>& place, const Place<T>& minus) {
    return {name, Entry::kUnsigned, place.steps, sizeof(T), minus.steps};
}

template <class T>
Entry counted_from(const char* name, const Place<T>& place, uint64_t base) {
    return {name, Entry::kUnsigned, place.steps, sizeof(T), {}, base};
}

template <class T>
Entry label(const char* name, const Place<T>& place, std::vector<std::string> labels) {
    return {name, Entry::kLabel, place.steps, sizeof(T), {}, 0, std::move(labels)};
}

// For a Text, an array of characters, or a pointer to characters.
template <class T>
Entry text(const char* name, const Place<T>& place) {
    static_assert(std::is_trivially_copyable_v<T>, "a std::string cannot be read");
    constexpr uint32_t kLongest = 512;
    if constexpr (std::is_pointer_v<T>) {
        return {name, Entry::kText, place.template then<char>({Step::kLoad}).steps, kLongest};
    } else {
        return {name, Entry::kText, place.steps, sizeof(T)};
    }
}

template <class T>
Entry count(const char* name, const Place<T>& items) {
    return {name, Entry::kCount, items.steps};
}

template <class T>
Entry object(const char* name, const Place<T>& place, Entries entries = T::status()) {
    return {name, Entry::kObject, place.steps, 0, {}, 0, {}, std::move(entries)};
}

template <class T>
Entry table(const char* name, const Place<T>& rows, Entries entries = T::status()) {
    return {name, Entry::kTable, rows.steps, 0, {}, 0, {}, std::move(entries)};
}

// A part's entries, as keys of the row that holds it. They are null behind a null pointer.
template <class T>
Entries entries_of(const Place<T>& part, Entries entries = T::status()) {
    for (Entry& entry : entries) {
        entry.steps.insert(entry.steps.begin(), part.steps.begin(), part.steps.end());
        if (!entry.minus.empty())
            entry.minus.insert(entry.minus.begin(), part.steps.begin(), part.steps.end());
    }
    return entries;
}

inline Entries operator+(Entries entries, const Entries& more) {
    entries.insert(entries.end(), more.begin(), more.end());
    return entries;
}

// Shows the entries for as long as it lives. If the system refuses, the job runs unseen.
class Board {
public:
    explicit Board(const Entries& entries);

private:
    std::optional<Descriptor> file_;
};

}  // namespace openib::status
