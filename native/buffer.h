// Working memory that only grows.
#pragma once

#include <cstddef>
#include <memory>
#include <new>

namespace unspool {

// Aligned to a cache line and not initialised. Growing loses the contents, so it is sized while a graph is planned,
// and its address is read only when the graph runs.
class Buffer {
  public:
    void reserve(size_t bytes) {
        if (bytes <= size_) return;
        data_.reset(static_cast<char*>(operator new(bytes, ALIGNMENT)));
        size_ = bytes;
    }
    char* data() const { return data_.get(); }

  private:
    static constexpr std::align_val_t ALIGNMENT{64};
    struct Free {
        void operator()(char* data) const { operator delete(data, ALIGNMENT); }
    };
    std::unique_ptr<char, Free> data_;
    size_t size_ = 0;
};

}  // namespace unspool
