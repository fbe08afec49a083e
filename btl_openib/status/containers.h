// Containers that another process can read. The standard library's will not do, because their
// layouts are its own affair. A Queue or a Boost.Intrusive list can be read too.
#pragma once

#include <array>
#include <memory>
#include <string_view>
#include <vector>

namespace openib::status {

// A vector that keeps a pointer to its items, and their count.
template <class Item>
class Rows {
public:
    struct View {
        Item* first = nullptr;
        size_t count = 0;
    };

    Rows() = default;
    Rows(const Rows&) = delete;
    Rows& operator=(const Rows&) = delete;

    // Every change of size goes through this: `change` is given the std::vector.
    template <class Change>
    void edit(Change change) {
        if (!items_) items_ = std::make_unique<std::vector<Item>>();
        change(*items_);
        view_ = {items_->data(), items_->size()};
        if (empty()) items_.reset();
    }
    Item& push_back(Item item) {
        edit([&](auto& items) { items.push_back(std::move(item)); });
        return back();
    }

    Item* begin() const { return view_.first; }
    Item* end() const { return begin() + size(); }
    size_t size() const { return view_.count; }
    bool empty() const { return size() == 0; }
    Item& operator[](size_t index) const { return begin()[index]; }
    Item& back() const { return end()[-1]; }

    static constexpr auto view() { return &Rows::view_; }

private:
    View view_;
    std::unique_ptr<std::vector<Item>> items_;  // null while it is empty, as most peers' are
};

// A copy of a text, cut to fit.
template <size_t Size>
struct Text {
    Text(std::string_view text = {}) { text.copy(characters.data(), Size - 1); }
    bool operator==(const Text&) const = default;

    std::array<char, Size> characters{};
};
using Name = Text<72>;  // of a host or a port

}  // namespace openib::status
