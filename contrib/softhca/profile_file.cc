#include "contrib/softhca/profile_file.h"

#include <fmt/core.h>
#include <ini.h>

#include <algorithm>
#include <optional>

#include "contrib/softhca/support.h"

namespace softhca {
namespace {

// inih reports neither line numbers nor empty sections, so it is given one line at a time, with
// a setting after it that reveals a heading.
constexpr std::string_view kEndMark = "\x01";

struct Line {
    std::string heading;
    std::optional<std::pair<std::string, std::string>> setting;
};

std::optional<Line> parse_line(std::string_view text) {
    Line line;
    const auto note = [](void* user, const char* section, const char* key, const char* value) {
        auto& result = *static_cast<Line*>(user);
        result.heading = section;
        if (key != kEndMark) result.setting = {key, value};
        return 1;
    };
    const std::string source = fmt::format("{}\n{}=\n", text.substr(0, text.find('#')), kEndMark);
    if (text.find('\0') != std::string_view::npos ||
        ini_parse_string(source.c_str(), note, &line) != 0) {
        return std::nullopt;
    }
    return line;
}

std::string_view without_quotes(std::string_view value) {
    const bool is_quoted =
        value.size() >= 2 && value.front() == value.back() && (value[0] == '"' || value[0] == '\'');
    return is_quoted ? value.substr(1, value.size() - 2) : value;
}

}  // namespace

void Section::add(std::string_view key, std::string_view value, const std::string& place) {
    if (!settings_.emplace(lower_case(key), Setting{std::string(value), place}).second) {
        throw Failure(EINVAL, fmt::format("{}: {} is set twice", place, quote(key)));
    }
}

bool Section::take(const std::string& key, const std::function<void(std::string_view)>& use) {
    const auto setting = settings_.extract(key);
    if (!setting) return false;
    try {
        use(setting.mapped().value);
    } catch (const Failure& failure) {
        throw Failure(EINVAL,
                      fmt::format("{}: {}: {}", setting.mapped().place, key, failure.what()));
    }
    return true;
}

void Section::take_flag(const std::string& key, bool& target) {
    take(key, [&](std::string_view text) { target = parse_flag(text); });
}

void Section::finish() const {
    if (settings_.empty()) return;
    const auto& [key, setting] = *settings_.begin();
    throw Failure(EINVAL, fmt::format("{}: unknown key {} here", setting.place, quote(key)));
}

void Section::fail(std::string_view why) const {
    throw Failure(EINVAL, fmt::format("{}: {}", place_, why));
}

std::vector<Section> read_sections(std::string_view text, std::string_view origin) {
    std::vector<Section> sections{Section("", std::string(origin))};
    for (int number = 1; !text.empty(); ++number) {
        const size_t end = std::min(text.find_first_of("\r\n"), text.size());
        const std::string place = fmt::format("{}:{}", origin, number);
        const std::optional<Line> line = parse_line(text.substr(0, end));
        if (!line) {
            throw Failure(EINVAL,
                          fmt::format("{}: {} is neither [section] nor key = value in UTF-8", place,
                                      quote(text.substr(0, end))));
        }
        if (line->setting) {
            sections.back().add(line->setting->first, without_quotes(line->setting->second), place);
        } else if (!line->heading.empty()) {
            sections.emplace_back(line->heading, place);
        }
        text.remove_prefix(end);
        text.remove_prefix(std::min<size_t>(text.starts_with("\r\n") ? 2 : 1, text.size()));
    }
    return sections;
}

}  // namespace softhca
