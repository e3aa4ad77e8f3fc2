// How CUDA kernels address a (batch, sequence, heads, dim) tensor, whatever its strides.
#pragma once
#include <tilewright/base.cuh>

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

}  // namespace tw
