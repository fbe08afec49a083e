// Whatever decodes must encode to the same card, and be safe to plan paths with.
#include "btl_openib/fabric/card.h"

#include "btl_openib/base/error.h"
#include "btl_openib/fabric/paths.h"
#include "tests/fuzz/fuzz.h"

using namespace openib;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    Card card;
    try {
        card = decode_card(std::as_bytes(std::span(data, size)));
    } catch (const Error&) {
        return 0;
    }
    insist(decode_card(encode_card(card)) == card);
    Card other = card;
    std::ranges::reverse(other.ports);
    if (!other.ports.empty()) other.ports.pop_back();
    const std::vector<Path> paths = candidate_paths(other, card, {});
    for (const Path& path : paths)
        insist(path.local_port < other.ports.size() && path.remote_port < card.ports.size());
    insist(!(paths.empty() ? explain_no_path(other, card, {}) : describe(paths.front())).empty());
    return 0;
}
