#include "contrib/bench/perftest/exchange.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <pmix.h>

#include <cstdlib>
#include <numeric>
#include <string>

#include "contrib/bench/perftest/job.h"

namespace openib::perftest {
namespace {

// It must be the copy of PMIx that Open MPI has connected, which 4.1 may have built in under other
// names. So PMIx's macros, which call the library, cannot be used here either.
template <class Function>
Function* find_in_pmix(const std::string& name) {
    void* found = dlsym(RTLD_DEFAULT, ("OPAL_MCA_PMIX3X_" + name).c_str());
    return reinterpret_cast<Function*>(found ? found : dlsym(RTLD_DEFAULT, name.c_str()));
}
#define OPENIB_PMIX(name) find_in_pmix<decltype(name)>(#name)

bool has_pmix() {
    auto* initialized = OPENIB_PMIX(PMIx_Initialized);
    return initialized && initialized() != 0 && std::getenv("PMIX_NAMESPACE") != nullptr;
}

void insist_on(pmix_status_t status, const char* call) {
    if (status != PMIX_SUCCESS)
        fail(fmt::format("the launcher's {} failed, with PMIx status {}", call, status));
}

void fence(bool collects) {
    pmix_info_t option{};
    std::string_view(PMIX_COLLECT_DATA).copy(option.key, PMIX_MAX_KEYLEN);
    option.value.type = PMIX_BOOL;
    option.value.data.flag = collects;
    insist_on(OPENIB_PMIX(PMIx_Fence)(nullptr, 0, &option, 1), "fence");
}

// PMIx may take an empty value for none, so each has a byte more.
void put(const std::string& key, Packed bytes) {
    bytes.push_back(0);
    pmix_value_t value{};
    value.type = PMIX_BYTE_OBJECT;
    value.data.bo = {reinterpret_cast<char*>(bytes.data()), bytes.size()};
    insist_on(OPENIB_PMIX(PMIx_Put)(PMIX_GLOBAL, key.c_str(), &value), "put");
    insist_on(OPENIB_PMIX(PMIx_Commit)(), "commit");
}

Packed get(const std::string& key, int rank) {
    static auto* const pmix_get = OPENIB_PMIX(PMIx_Get);
    pmix_proc_t owner{};
    std::string_view(std::getenv("PMIX_NAMESPACE")).copy(owner.nspace, PMIX_MAX_NSLEN);
    owner.rank = rank;
    pmix_value_t* value = nullptr;
    insist_on(pmix_get(&owner, key.c_str(), nullptr, 0, &value), "get");
    Packed bytes(value->data.bo.bytes, value->data.bo.bytes + value->data.bo.size - 1);
    std::free(value->data.bo.bytes);
    std::free(value);
    return bytes;
}

std::vector<Packed> exchange_through_mpi(const Packed& own, const std::vector<int>& from) {
    rest_until_all_arrive(MPI_COMM_WORLD);
    const int size = int(own.size());
    std::vector<int> sizes(size_of(MPI_COMM_WORLD));
    MPI_Allgather(&size, 1, MPI_INT, sizes.data(), 1, MPI_INT, MPI_COMM_WORLD);
    std::vector<int> starts(sizes.size());
    std::exclusive_scan(sizes.begin(), sizes.end(), starts.begin(), 0);
    Packed all(starts.back() + sizes.back());
    MPI_Allgatherv(own.data(), size, MPI_BYTE, all.data(), sizes.data(), starts.data(), MPI_BYTE,
                   MPI_COMM_WORLD);
    std::vector<Packed> parts;
    parts.reserve(from.size());
    for (const int rank : from)
        parts.emplace_back(all.begin() + starts[rank], all.begin() + starts[rank] + sizes[rank]);
    return parts;
}

}  // namespace

void await_all_ranks() { has_pmix() ? fence(false) : rest_until_all_arrive(MPI_COMM_WORLD); }

std::vector<Packed> exchange(const Packed& own, const std::vector<int>& from) {
    if (!has_pmix()) return exchange_through_mpi(own, from);
    static int round = 0;
    const std::string key = fmt::format("openib.perftest.{}", ++round);
    put(key, own);
    fence(true);
    std::vector<Packed> parts;
    parts.reserve(from.size());
    for (const int rank : from) parts.push_back(get(key, rank));
    return parts;
}

}  // namespace openib::perftest
