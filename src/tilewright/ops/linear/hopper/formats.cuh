// Unpacks quantized weights into the fragments that `wgmma` takes from registers, two halves to an instruction.
#pragma once
#include "problem.cuh"

namespace tw::linear {

constexpr bool IS_BFLOAT = Element::EXPONENT_BITS == 8;
constexpr int MANTISSA_BITS = 15 - Element::EXPONENT_BITS;
constexpr int QUAD = 4;
constexpr u32 BOTH = 0x10001;  // times a half's bits, makes a pair of it
// The half whose last bit is worth 1: set bits in its mantissa, and it has grown by their value.
constexpr u32 INTEGER_BASE = IS_BFLOAT ? 0x4300 : 0x6400;

// MXFP4's scale.
struct Exponent {
  unsigned char biased;
  TW_DEVICE float widened() const { return __uint_as_float(u32(biased) << 23); }
};
using Scale = CONFIG_SCALE;

// Moved into a half's fields, a smaller float's bits mean too little by the difference of the two biases. float16 would
// lose small scales, so there the factor for FP8 goes into the scale.
constexpr float MXFP4_FACTOR = IS_BFLOAT ? 0x1p126f : 0x1p14f;
constexpr float FP8_FACTOR = IS_BFLOAT ? 0x1p120f : 0x1p8f;
constexpr float SCALE_FACTOR = FORMAT == Format::FP8 && !IS_BFLOAT ? FP8_FACTOR : 1.f;

// The scale and the zero point of some weights of one row, as they lie in memory.
struct Group {
  u32 scale, zero;  // each in a register of its own, so that nothing has to wait for the loads to pack them

  TW_DEVICE float widened() const { return reinterpret_cast<const Scale&>(scale).widened(); }

  static TW_DEVICE const CONFIG_SCALE_BITS* scale_at(const Problem& problem, Features features, int r, int group) {
    const u32 row = features.readable<BLOCK_ROWS>(r, problem);
    return static_cast<const CONFIG_SCALE_BITS*>(problem.scales) + (row * GROUPS + min(group, GROUPS - 1));
  }
  static TW_DEVICE const unsigned char* zero_at(const Problem& problem, Features features, int r, int group) {
    return problem.zeros + (features.readable(r, problem) * GROUPS + min(group, GROUPS - 1));
  }
  static TW_DEVICE Group load(const Problem& problem, Features features, int r, int group) {
    return {*scale_at(problem, features, r, group), ZEROS ? *zero_at(problem, features, r, group) : 8u};
  }
};

// The same, ready to apply. A scale of another type than x's is the sum of two halves, so that it loses no digits.
struct Scaling {
  static constexpr bool IN_TWO = sizeof(Scale) == 4 || (sizeof(Scale) == 2 && !CONFIG_SCALE_IS_ELEMENT);
  u32 high, low, zero;

  static TW_DEVICE Scaling of(Group group) {
    const float scale = group.widened() * SCALE_FACTOR;
    const float rest = scale - Element::rounded(scale).widened();
    return {Element::pack(scale, scale), Element::pack(rest, rest), (INTEGER_BASE + group.zero) * BOTH};
  }

  // That of one lane of this quad.
  TW_DEVICE Scaling in_quad(int lane) const {
    const auto get = [&](u32 own) { return __shfl_sync(ALL_LANES, own, lane, QUAD); };
    return {get(high), IN_TWO ? get(low) : low, ZEROS ? get(zero) : zero};
  }

  TW_DEVICE u32 applied(u32 pair) const {
    if constexpr (GROUP == 0) return pair;
    return IN_TWO ? Element::fma(pair, high, Element::multiply(pair, low)) : Element::multiply(pair, high);
  }
};

// (word & mask) | bits, in one instruction.
TW_DEVICE u32 keep_and_set(u32 word, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// Of two neighbouring bytes.
TW_DEVICE u32 unpack_bytes(u32 bytes) {
  u32 pair;  // each with its sign extended
  asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(pair) : "r"(bytes));
  if constexpr (FORMAT == Format::INT8) {
    const u32 base = INTEGER_BASE * BOTH;
    return Element::subtract(keep_and_set(pair, 0x7f * BOTH, base), keep_and_set(pair, 0x80 * BOTH, base));
  }
  constexpr int SHIFT = MANTISSA_BITS - 3;
  pair = pair << SHIFT & (0x8000 | 0x7f << SHIFT) * BOTH;
  return IS_BFLOAT ? Element::multiply(pair, Element::pack(FP8_FACTOR, FP8_FACTOR)) : pair;
}

// Of nibbles `p` and `p + 4` of a word, which quantized.py has made neighbours. It lacks MXFP4_FACTOR.
TW_DEVICE u32 mxfp4_bits(u32 word, int p) {
  constexpr int SHIFT = MANTISSA_BITS - 1;
  // One product copies a code to two places: where its sign belongs, and where the rest of it does.
  const int offset = p % 2 * 4;
  const u32 codes = word >> p / 2 * 8 & (0xf << offset) * BOTH;
  constexpr u32 COPIES = 1 << 12 | 1 << SHIFT;
  return IS_BFLOAT ? codes * (COPIES >> offset) & (0x8000 | 7 << SHIFT) * BOTH
                   : keep_and_set(codes << 12 - offset, 0x8000 * BOTH, codes << SHIFT - offset & (7 << SHIFT) * BOTH);
}

// Of the same two.
TW_DEVICE u32 unpack_nibbles(u32 word, int p, const Scaling& scaling) {
  if constexpr (FORMAT == Format::INT4) {
    return Element::subtract(keep_and_set(word >> 4 * p, 0xf * BOTH, INTEGER_BASE * BOTH), scaling.zero);
  }
  return Element::multiply(mxfp4_bits(word, p), Element::pack(MXFP4_FACTOR, MXFP4_FACTOR));
}

// A step's 64 columns from `64 * panel` on, of the 16 rows from `first_row` on. `scaling(r, column)` is theirs.
template <class ScalingOf>
TW_DEVICE void unpack(Slice (&slices)[PANEL_SLICES], const Tile<Element, TILE_ROWS, PANEL_COLUMNS>& tile, int first_row,
                      int panel, int lane, ScalingOf scaling) {
  Slice words;  // a word of each row, for each run of 32 columns
  if constexpr (BITS == 4) words.load(tile.slice_address(first_row, panel, lane));
#pragma unroll
  for (int slice = 0; slice < PANEL_SLICES; ++slice) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int r = i % ROWS_PER_LANE;
      const Scaling own = scaling(r, panel * PANEL_COLUMNS + slice * SLICE_COLUMNS);
      if constexpr (BITS == 4) {
        slices[slice].pairs[i] =
            own.applied(unpack_nibbles(words.pairs[slice / 2 * 2 + r], slice % 2 * 2 + i / 2, own));
      } else {
        const int chunk = (panel * PANEL_SLICES + slice) ^ lane / 4;
        const int place = (first_row + Accumulator<8>::row(lane, r)) * PANEL_ROW_BYTES + chunk * 16;
        const char* bytes = tile.panels[0] + place + Accumulator<8>::column(lane, i / 2 * 2);
        slices[slice].pairs[i] = own.applied(unpack_bytes(*reinterpret_cast<const unsigned short*>(bytes)));
      }
    }
  }
}

}  // namespace tw::linear
