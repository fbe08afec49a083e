// Directions to values in this process's memory, which another process can follow.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "btl_openib/base/queue.h"
#include "btl_openib/status/containers.h"

namespace openib::status {

// Leads from an address to any number of others. A change to `Kind` needs a new kBoardFormat.
struct Step {
    enum Kind : uint8_t {
        kAdd,    // `a` bytes further on
        kLoad,   // where the pointer here points, unless it is null
        kList,   // the pointer here, then the one `a` bytes into each item, until null or `b` away
        kRows,   // from the pointer here, in strides of `a`; their count follows the pointer
        kIndex,  // the item, in strides of `a`, whose 32-bit index lies `b` bytes into the row
        kIf,     // here, unless the `b` bytes that lie `a` further on are 0
    };

    Kind kind;
    int64_t a = 0;
    int64_t b = 0;
};
using Steps = std::vector<Step>;

// The Itanium ABI stores a pointer to a data member as its offset.
template <class Object, class Member, class Class>
int64_t offset_in(Member Class::*member) {
    return std::bit_cast<ptrdiff_t>(static_cast<Member Object::*>(member));
}

// Finds where a library's object keeps a pointer, by looking for it in a sample.
template <class Sample>
int64_t offset_of_pointer(const Sample& sample, const void* pointer) {
    const auto* bytes = reinterpret_cast<const std::byte*>(&sample);
    for (size_t offset = 0; offset < sizeof sample; offset += sizeof pointer) {
        if (std::memcmp(bytes + offset, &pointer, sizeof pointer) == 0) return offset;
    }
    throw std::logic_error("a list's node holds no plain pointer");
}

inline int64_t bytes_between(const void* from, const void* to) {
    return reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from);
}

// Where to find a T, or several, starting from a row of a table.
template <class T>
struct Place {
    template <class To>
    Place<std::remove_cv_t<To>> then(Step step) const {
        Place<std::remove_cv_t<To>> further{steps};
        further.steps.push_back(step);
        return further;
    }

    // Follows a pointer, or a unique_ptr that has room for nothing else.
    auto operator*() const {
        static_assert(sizeof(T) == sizeof(void*));
        return then<typename std::pointer_traits<T>::element_type>({Step::kLoad});
    }

    // A member, of the T or of what it points to.
    template <class Member, class Class>
    auto operator/(Member Class::*member) const {
        if constexpr (std::is_base_of_v<Class, T>) {
            return then<Member>({Step::kAdd, offset_in<T>(member)});
        } else {
            return **this / member;
        }
    }

    // The object that holds this T as `member`.
    template <class Object, class Pointer>
    Place<Object> within(Pointer member) const {
        return then<Object>({Step::kAdd, -offset_in<Object>(member)});
    }

    // The object that this T is a base of; `member` is any of T's.
    template <class Derived, class Pointer>
    Place<Derived> as(Pointer member) const {
        return then<Derived>({Step::kAdd, offset_in<T>(member) - offset_in<Derived>(member)});
    }

    template <class Member, class Class>
    Place unless_zero(Member Class::*member) const {
        return then<T>({Step::kIf, offset_in<T>(member), sizeof(Member)});
    }

    Steps steps{};
};

template <class T>
inline const Place<T> kRow{};

// For the top of a board, where the row's address is 0.
template <class T>
Place<T> place_of(const T& object) {
    return {{{Step::kAdd, reinterpret_cast<intptr_t>(&object)}}};
}

template <class Item>
Place<Item> each(const Place<Queue<Item>>& queue) {
    return (queue / Queue<Item>::head())
        .template then<Item>({Step::kList, offset_in<Item>(&Item::next)});
}

template <class Item>
Place<Item> each(const Place<Rows<Item>>& rows) {
    return (rows / Rows<Item>::view()).template then<Item>({Step::kRows, sizeof(Item)});
}

// Of a Boost.Intrusive list, with any hook. The offsets are measured on samples, through its
// traits.
template <class List, class Item = typename List::value_type,
          class Nodes = typename List::node_traits>
Place<Item> each(const Place<List>& list) {
    typename Nodes::node node{};
    Nodes::set_next(&node, &node);
    const int64_t next = offset_of_pointer(node, &node);
    const List empty;
    const int64_t root = bytes_between(&empty, empty.end().pointed_node());
    alignas(Item) std::byte room[sizeof(Item)]{};
    const auto* hook = List::value_traits::to_node_ptr(*reinterpret_cast<Item*>(room));
    return list.template then<void*>({Step::kAdd, root + next})
        .template then<void*>({Step::kList, next, -next})
        .template then<Item>({Step::kAdd, bytes_between(hook, room)});
}

}  // namespace openib::status
