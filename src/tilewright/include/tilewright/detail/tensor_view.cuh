// How CUDA kernels address a (batch, sequence, heads, dim) tensor, whatever its strides.
#pragma once
#include <tilewright/detail/base.cuh>

namespace tw {

struct Position {
  int batch, row, head;
};

// By address. The last axis is contiguous. `StridedView` in tensor_view.py mirrors this.
struct StridedView {
  char* data;
  i64 batch_bytes, row_bytes, head_bytes;

  TW_DEVICE char* at(Position p) const {
    return data + p.batch * batch_bytes + p.row * row_bytes + p.head * head_bytes;
  }
};

// These two are predicated instead of branched around, so that many can be under way at once.

// Zeros unless `condition`. The kernel must not write what it reads this way.
template <class T>
TW_DEVICE T load_if(bool condition, const T* from) {
  static_assert(sizeof(T) == 2 || sizeof(T) == 4 || sizeof(T) == 8);
  union {
    u32 words[2] = {};
    T value;
  };
  if constexpr (sizeof(T) == 8) {
    asm("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.nc.v2.u32 {%0, %1}, [%2];}"
        : "+r"(words[0]), "+r"(words[1])
        : "l"(from), "r"(u32(condition)));
  } else {
    asm("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u%3 %0, [%1];}"
        : "+r"(words[0])
        : "l"(from), "r"(u32(condition)), "n"(8 * sizeof(T)));
  }
  return value;
}

TW_DEVICE void store_if(bool condition, void* to, const u32 (&words)[4]) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5};}"
               :
               : "r"(u32(condition)), "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

}  // namespace tw
