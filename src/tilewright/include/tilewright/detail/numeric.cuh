// The half-precision types and the approximate float32 instructions.
#pragma once
#include <tilewright/detail/base.cuh>

struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace tw {

// As they lie in memory. Kernels compute in float32, or on tensor cores from packed pairs.
struct Float32 {
  float value;

  TW_DEVICE float widened() const { return value; }
  static TW_DEVICE Float32 rounded(float value) { return {value}; }
  static TW_DEVICE float2 pack(float low, float high) { return {low, high}; }
};

// Arithmetic on pairs of halves. bfloat16 has it from compute capability 9.0 on.
// clang-format off
#define TW_PAIR_ARITHMETIC(TYPE)                                                \
  static TW_DEVICE u32 multiply(u32 a, u32 b) {                                 \
    asm("mul.rn." TYPE " %0, %0, %1;" : "+r"(a) : "r"(b));                      \
    return a;                                                                   \
  }                                                                             \
  static TW_DEVICE u32 subtract(u32 a, u32 b) {                                 \
    asm("sub.rn." TYPE " %0, %0, %1;" : "+r"(a) : "r"(b));                      \
    return a;                                                                   \
  }                                                                             \
  static TW_DEVICE u32 fma(u32 a, u32 b, u32 c) {                               \
    asm("fma.rn." TYPE " %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));          \
    return a;                                                                   \
  }
// clang-format on

struct Float16 {
  static constexpr char PTX[] = "f16";
  static constexpr int EXPONENT_BITS = 5;
  unsigned short bits;

  TW_DEVICE float widened() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static TW_DEVICE Float16 rounded(float value) { return {static_cast<unsigned short>(pack(value, 0.f))}; }
  static TW_DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  TW_PAIR_ARITHMETIC("f16x2")
};

struct BFloat16 {
  static constexpr char PTX[] = "bf16";
  static constexpr int EXPONENT_BITS = 8;
  unsigned short bits;

  TW_DEVICE float widened() const { return __uint_as_float(u32(bits) << 16); }
  static TW_DEVICE BFloat16 rounded(float value) { return {static_cast<unsigned short>(pack(value, 0.f))}; }
  static TW_DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  TW_PAIR_ARITHMETIC("bf16x2")
};

// e4m3. What is too large for it becomes its largest value.
struct Float8 {
  static constexpr char PTX[] = "e4m3";
  unsigned char bits;

  static TW_DEVICE Float8 rounded(float value) { return {static_cast<unsigned char>(pack(value, value))}; }
  static TW_DEVICE unsigned short pack(float low, float high) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

struct Float8E5M2 {
  static constexpr char PTX[] = "e5m2";
  unsigned char bits;

  static TW_DEVICE unsigned short pack(float low, float high) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  }
};

// `Number<T>` is the type above for one of CUDA's, and otherwise T.
// clang-format off
template <class T> struct NumberOf { using Type = T; };
template <> struct NumberOf<float> { using Type = Float32; };
template <> struct NumberOf<__half> { using Type = Float16; };
template <> struct NumberOf<__nv_bfloat16> { using Type = BFloat16; };
template <> struct NumberOf<__nv_fp8_e4m3> { using Type = Float8; };
template <> struct NumberOf<__nv_fp8_e5m2> { using Type = Float8E5M2; };
template <class T> using Number = typename NumberOf<T>::Type;

template <class T, class... Others> constexpr bool IS_AMONG = (IS_AMONG<T, Others> || ...);
template <class T, class Other> constexpr bool IS_AMONG<T, Other> = false;
template <class T> constexpr bool IS_AMONG<T, T> = true;
// clang-format on

template <class To, class From>
TW_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// The low half of a pair, or the high one.
template <class Element>
TW_DEVICE float widened(u32 pair, int half) {
  return Element{static_cast<unsigned short>(pair >> half * 16)}.widened();
}

constexpr int HALF_BYTES = 2;
constexpr float LN_2 = 0.69314718056f;
constexpr float LOG2_E = 1.44269504089f;
constexpr float LOWEST_FLOAT = -3.40282347e38f;

TW_DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

TW_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TW_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

TW_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace tw
