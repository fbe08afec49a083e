#include "contrib/tools/top/gather.h"

#include <fmt/format.h>
#include <pmix.h>

#include <memory>

namespace openib::top {
namespace {

constexpr const char* kLookKey = "openib.top";
constexpr int kFenceSeconds = 60;

void check(pmix_status_t status, const char* call) {
    if (status == PMIX_SUCCESS) return;
    throw std::runtime_error(
        fmt::format("cannot gather the hosts' reports ({}: {}); --local reports on this host alone",
                    call, PMIx_Error_string(status)));
}

auto get(pmix_proc_t process, pmix_rank_t rank, const char* key) {
    process.rank = rank;
    pmix_value_t* value = nullptr;
    check(PMIx_Get(&process, key, nullptr, 0, &value), key);
    const auto release = [](pmix_value_t* held) { PMIX_VALUE_RELEASE(held); };
    return std::unique_ptr<pmix_value_t, decltype(release)>(value);
}

void exchange(const Json& own) {
    std::vector<uint8_t> bytes = Json::to_cbor(own);
    pmix_value_t value{};
    value.type = PMIX_BYTE_OBJECT;
    value.data.bo = {reinterpret_cast<char*>(bytes.data()), bytes.size()};
    check(PMIx_Put(PMIX_GLOBAL, kLookKey, &value), "put");
    check(PMIx_Commit(), "commit");
    std::array<pmix_info_t, 2> options{};
    const bool yes = true;
    PMIX_INFO_LOAD(options.data(), PMIX_COLLECT_DATA, &yes, PMIX_BOOL);
    PMIX_INFO_LOAD(&options[1], PMIX_TIMEOUT, &kFenceSeconds, PMIX_INT);
    check(PMIx_Fence(nullptr, 0, options.data(), options.size()), "fence");
}

}  // namespace

bool has_launcher() { return std::getenv("PMIX_NAMESPACE") != nullptr; }

// Through PMIx, because launchers cut long lines of output up and mix them.
Json gather(const std::function<Json()>& look) {
    pmix_proc_t self{};
    check(PMIx_Init(&self, nullptr, 0), "init");
    // Waits on different hosts make a deadlock only if they are seen at the same time.
    check(PMIx_Fence(nullptr, 0, nullptr, 0), "fence");
    exchange(get(self, self.rank, PMIX_LOCAL_RANK)->data.uint16 == 0 ? look() : Json());
    Json hosts;
    if (self.rank == 0) {
        const uint32_t size = get(self, PMIX_RANK_WILDCARD, PMIX_JOB_SIZE)->data.uint32;
        for (uint32_t rank = 0; rank < size; ++rank) {
            const auto value = get(self, rank, kLookKey);
            const pmix_byte_object_t& bytes = value->data.bo;
            Json host = Json::from_cbor(bytes.bytes, bytes.bytes + bytes.size);
            if (!host.is_null()) hosts.push_back(std::move(host));
        }
    }
    // A launcher may fetch a value from its owner only when it is asked for.
    check(PMIx_Fence(nullptr, 0, nullptr, 0), "fence");
    PMIx_Finalize(nullptr, 0);
    return hosts;
}

}  // namespace openib::top
