#include "opal/mca/common/openib/compat.h"

#include <array>
#include <cstdlib>
#include <map>
#include <mutex>

#include "btl_openib/base/text.h"

namespace openib {
namespace {

Bytes copy_of(const void* data, size_t size) {
    const auto* first = static_cast<const std::byte*>(data);
    return {first, first + size};
}

}  // namespace

#if OMPI_MAJOR_VERSION == 4

// 4.1 may run on a PMIx embedded in it, or on PMI, so the store is reached through its own table
// of functions, which has a lock of its own at every thread level.

bool modex_put(const std::string& key, ByteView value) {
    int status = OPAL_SUCCESS;
    OPAL_MODEX_SEND_STRING(status, OPAL_PMIX_GLOBAL, const_cast<char*>(key.c_str()),
                           const_cast<std::byte*>(value.data()), value.size());
    return status == OPAL_SUCCESS;
}

// Without sessions a key never changes, so there is nothing to refresh.
std::optional<Bytes> modex_get(ProcessName process, const std::string& key, int wait_seconds,
                               ModexCache /*cache*/) {
    opal_value_t* patience = OBJ_NEW(opal_value_t);
    if (wait_seconds == 0) {
        patience->key = strdup(OPAL_PMIX_IMMEDIATE);
        patience->type = OPAL_BOOL;
        patience->data.flag = true;
    } else {
        patience->key = strdup(OPAL_PMIX_TIMEOUT);
        patience->type = OPAL_INT;
        patience->data.integer = wait_seconds;
    }
    opal_list_t options;
    OBJ_CONSTRUCT(&options, opal_list_t);
    opal_list_append(&options, &patience->super);

    const opal_process_name_t name = to_opal_name(process);
    opal_value_t* value = nullptr;
    const int status = opal_pmix.get(&name, key.c_str(), &options, &value);
    OPAL_LIST_DESTRUCT(&options);
    if (status != OPAL_SUCCESS || value == nullptr) return std::nullopt;
    std::optional<Bytes> result;
    if (value->type == OPAL_BYTE_OBJECT) {
        result = copy_of(value->data.bo.bytes, value->data.bo.size);
    } else if (value->type == OPAL_STRING && value->data.string != nullptr) {
        result = copy_of(value->data.string, strlen(value->data.string));
    }
    OBJ_RELEASE(value);
    return result;
}

uint32_t own_job_size() {
    const opal_process_name_t job{OPAL_PROC_MY_NAME.jobid, OPAL_VPID_WILDCARD};
    opal_value_t* value = nullptr;
    if (opal_pmix.get(&job, OPAL_PMIX_JOB_SIZE, nullptr, &value) != OPAL_SUCCESS) return 1;
    const uint32_t size = value->data.uint32;
    OBJ_RELEASE(value);
    return size;
}

std::string host_name_of(const opal_proc_t* process) {
    return printable(opal_get_proc_hostname(process));
}

unsigned instance_number() { return 0; }

void close_before_launcher(void (* /*close*/)(void*)) {}

#else

// Open MPI's list of jobs has a job before that job can contact us. But it is emptied before the
// engine closes, so we keep what it has told us.
std::optional<pmix_proc_t> to_pmix_name(ProcessName process) {
    static std::mutex mutex;
    static auto& jobs = *new std::map<uint32_t, pmix_proc_t>;  // the engine can outlive exit()
    pmix_proc_t name = opal_process_info.myprocid;
    if (process.job != OPAL_PROC_MY_NAME.jobid) {
        const std::lock_guard hold(mutex);
        if (const auto known = jobs.find(process.job); known != jobs.end()) {
            name = known->second;
        } else if (opal_pmix_convert_jobid(name.nspace, process.job) == OPAL_SUCCESS) {
            jobs.emplace(process.job, name);
        } else {
            return std::nullopt;
        }
    }
    name.rank = process.rank;
    return name;
}

bool modex_put(const std::string& key, ByteView value) {
    pmix_value_t object{};
    object.type = PMIX_BYTE_OBJECT;
    object.data.bo = {reinterpret_cast<char*>(const_cast<std::byte*>(value.data())), value.size()};
    return PMIx_Put(PMIX_GLOBAL, key.c_str(), &object) == PMIX_SUCCESS;
}

std::optional<Bytes> modex_get(ProcessName process, const std::string& key, int wait_seconds,
                               ModexCache cache) {
    const std::optional<pmix_proc_t> owner = to_pmix_name(process);
    if (!owner) return std::nullopt;

    const bool yes = true;
    std::array<pmix_info_t, 2> options{};
    auto& [patience, refresh] = options;
    PMIx_Info_load(&refresh, PMIX_GET_REFRESH_CACHE, &yes, PMIX_BOOL);
    if (wait_seconds == 0) {
        PMIx_Info_load(&patience, PMIX_IMMEDIATE, &yes, PMIX_BOOL);
    } else {
        PMIx_Info_load(&patience, PMIX_TIMEOUT, &wait_seconds, PMIX_INT);
    }
    pmix_value_t* value = nullptr;
    const pmix_status_t status = PMIx_Get(&*owner, key.c_str(), options.data(),
                                          cache == ModexCache::kRefresh ? 2 : 1, &value);
    if (status != PMIX_SUCCESS || value == nullptr) return std::nullopt;
    std::optional<Bytes> result;
    if (value->type == PMIX_BYTE_OBJECT) {
        result = copy_of(value->data.bo.bytes, value->data.bo.size);
    } else if (value->type == PMIX_STRING && value->data.string != nullptr) {
        result = copy_of(value->data.string, strlen(value->data.string));
    }
    PMIX_VALUE_RELEASE(value);
    return result;
}

uint32_t own_job_size() { return opal_process_info.num_procs; }

std::string host_name_of(const opal_proc_t* process) {
    char* owned = opal_get_proc_hostname(process);
    std::string name = printable(owned);
    free(owned);
    return name;
}

unsigned instance_number() {
    static unsigned finalized = 0;
    static bool watching = false;
    if (!watching) {
        watching = true;
        const auto count = [](void* /*unused*/) {
            ++finalized;
            watching = false;
        };
        opal_finalize_append_cleanup(count, "openib", nullptr);
    }
    return finalized;
}

void close_before_launcher(void (*close)(void*)) {
    opal_finalize_append_cleanup(close, "openib", nullptr);
}

#endif

}  // namespace openib
