#pragma once

#include <cstddef>

namespace openib {

inline constexpr size_t kHugePage = size_t{2} << 20;

// Zeroed, private pages. Whole multiples of kHugePage lie on transparent huge pages if the system
// gives them, which spares the processor and the adapter most of their translations.
class Pages {
public:
    // Throws std::system_error.
    explicit Pages(size_t least);
    Pages(const Pages&) = delete;
    Pages& operator=(const Pages&) = delete;
    ~Pages();

    std::byte* data() const { return data_; }
    size_t size() const { return size_; }

private:
    size_t size_;
    std::byte* data_;
};

}  // namespace openib
