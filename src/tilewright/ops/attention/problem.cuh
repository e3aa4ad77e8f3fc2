// What an attention kernel is told about its call. `Problem` in problem.py mirrors this.
#pragma once
#include <tilewright/fragment.cuh>
#include <tilewright/numeric.cuh>
#include <tilewright/tensor_view.cuh>

namespace tw::attention {

struct Problem {
  float* lse;  // (batch, heads, queries), or null
  int batch, heads, queries, keys;
  int group;         // query heads for each head of K and V
  float scale_log2;  // the softmax scale times log2(e); positive

  TW_DEVICE void store_lse(Position at, float value) const {
    if (lse && at.row < queries) lse[(i64(at.batch) * heads + at.head) * queries + at.row] = value;
  }
};

}  // namespace tw::attention
