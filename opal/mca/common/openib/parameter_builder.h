// The vocabulary in which parameter_table.cc is written.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <type_traits>
#include <utility>

#include "opal/mca/common/openib/parameter_table.h"
#include "opal/mca/common/openib/parameter_values.h"

namespace openib {

// A `Field` is a function from Settings& to a reference to one setting; a default-constructed
// Settings gives the parameter's default.
class ParameterBuilder {
public:
    using Reader = decltype(Parameter::read);

    std::vector<Parameter> finish() { return std::move(table_); }

    // The manual's heading for the parameters that follow, and the start of their names.
    void topic(const char* heading, const char* framework = "btl") {
        topic_ = heading;
        framework_ = framework;
    }

    // Another name for the parameter last added.
    void also(const char* synonym) { table_.back().synonym = synonym; }

    ParameterBuilder& custom(const char* name, std::string initial, const char* help, Reader read) {
        table_.push_back(
            {topic_, framework_, name, "", help, std::move(initial), true, std::move(read)});
        return *this;
    }

    template <typename Field, typename Convert>
    ParameterBuilder& converted(const char* name, Field field, Convert convert, std::string initial,
                                const char* help) {
        return custom(name, std::move(initial), help, [=](std::string_view text, Reading& reading) {
            field(reading.settings) = convert(text);
        });
    }

    template <typename Field>
    ParameterBuilder& text(const char* name, Field field, const char* help) {
        const auto keep = [](std::string_view value) { return value; };
        return converted(name, field, keep, field(defaults_), help);
    }

    template <typename Field>
    ParameterBuilder& flag(const char* name, Field field, const char* help) {
        return converted(name, field, read_flag, fmt::to_string(field(defaults_)), help);
    }

    template <typename Field>
    ParameterBuilder& number(const char* name, Field field, int64_t least, int64_t most,
                             const char* help) {
        const auto read = [=](std::string_view value) { return read_number(value, least, most); };
        return converted(name, field, read, fmt::to_string(+field(defaults_)), help);
    }

    // A count whose field has 0 for "no limit", which the user writes as -1.
    template <typename Field>
    ParameterBuilder& limit(const char* name, Field field, const char* help) {
        const auto read = [](std::string_view value) {
            return std::max<int64_t>(read_number(value, -1, INT32_MAX), 0);
        };
        return converted(name, field, read, "-1", help);
    }

    // Job scripts rely on a value that is too large being lowered rather than refused.
    template <typename Field>
    ParameterBuilder& clamped(const char* name, Field field, int64_t most, const char* help) {
        const auto read = [=](std::string_view value, Reading& reading) {
            const int64_t wanted = read_number(value, 0, INT64_MAX);
            field(reading.settings) = std::min(wanted, most);
            if (wanted <= most) return;
            reading.notices.push_back(fmt::format(
                "btl_openib_{} is {}; using the largest value, {}", name, wanted, most));
        };
        return custom(name, fmt::to_string(+field(defaults_)), help, read);
    }

    // A whole number in the field's own unit.
    template <typename Field>
    ParameterBuilder& ticks(const char* name, Field field, const char* help) {
        using Duration = std::remove_reference_t<decltype(field(defaults_))>;
        const auto read = [](std::string_view value) {
            return Duration(read_number(value, 1, INT32_MAX));
        };
        return converted(name, field, read, fmt::to_string(field(defaults_).count()), help);
    }

    template <typename Field>
    ParameterBuilder& seconds(const char* name, Field field, const char* help) {
        const std::chrono::duration<double> initial = field(defaults_);
        return converted(name, field, read_seconds, fmt::format("{:g}", initial.count()), help);
    }

    ParameterBuilder& no_effect(const char* name, const char* reason, Reader read = nullptr) {
        table_.push_back({topic_, framework_, name, "", fmt::format("No effect: {}", reason), "",
                          false, std::move(read)});
        return *this;
    }

    // No effect, and a user who turns it on is told so.
    ParameterBuilder& unsupported(const char* name, const char* reason) {
        return no_effect(name, reason, [=](std::string_view value, Reading& reading) {
            if (!read_flag(value)) return;
            reading.notices.push_back(fmt::format("btl_openib_{} has no effect: {}", name, reason));
        });
    }

private:
    const char* topic_ = "";
    const char* framework_ = "";
    Settings defaults_;
    std::vector<Parameter> table_;
};

}  // namespace openib
