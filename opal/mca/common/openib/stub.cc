#include "opal/mca/common/openib/stub.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string_view>

#include "btl_openib/base/host_name.h"
#include "btl_openib/base/text.h"
#include "opal/mca/common/openib/guard.h"

namespace openib {
namespace {

// Open MPI's own structures may have another layout here, so the launcher's variables decide.
bool first_process_on_host() {
    for (const char* variable : {"OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"}) {
        if (const char* rank = getenv(variable)) return std::string_view(rank) == "0";
    }
    return true;
}

void refuse(const std::string& reason) {
    if (!first_process_on_host()) {
        // Our failure may end the job, and the first process has yet to say why.
        sleep(1);
        return;
    }
    // glibc's fprintf may write 128 bytes at a time, and other ranks' output gets between them.
    fputs(("openib: " + own_host_name() + ": " + printable(reason) + "\n").c_str(), stderr);
}

std::filesystem::path own_file() {
    Dl_info info{};
    dladdr(reinterpret_cast<void*>(&own_file), &info);
    std::error_code error;
    const auto resolved = std::filesystem::canonical(info.dli_fname, error);
    return error ? info.dli_fname : resolved;
}

}  // namespace

void* find_entry_point(const char* name) {
    const std::filesystem::path stub = own_file();
    if (!process_has_mpi()) return nullptr;
    if (const auto mismatch = find_mismatch()) {
        refuse(stub.string() + " " + *mismatch +
               ", so it is not used. Build openib again with MPICC set to this Open MPI's mpicc.");
        return nullptr;
    }
    void* library = dlopen((stub.parent_path() / "libopenib.so").c_str(), RTLD_NOW | RTLD_LOCAL);
    void* entry_point = library != nullptr ? dlsym(library, name) : nullptr;
    if (entry_point == nullptr) {
        refuse(std::string("cannot load the transport: ") + dlerror() +
               ". libopenib.so must be beside " + stub.string() + "; install openib again.");
    }
    return entry_point;
}

}  // namespace openib
