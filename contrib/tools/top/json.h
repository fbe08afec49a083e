#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace openib::top {

using Json = nlohmann::ordered_json;

// A process may be read in mid-change, or be of another release, so any key may be missing or
// hold something else. These never throw.

inline const Json& member(const Json& object, const char* key) {
    static const Json null;
    const auto found = object.find(key);
    return found == object.end() ? null : *found;
}

inline const Json& rows(const Json& object, const char* key) {
    static const Json none = Json::array();
    const Json& value = member(object, key);
    return value.is_array() ? value : none;
}

inline int64_t integer(const Json& object, const char* key, int64_t otherwise = 0) {
    const Json& value = member(object, key);
    return value.is_number_integer() ? value.get<int64_t>() : otherwise;
}

inline std::string string(const Json& object, const char* key) {
    const Json& value = member(object, key);
    return value.is_string() ? value.get<std::string>() : "";
}

}  // namespace openib::top
