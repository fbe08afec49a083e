// A profile's INI text, cut into sections whose settings remember their lines.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "contrib/softhca/text.h"

namespace softhca {

class Section {
public:
    Section(std::string title, std::string place)
        : title_(std::move(title)), place_(std::move(place)) {}

    [[nodiscard]] const std::string& title() const { return title_; }
    void add(std::string_view key, std::string_view value, const std::string& place);

    // Calls `use` if the key is set, and puts its file and line into any failure.
    bool take(const std::string& key, const std::function<void(std::string_view)>& use);
    template <class Integer>
    void take_number(const std::string& key, Integer& target) {
        take(key, [&](std::string_view text) { parse_into(target, text); });
    }
    void take_flag(const std::string& key, bool& target);
    // Refuses any key that was not taken.
    void finish() const;
    [[noreturn]] void fail(std::string_view why) const;

private:
    struct Setting {
        std::string value;
        std::string place;
    };
    std::string title_;
    std::string place_;
    std::map<std::string, Setting> settings_;
};

// The first section has no title, and holds what comes before any heading.
std::vector<Section> read_sections(std::string_view text, std::string_view origin);

}  // namespace softhca
