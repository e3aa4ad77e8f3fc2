// What the code that is emitted for a score or mask function may use, beside CUDA's own arithmetic.
#pragma once
#include <tilewright/detail/numeric.cuh>

namespace tw::attention {

// The score that a function is asked about. Both numbers count from 0 in their sequence, and may lie past its end.
struct Where {
  int batch, head, query, key;
  int shift;    // the sequence's keys less its queries
  bool is_odd;  // the key; a constant where a lane has neighbouring keys, which the compiler cannot always see
};

// A product of q and k, which reads as its scaled score. Neither rounding is fused with what follows, since every
// kernel must come to the same bits, however large the score.
struct Score {
  float product, scale;

  TW_DEVICE operator float() const { return __fmul_rn(product, scale); }
  // One instruction less for each score than `*`. It rounds differently, so it is used only inside tanh, as in softcap.
  TW_DEVICE float times(float factor) const { return __fmul_rn(product, __fmul_rn(scale, factor)); }
};

// The addresses, sizes and numbers that the functions have captured. Index it only with constants.
template <int WORDS>
struct Words {
  i64 words[WORDS ? WORDS : 1];

  TW_DEVICE i64 wide(int i) const { return words[i]; }
  TW_DEVICE int integer(int i) const { return int(words[i]); }
  TW_DEVICE float number(int i) const { return __int_as_float(integer(i)); }
  template <class T>
  TW_DEVICE T* pointer(int i) const {
    return reinterpret_cast<T*>(words[i]);
  }
};

// A negative index counts from the end, and one that is still outside becomes the last.
TW_DEVICE u32 within(int index, int size) { return min(min(u32(index), u32(index) + u32(size)), u32(size) - 1); }

// Unlike `__ldg`, the compiler takes this for a pure function, so the scores that need the same element share a load.
template <class T>
TW_DEVICE T load(const T* from) {
  union {
    u64 wide;
    u32 narrow;
    T value;
  };
  if constexpr (sizeof(T) == 8) {
    asm("ld.global.nc.u64 %0, [%1];" : "=l"(wide) : "l"(from));
  } else {
    asm("ld.global.nc.u%2 %0, [%1];" : "=r"(narrow) : "l"(from), "n"(8 * sizeof(T)));
  }
  return value;
}

// `row[at.key]`, such that a lane's neighbouring keys share a load. The row is aligned to pairs, and `size` is even.
template <class T>
TW_DEVICE T load_paired(const T* row, Where at, int size) {
  struct alignas(2 * sizeof(T)) Pair {
    T first, second;
  };
  const Pair pair = load(reinterpret_cast<const Pair*>(row) + min(u32(at.key - at.is_odd) / 2, u32(size) / 2 - 1));
  return at.is_odd ? pair.second : pair.first;
}

// A score without weight adds nothing, whatever its derivative.
TW_DEVICE void add_gradient(float* to, float term, float d_score) {
  asm volatile("{.reg .pred p; setp.neu.f32 p, %2, 0f00000000; @p red.global.add.f32 [%0], %1;}"
               :
               : "l"(to), "f"(term), "f"(d_score));
}

// The hardware's own is finer than the output's half precision, but not than the float32 log-sum-exp.
TW_DEVICE float tanh_of(float x) { return CONFIG_EXACT ? tanhf(x) : fast_tanh(x); }

}  // namespace tw::attention
