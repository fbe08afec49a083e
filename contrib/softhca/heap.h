// One context's share of the segment. Used under the context's mutex, never under `inbound`.
#pragma once

#include <bit>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "contrib/softhca/fabric.h"

namespace softhca {

class Heap {
public:
    template <class T>
    struct Return {
        Heap* heap = nullptr;
        size_t size = 0;
        void operator()(T* block) const {
            std::destroy_at(block);
            heap->free_[size].push_back(block);
        }
    };
    template <class T>
    using Owned = std::unique_ptr<T, Return<T>>;

    Heap(Fabric& fabric, const Node& owner) : fabric_(fabric), owner_(owner) {}

    template <class T, class... Arguments>
    Owned<T> make(const Arguments&... arguments) {
        Owned<T> block = reserve<T>(1);
        new (block.get()) T(arguments...);
        return block;
    }

    // Not initialised, and so not touched.
    template <class T>
    Owned<T> reserve(size_t count) {
        const size_t size = std::bit_ceil(std::max<size_t>(count * sizeof(T), 64));
        return {static_cast<T*>(take(size)), {this, size}};
    }

private:
    void* take(size_t size) {
        std::vector<void*>& blocks = free_[size];
        if (!blocks.empty()) {
            void* block = blocks.back();
            blocks.pop_back();
            return block;
        }
        if (size >= Fabric::kChunkBytes) {
            return fabric_.take_chunks(owner_, size / Fabric::kChunkBytes);
        }
        if (size > left_) {
            next_ = static_cast<char*>(fabric_.take_chunks(owner_, 1));
            left_ = Fabric::kChunkBytes;
        }
        left_ -= size;
        return std::exchange(next_, next_ + size);
    }

    Fabric& fabric_;
    const Node& owner_;
    std::map<size_t, std::vector<void*>> free_;
    char* next_ = nullptr;
    size_t left_ = 0;
};

}  // namespace softhca
