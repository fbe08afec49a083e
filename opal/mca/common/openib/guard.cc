#include "opal/mca/common/openib/guard.h"

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <cstdio>
#include <vector>

#include "opal/mca/common/openib/compat.h"

namespace openib {
namespace {

struct Structure {
    const char* name;
    size_t size;
};

// Open MPI records the size of each in its class object, NAME_class. A debug build enlarges all of
// them, and fault tolerance and release 5.0.7 the communicator.
#define OPENIB_STRUCTURE(type) (Structure{#type, sizeof(type)})
constexpr std::array kStructures{
    OPENIB_STRUCTURE(opal_object_t),
    OPENIB_STRUCTURE(opal_list_t),
    OPENIB_STRUCTURE(opal_mutex_t),
    OPENIB_STRUCTURE(opal_free_list_item_t),
    OPENIB_STRUCTURE(opal_proc_t),
    OPENIB_STRUCTURE(opal_datatype_t),
    OPENIB_STRUCTURE(opal_convertor_t),
    OPENIB_STRUCTURE(mca_btl_base_descriptor_t),
    OPENIB_STRUCTURE(mca_bml_base_endpoint_t),
    OPENIB_STRUCTURE(ompi_communicator_t),
    OPENIB_STRUCTURE(ompi_datatype_t),
    OPENIB_STRUCTURE(ompi_group_t),
    OPENIB_STRUCTURE(ompi_message_t),
    OPENIB_STRUCTURE(ompi_proc_t),
    OPENIB_STRUCTURE(ompi_request_t),
    OPENIB_STRUCTURE(ompi_win_t),
};
#undef OPENIB_STRUCTURE

// The library that defines the MPI functions, with those that it depends on. A language run-time
// may have loaded it outside the global scope, and a packager may have renamed it.
class MpiLibrary {
public:
    MpiLibrary() {
        std::vector<std::string> paths;
        dl_iterate_phdr(
            [](dl_phdr_info* object, size_t /*size*/, void* all) {
                static_cast<std::vector<std::string>*>(all)->emplace_back(object->dlpi_name);
                return 0;
            },
            &paths);
        for (const std::string& path : paths) {
            handle_ = dlopen(path.empty() ? nullptr : path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
            if (handle_ == nullptr) continue;
            if (find("PMPI_Get_library_version") != nullptr) return;
            dlclose(std::exchange(handle_, nullptr));
        }
    }
    MpiLibrary(const MpiLibrary&) = delete;
    MpiLibrary& operator=(const MpiLibrary&) = delete;
    ~MpiLibrary() {
        if (loaded()) dlclose(handle_);
    }

    bool loaded() const { return handle_ != nullptr; }
    void* find(const std::string& name) const { return dlsym(handle_, name.c_str()); }

private:
    void* handle_ = nullptr;
};

struct Release {
    int major = 0;
    int minor = 0;
    int patch = 0;

    std::string text() const {
        return "Open MPI " + std::to_string(major) + "." + std::to_string(minor) + "." +
               std::to_string(patch);
    }
};

// Unlike opal_version_string, a packager cannot replace this text.
Release running_release(const MpiLibrary& library) {
    std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
    int length = 0;
    reinterpret_cast<decltype(&PMPI_Get_library_version)>(library.find("PMPI_Get_library_version"))(
        text.data(), &length);
    Release release;
    sscanf(text.data(), "Open MPI v%3d.%3d.%3d", &release.major, &release.minor, &release.patch);
    return release;
}

}  // namespace

bool process_has_mpi() { return MpiLibrary().loaded(); }

std::optional<std::string> find_mismatch() {
    const MpiLibrary library;
    const Release built{OMPI_MAJOR_VERSION, OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION};
    const Release running = running_release(library);
    const std::string both = "was built for " + built.text() + ", but this is " + running.text();
    if (running.major != built.major || running.minor != built.minor) return both;

    // CUDA adds fields to the BTL's module, which has no class.
    const auto* cuda = static_cast<bool*>(library.find("opal_built_with_cuda_support"));
    if (cuda != nullptr && *cuda != (OPAL_CUDA_SUPPORT != 0)) {
        return both + (*cuda ? " with" : " without") + " CUDA support";
    }
    for (const auto& [name, size] : kStructures) {
        const auto* theirs = static_cast<opal_class_t*>(library.find(std::string(name) + "_class"));
        if (theirs == nullptr) return both + " without " + name;
        if (theirs->cls_sizeof == size) continue;
        return both + " whose " + name + " has " + std::to_string(theirs->cls_sizeof) +
               " bytes, not " + std::to_string(size) +
               " (another release, or other configure options such as debugging or fault "
               "tolerance)";
    }
    return std::nullopt;
}

}  // namespace openib
