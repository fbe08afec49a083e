#include "opal/mca/common/openib/pmix_directory.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <memory>

#include "btl_openib/base/error.h"
#include "btl_openib/base/text.h"
#include "opal/mca/common/openib/compat.h"
#include "opal/mca/common/openib/patches/launcher_events.h"

namespace openib {
namespace {

// The ranks of a job start each instance of Open MPI together, so among them a key numbered by the
// instance can never yield an older card. Other jobs do not know the number and use this one.
const char* const kLatestCardKey = "openib.card";

// For a card that has to come from its owner's host.
constexpr int kRemoteCardWaitSeconds = 20;
// The engine asks again.
constexpr int kNewCardWaitSeconds = 2;

bool is_on_this_host(ProcessName process) {
    const auto list = modex_get({process.job, OPAL_VPID_WILDCARD}, PMIX_LOCAL_PEERS, 0);
    if (!list) return false;
    const auto ranks = split_list({reinterpret_cast<const char*>(list->data()), list->size()});
    return std::find(ranks.begin(), ranks.end(), std::to_string(process.rank)) != ranks.end();
}

// PMIx reads a request's arguments until it calls back.
struct Request {
    explicit Request(const std::string& name) : key("openib." + name) {
        const pmix_data_range_t session = PMIX_RANGE_SESSION;  // reaches a shared name server
        add(PMIX_RANGE, &session, PMIX_DATA_RANGE);
    }
    Request(const Request&) = delete;
    Request& operator=(const Request&) = delete;
    ~Request() {
        for (pmix_info_t& item : info) PMIX_INFO_DESTRUCT(&item);
    }

    void add(const char* name, const void* value, pmix_data_type_t type) {
        pmix_info_t* item = &info.at(info_count++);
        PMIX_INFO_LOAD(item, name, value, type);
    }

    std::string key;
    std::array<char*, 2> keys{key.data(), nullptr};
    std::array<pmix_info_t, 3> info{};
    size_t info_count = 0;
    std::function<void(std::vector<Bytes>)> arrived;
};

void on_published(pmix_status_t /*status*/, void* request) {
    delete static_cast<Request*>(request);
}

void look_up(std::unique_ptr<Request> request);

void on_looked_up(pmix_status_t status, pmix_pdata_t* found, size_t count, void* context) {
    std::unique_ptr<Request> request(static_cast<Request*>(context));
    if (status == PMIX_ERR_TIMEOUT) return look_up(std::move(request));
    if (status != PMIX_SUCCESS) return request->arrived({});
    std::vector<Bytes> values;
    for (const pmix_pdata_t& item : std::span(found, count)) {
        if (item.value.type != PMIX_BYTE_OBJECT) continue;
        const auto* first = reinterpret_cast<const std::byte*>(item.value.data.bo.bytes);
        values.emplace_back(first, first + item.value.data.bo.size);
    }
    request->arrived(std::move(values));
}

void look_up(std::unique_ptr<Request> request) {
    Request* pending = request.release();
    if (PMIx_Lookup_nb(pending->keys.data(), pending->info.data(), pending->info_count,
                       on_looked_up, pending) != PMIX_SUCCESS) {
        std::unique_ptr<Request>(pending)->arrived({});
    }
}

}  // namespace

bool runs_on_slurm_pmix() {
    const char* job = getenv("PMIX_NAMESPACE");
    return job != nullptr && std::string_view(job).starts_with("slurm.pmix.");
}

bool name_service_is_available() { return PMIx_Initialized() != 0 && !runs_on_slurm_pmix(); }

PmixDirectory::PmixDirectory()
    : self_(to_process_name(OPAL_PROC_MY_NAME)),
      job_size_(own_job_size()),
      local_size_(opal_process_info.num_local_peers + 1),
      own_job_key_(fmt::format("{}.{}", kLatestCardKey, instance_number())),
      fence_holds_(instance_number() == 0),
      cards_are_collected_(kHostHoldsCollectedData && opal_pmix_collect_all_data &&
                           !opal_pmix_base_async_modex) {
    if (job_size_ > 1) start_receiving();
}

// A job of one rank waits until it meets another job: before that it may have no launcher to tell.
void PmixDirectory::start_receiving() {
    if constexpr (patches::kPostsAsEvents) {
        if (name_service_is_available()) std::call_once(receiving_, patches::receive_events);
    }
}

void PmixDirectory::publish_card(ByteView card) {
    if (!modex_put(own_job_key_, card) || !modex_put(kLatestCardKey, card)) {
        throw Error("the launcher refused this process's address card (PMIx put failed)");
    }
}

std::optional<Bytes> PmixDirectory::fetch_card(ProcessName process) {
    const bool own_job = process.job == self_.job;
    if (!own_job) start_receiving();
    const std::string key = own_job ? own_job_key_ : kLatestCardKey;
    if (auto card = modex_get(process, key, 0)) return card;
    // Asked to wait, the server would wait in full for a card that was never published.
    const bool would_be_here =
        own_job ? fence_holds_ && (cards_are_collected_ || is_on_this_host(process))
                : is_on_this_host(process);
    if (would_be_here) return std::nullopt;
    if (auto card = modex_get(process, key, kRemoteCardWaitSeconds)) return card;
    return own_job && !fence_holds_ ? fetch_newest_card(process) : std::nullopt;
}

std::optional<Bytes> PmixDirectory::fetch_newest_card(ProcessName process) {
    return modex_get(process, kLatestCardKey, kNewCardWaitSeconds, ModexCache::kRefresh);
}

// A failure here shows as a handshake that times out, which names the peer.
void PmixDirectory::post(ProcessName to, const std::string& key, ByteView value) {
    if constexpr (patches::kPostsAsEvents) return patches::post_event(to, value);
    auto* request = new Request(key);
    const pmix_byte_object_t object{reinterpret_cast<char*>(const_cast<std::byte*>(value.data())),
                                    value.size()};
    const pmix_persistence_t until_read = PMIX_PERSIST_FIRST_READ;
    request->add(request->key.c_str(), &object, PMIX_BYTE_OBJECT);
    request->add(PMIX_PERSISTENCE, &until_read, PMIX_PERSIST);
    if (PMIx_Publish_nb(request->info.data(), request->info_count, on_published, request) !=
        PMIX_SUCCESS) {
        delete request;
    }
}

void PmixDirectory::await(const std::string& key, std::function<void(std::vector<Bytes>)> arrived) {
    if constexpr (patches::kPostsAsEvents) return patches::await_events(std::move(arrived));
    auto request = std::make_unique<Request>(key);
    const bool yes = true;
    request->add(PMIX_WAIT, &yes, PMIX_BOOL);
    request->arrived = std::move(arrived);
    look_up(std::move(request));
}

}  // namespace openib
