// The wgmma instruction, for every width. It names each accumulator register, and PTX has no loops; hence the lists.
#pragma once
#include <tilewright/detail/fragment.cuh>
#include <tilewright/detail/numeric.cuh>

namespace tw::wgmma::detail {

// A place in a tile. The low word has it in units of 16 bytes, and the bytes between panels. The high word has the
// swizzle and the bytes between groups of eight rows.
template <u32 HIGH>
struct Descriptor {
  u32 low;

  TW_DEVICE Descriptor operator+(u32 bytes) const { return {low + bytes / 16}; }
};

// Whether the depth runs down the rows of each operand in shared memory. FP8 has no such flags.
template <bool... DOWN>
struct Flags;
template <>
struct Flags<> {
  static constexpr char PTX[] = "";
};
template <bool B>
struct Flags<B> {
  static constexpr char PTX[] = {',', '0' + B, 0};
};
template <bool A, bool B>
struct Flags<A, B> {
  static constexpr char PTX[] = {',', '0' + A, ',', '0' + B, 0};
};

// clang-format off
template <class T> struct DepthAndType { static constexpr char PTX[] = "k16.f32.f16"; };
template <> struct DepthAndType<BFloat16> { static constexpr char PTX[] = "k16.f32.bf16"; };
template <> struct DepthAndType<Float8> { static constexpr char PTX[] = "k32.f32.e4m3"; };
template <> struct DepthAndType<Float8E5M2> { static constexpr char PTX[] = "k32.f32.e5m2"; };

#define TW_NAMES(i, j, k, l) ", %" #i ", %" #j ", %" #k ", %" #l
#define TW_OPERANDS(i, j, k, l) , "+f"(d.values[i]), "+f"(d.values[j]), "+f"(d.values[k]), "+f"(d.values[l])
#define TW_SUMS_8(X)  // the first four have no comma before them
#define TW_SUMS_16(X) TW_SUMS_8(X) X(4, 5, 6, 7)
#define TW_SUMS_24(X) TW_SUMS_16(X) X(8, 9, 10, 11)
#define TW_SUMS_32(X) TW_SUMS_24(X) X(12, 13, 14, 15)
#define TW_SUMS_40(X) TW_SUMS_32(X) X(16, 17, 18, 19)
#define TW_SUMS_48(X) TW_SUMS_40(X) X(20, 21, 22, 23)
#define TW_SUMS_56(X) TW_SUMS_48(X) X(24, 25, 26, 27)
#define TW_SUMS_64(X) TW_SUMS_56(X) X(28, 29, 30, 31)
#define TW_SUMS_72(X) TW_SUMS_64(X) X(32, 33, 34, 35)
#define TW_SUMS_80(X) TW_SUMS_72(X) X(36, 37, 38, 39)
#define TW_SUMS_88(X) TW_SUMS_80(X) X(40, 41, 42, 43)
#define TW_SUMS_96(X) TW_SUMS_88(X) X(44, 45, 46, 47)
#define TW_SUMS_104(X) TW_SUMS_96(X) X(48, 49, 50, 51)
#define TW_SUMS_112(X) TW_SUMS_104(X) X(52, 53, 54, 55)
#define TW_SUMS_120(X) TW_SUMS_112(X) X(56, 57, 58, 59)
#define TW_SUMS_128(X) TW_SUMS_120(X) X(60, 61, 62, 63)
#define TW_SUMS_136(X) TW_SUMS_128(X) X(64, 65, 66, 67)
#define TW_SUMS_144(X) TW_SUMS_136(X) X(68, 69, 70, 71)
#define TW_SUMS_152(X) TW_SUMS_144(X) X(72, 73, 74, 75)
#define TW_SUMS_160(X) TW_SUMS_152(X) X(76, 77, 78, 79)
#define TW_SUMS_168(X) TW_SUMS_160(X) X(80, 81, 82, 83)
#define TW_SUMS_176(X) TW_SUMS_168(X) X(84, 85, 86, 87)
#define TW_SUMS_184(X) TW_SUMS_176(X) X(88, 89, 90, 91)
#define TW_SUMS_192(X) TW_SUMS_184(X) X(92, 93, 94, 95)
#define TW_SUMS_200(X) TW_SUMS_192(X) X(96, 97, 98, 99)
#define TW_SUMS_208(X) TW_SUMS_200(X) X(100, 101, 102, 103)
#define TW_SUMS_216(X) TW_SUMS_208(X) X(104, 105, 106, 107)
#define TW_SUMS_224(X) TW_SUMS_216(X) X(108, 109, 110, 111)
#define TW_SUMS_232(X) TW_SUMS_224(X) X(112, 113, 114, 115)
#define TW_SUMS_240(X) TW_SUMS_232(X) X(116, 117, 118, 119)
#define TW_SUMS_248(X) TW_SUMS_240(X) X(120, 121, 122, 123)
#define TW_SUMS_256(X) TW_SUMS_248(X) X(124, 125, 126, 127)

#define TW_WGMMA(N, A_OPERAND, ADD, B_LOW, B_HIGH, A_TYPE, B_TYPE, FLAGS)                                              \
  ".reg .pred p; .reg .b64 b; setp.ne.u32 p, %" #ADD ", 0; mov.b64 b, {%" #B_LOW ", %" #B_HIGH "};"                    \
  "wgmma.mma_async.sync.aligned.m64n" #N "%" #A_TYPE ".%" #B_TYPE                                                      \
  " {%0, %1, %2, %3" TW_SUMS_##N(TW_NAMES) "}, " A_OPERAND ", b, p, 1, 1%" #FLAGS ";}"                                 \
  : "+f"(d.values[0]), "+f"(d.values[1]), "+f"(d.values[2]), "+f"(d.values[3]) TW_SUMS_##N(TW_OPERANDS)                \
  : "r"(u32(accumulate)), "r"(b.low), "n"(HIGH), "C"(DepthAndType<A>::PTX), "C"(B::PTX), "C"(Flags::PTX)

// d = a b + (accumulate ? d : 0), 32 bytes deep, with `a` in shared memory or in registers.
// The capitals after N are the numbers of the operands that follow the accumulator's.
#define TW_DEFINE_WGMMA(N, ADD, B_LOW, B_HIGH, A_TYPE, B_TYPE, FLAGS, A0, A1, A2, A3)                                  \
  template <class A, class B, class Flags, u32 A_HIGH, u32 HIGH>                                                       \
  TW_DEVICE void issue(Accumulator<N>& d, Descriptor<A_HIGH> a, Descriptor<HIGH> b, bool accumulate) {                 \
    asm volatile("{.reg .b64 a; mov.b64 a, {%" #A0 ", %" #A1 "};"                                                      \
                 TW_WGMMA(N, "a", ADD, B_LOW, B_HIGH, A_TYPE, B_TYPE, FLAGS), "r"(a.low), "n"(A_HIGH));                \
  }                                                                                                                    \
  template <class A, class B, class Flags, u32 HIGH>                                                                   \
  TW_DEVICE void issue(Accumulator<N>& d, const Slice& a, Descriptor<HIGH> b, bool accumulate) {                       \
    asm volatile("{" TW_WGMMA(N, "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}", ADD, B_LOW, B_HIGH, A_TYPE, B_TYPE, FLAGS),\
                 "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]));                                  \
  }
TW_DEFINE_WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13)
TW_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17)
TW_DEFINE_WGMMA(24, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21)
TW_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25)
TW_DEFINE_WGMMA(40, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29)
TW_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33)
TW_DEFINE_WGMMA(56, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37)
TW_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41)
TW_DEFINE_WGMMA(72, 36, 37, 38, 39, 40, 41, 42, 43, 44, 45)
TW_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47, 48, 49)
TW_DEFINE_WGMMA(88, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53)
TW_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57)
TW_DEFINE_WGMMA(104, 52, 53, 54, 55, 56, 57, 58, 59, 60, 61)
TW_DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63, 64, 65)
TW_DEFINE_WGMMA(120, 60, 61, 62, 63, 64, 65, 66, 67, 68, 69)
TW_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71, 72, 73)
TW_DEFINE_WGMMA(136, 68, 69, 70, 71, 72, 73, 74, 75, 76, 77)
TW_DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79, 80, 81)
TW_DEFINE_WGMMA(152, 76, 77, 78, 79, 80, 81, 82, 83, 84, 85)
TW_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87, 88, 89)
TW_DEFINE_WGMMA(168, 84, 85, 86, 87, 88, 89, 90, 91, 92, 93)
TW_DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95, 96, 97)
TW_DEFINE_WGMMA(184, 92, 93, 94, 95, 96, 97, 98, 99, 100, 101)
TW_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103, 104, 105)
TW_DEFINE_WGMMA(200, 100, 101, 102, 103, 104, 105, 106, 107, 108, 109)
TW_DEFINE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111, 112, 113)
TW_DEFINE_WGMMA(216, 108, 109, 110, 111, 112, 113, 114, 115, 116, 117)
TW_DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119, 120, 121)
TW_DEFINE_WGMMA(232, 116, 117, 118, 119, 120, 121, 122, 123, 124, 125)
TW_DEFINE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127, 128, 129)
TW_DEFINE_WGMMA(248, 124, 125, 126, 127, 128, 129, 130, 131, 132, 133)
TW_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135, 136, 137)
// clang-format on

}  // namespace tw::wgmma::detail
