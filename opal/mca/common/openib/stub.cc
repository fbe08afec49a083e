#include "opal/mca/common/openib/stub.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string_view>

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
    std::array<char, HOST_NAME_MAX + 1> host{};
    gethostname(host.data(), host.size() - 1);
    fprintf(stderr, "openib: %s: %s\n", host.data(), reason.c_str());
}

// A language run-time may have loaded Open MPI outside the global scope.
void* find_opal_symbol(const char* name) {
    const char* path = nullptr;
    dl_iterate_phdr(
        [](dl_phdr_info* object, size_t /*size*/, void* found) {
            if (strstr(object->dlpi_name, "open-pal.so") == nullptr) return 0;
            *static_cast<const char**>(found) = object->dlpi_name;
            return 1;
        },
        static_cast<void*>(&path));
    void* library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) return nullptr;
    void* symbol = dlsym(library, name);
    dlclose(library);
    return symbol;
}

// The running Open MPI's version, unless it is of the series that we were built for.
std::optional<std::string> foreign_version() {
    const auto* version = static_cast<const char*>(find_opal_symbol("opal_version_string"));
    if (version == nullptr) return "of an unknown version";
    int major = 0;
    int minor = 0;
    // A packager can replace the version with any text; only 4.x and older have opal_pmix.
    const bool ours = sscanf(version, "%3d.%3d", &major, &minor) == 2
                          ? major == OMPI_MAJOR_VERSION && minor == OMPI_MINOR_VERSION
                          : (find_opal_symbol("opal_pmix") != nullptr) == (OMPI_MAJOR_VERSION == 4);
    if (ours) return std::nullopt;
    return version;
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
    if (const auto running = foreign_version()) {
        refuse(stub.string() + " was built for Open MPI " + std::to_string(OMPI_MAJOR_VERSION) +
               "." + std::to_string(OMPI_MINOR_VERSION) + ", but this is Open MPI " + *running +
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
