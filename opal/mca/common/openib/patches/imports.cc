#include "opal/mca/common/openib/patches/imports.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace openib::patches {
namespace {

uintptr_t page_start(uintptr_t address) { return address & ~uintptr_t(getpagesize() - 1); }

// One loaded program or library.
class Object {
public:
    explicit Object(const dl_phdr_info& info)
        : base_(info.dlpi_addr), segments_(info.dlpi_phdr, info.dlpi_phnum) {}

    // False if the word is not this object's, or cannot be made writable.
    bool write(uintptr_t& word, uintptr_t value) const {
        const auto address = reinterpret_cast<uintptr_t>(&word);
        const auto protection = protection_at(address);
        auto* page = reinterpret_cast<void*>(page_start(address));
        if (!protection || mprotect(page, getpagesize(), *protection | PROT_WRITE) != 0)
            return false;
        std::atomic_ref(word).store(value);
        mprotect(page, getpagesize(), *protection);
        return true;
    }

    bool redirect(std::string_view name, uintptr_t original, uintptr_t replacement) const {
        const auto* symbols = table<Elf64_Sym>(DT_SYMTAB);
        const char* names = table<char>(DT_STRTAB);
        bool all = true;
        for (const auto& [place, size] :
             {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
            for (const Elf64_Rela& relocation :
                 std::span(table<Elf64_Rela>(place), entry(size) / sizeof(Elf64_Rela))) {
                const size_t symbol = ELF64_R_SYM(relocation.r_info);
                if (symbol == 0 || names + symbols[symbol].st_name != name) continue;
                // A call's slot holds the address of a stub until it is first used.
                auto& slot = *reinterpret_cast<uintptr_t*>(base_ + relocation.r_offset);
                if (place == DT_JMPREL || slot == original) all = write(slot, replacement) && all;
            }
        }
        return all;
    }

private:
    std::optional<int> protection_at(uintptr_t address) const {
        std::optional<int> protection;
        for (const Elf64_Phdr& segment : segments_) {
            const uintptr_t begin = base_ + segment.p_vaddr;
            const uintptr_t end = begin + segment.p_memsz;
            if (segment.p_type == PT_GNU_RELRO && page_start(begin) <= address &&
                address < page_start(end))
                return PROT_READ;
            if (segment.p_type == PT_LOAD && begin <= address && address < end)
                protection = PROT_READ | (segment.p_flags & PF_W ? PROT_WRITE : 0) |
                             (segment.p_flags & PF_X ? PROT_EXEC : 0);
        }
        return protection;
    }

    // Of the dynamic section; 0 if there is none.
    uintptr_t entry(int tag) const {
        for (const Elf64_Phdr& segment : segments_) {
            if (segment.p_type != PT_DYNAMIC) continue;
            for (const auto* each = reinterpret_cast<const Elf64_Dyn*>(base_ + segment.p_vaddr);
                 each->d_tag != DT_NULL; ++each) {
                if (each->d_tag == tag) return each->d_un.d_val;
            }
        }
        return 0;
    }

    // The loader adds the base to such an entry only where the section is writable.
    template <class Element>
    const Element* table(int tag) const {
        const uintptr_t address = entry(tag);
        return reinterpret_cast<const Element*>(address < base_ ? base_ + address : address);
    }

    const uintptr_t base_;
    const std::span<const Elf64_Phdr> segments_;
};

// No library is unloaded during a visit.
template <class Visit>
void for_each_object(Visit visit) {
    dl_iterate_phdr(
        [](dl_phdr_info* info, size_t /*size*/, void* context) {
            (*static_cast<Visit*>(context))(Object(*info));
            return 0;
        },
        &visit);
}

}  // namespace

bool redirect_imports(const char* name, void* original, void* replacement) {
    Dl_info definer{};
    void* found = nullptr;
    if (sizeof(void*) != sizeof(Elf64_Addr) ||
        dladdr1(original, &definer, &found, RTLD_DL_SYMENT) == 0 || !found ||
        definer.dli_saddr != original || std::string_view(definer.dli_sname) != name)
        return false;
    const auto from = reinterpret_cast<uintptr_t>(original);
    const auto to = reinterpret_cast<uintptr_t>(replacement);

    // The loader binds libraries that come later by this entry of the symbol table.
    auto& definition = reinterpret_cast<uintptr_t&>(static_cast<Elf64_Sym*>(found)->st_value);
    const uintptr_t moved = definition + (to - from);
    for_each_object([&](const Object& object) { object.write(definition, moved); });

    bool all = dlsym(RTLD_DEFAULT, name) == replacement;
    for_each_object([&](const Object& object) { all = object.redirect(name, from, to) && all; });
    return all;
}

}  // namespace openib::patches
