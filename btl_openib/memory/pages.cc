#include "btl_openib/memory/pages.h"

#include <sys/mman.h>

#include <system_error>

#include "btl_openib/memory/registration.h"

namespace openib {
namespace {

std::byte* map_pages(size_t size) {
    void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
    return static_cast<std::byte*>(pages);
}

std::byte* map_huge_pages(size_t size) {
    std::byte* roomy = map_pages(size + kHugePage);
    const size_t before = -reinterpret_cast<uintptr_t>(roomy) % kHugePage;
    if (before != 0) munmap(roomy, before);
    munmap(roomy + before + size, kHugePage - before);
    madvise(roomy + before, size, MADV_HUGEPAGE);
    return roomy + before;
}

}  // namespace

Pages::Pages(size_t least)
    : size_((least + page_size() - 1) & ~(page_size() - 1)),
      data_(size_ % kHugePage == 0 ? map_huge_pages(size_) : map_pages(size_)) {}

Pages::~Pages() { munmap(data_, size_); }

}  // namespace openib
