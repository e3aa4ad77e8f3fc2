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

// Predicated instead of branched around, so that many can be under way at once.
TW_DEVICE void store_if(bool condition, void* to, const u32 (&words)[4]) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2, %3, %4, %5};}"
               :
               : "r"(u32(condition)), "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

}  // namespace tw
