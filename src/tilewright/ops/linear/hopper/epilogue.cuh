// Turns a lane's finished sums into the result. epilogue.py says what each kind does.
#pragma once
#include "formats.cuh"

namespace tw::linear {

using CacheElement = CONFIG_CACHE_ELEMENT;

// The two features that a lane has of a tile.
struct Features {
  int first, second;

  static TW_DEVICE Features of(int tile, int warp, int lane, const Problem& problem) {
    const u32 strip = tile * CONSUMER_WARPS + warp;
    const u32 span = THEN == Then::SWIGLU || THEN == Then::ROTATION ? problem.span : 1;
    const int first = (strip / span * 2 * span + strip % span) * 8 + lane / 4;
    return {first, first + int(span) * 8};
  }

  TW_DEVICE int operator[](int r) const { return r ? second : first; }
};

// Nothing else can run while a block's last sums wait for a load, so what they need is loaded ahead of them: all of it
// for a few tokens, and else as long a run of a lane's tokens as there are registers for.
struct Epilogue {
  using Products = Sums::Products;
  static constexpr int LONGEST_RUN = THEN == Then::ROTATION || TOKENS > 64 ? 8 : 16;
  static constexpr int RUN = Products::PER_ROW < LONGEST_RUN ? Products::PER_ROW : LONGEST_RUN;

  const Problem& problem;
  const int lane;

  Features features;
  Group groups[ROWS_PER_LANE];
  Element biases[ROWS_PER_LANE];
  Element residuals[ROWS_PER_LANE][RUN];
  u32 positions[RUN];
  int slots[RUN];
  float cosines[RUN], sines[RUN];

  // These do not have to wait for the kernel before.
  TW_DEVICE void look_up_tokens(int start = 0) {
    if constexpr (THEN == Then::ROTATION) {
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        positions[i] = problem.positions[readable_token(start + i)];
        slots[i] = problem.slots[readable_token(start + i)];
      }
    }
  }

  TW_DEVICE void open(Features of_tile) {
    features = of_tile;
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      if constexpr (SCALED) groups[r] = Group::load(problem, readable_feature(r) / problem.block_rows, 0, 0);
      biases[r] = problem.bias ? problem.bias[readable_feature(r)] : Element{};
    }
    load_run(0);
  }

  TW_DEVICE void run(Sums& sums) {
#pragma unroll
    for (int start = 0; start < Products::PER_ROW; start += RUN) {
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        const float first = finished(sums, 0, start, i), second = finished(sums, 1, start, i);
        if (token(start + i) < problem.tokens && features.first < problem.features) store(first, second, start, i);
      }
      if constexpr (RUN < Products::PER_ROW) look_up_tokens((start + RUN) % Products::PER_ROW);
      if (start + RUN < Products::PER_ROW) load_run(start + RUN);
    }
  }

 private:
  static constexpr bool SCALED = FORMAT != Format::PLAIN && GROUP == 0;

  TW_DEVICE int token(int i) const { return Products::column(lane, i); }
  TW_DEVICE int readable_token(int i) const { return min(token(i), problem.tokens - 1); }
  TW_DEVICE u32 readable_feature(int r) const { return min(features[r], problem.features - 1); }

  TW_DEVICE void load_run(int start) {
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      if constexpr (THEN == Then::RESIDUAL) {
        const Element* const row = problem.residual + readable_token(start + i) * problem.features;
        residuals[0][i] = row[readable_feature(0)];
        residuals[1][i] = row[readable_feature(1)];
      } else if constexpr (THEN == Then::ROTATION) {
        const u32 half = problem.span * 8;
        const i64 place = i64(min(positions[i], problem.table_length - 1)) * half + features.first % half;
        cosines[i] = problem.cos[place];
        sines[i] = problem.sin[place];
      }
    }
  }

  TW_DEVICE float finished(Sums& sums, int r, int start, int i) const {
    float value = sums.products.at(r, start + i);
    if constexpr (NORM) value *= rsqrtf(__fdividef(sums.squares[start + i], problem.width) + problem.eps);
    if constexpr (SCALED) value *= groups[r].widened() * SCALE_FACTOR;
    value += biases[r].widened();
    return THEN == Then::RESIDUAL ? value + residuals[r][i].widened() : value;
  }

  TW_DEVICE void store(float first, float second, int start, int i) const {
    Element* const out = problem.out + token(start + i) * problem.out_width;
    if constexpr (THEN == Then::SWIGLU) {
      out[features.first] = Element::rounded(first * fast_reciprocal(1.f + __expf(-first)) * second);
      return;
    } else if constexpr (THEN == Then::ROTATION) {
      if (positions[i] >= problem.table_length || slots[i] >= problem.capacity) *problem.fault = 1;
      const int v_start = problem.out_width + problem.kv_width;
      if (features.first >= v_start) return cache(problem.v_cache, v_start, slots[i], first, second, problem.v_scale);
      const float rotated = first * cosines[i] - second * sines[i];
      second = second * cosines[i] + first * sines[i];
      first = rotated;
      if (features.first >= problem.out_width) {
        return cache(problem.k_cache, problem.out_width, slots[i], first, second, problem.k_scale);
      }
    }
    out[features.first] = Element::rounded(first);
    if (features.second < problem.features) out[features.second] = Element::rounded(second);
  }

  TW_DEVICE void cache(void* pages, int first_feature, int slot, float first, float second, float scale) const {
    if (u32(slot) >= problem.capacity) return;
    CacheElement* const own = static_cast<CacheElement*>(pages) + i64(slot) * problem.kv_width - first_feature;
    constexpr bool IS_FP8 = sizeof(CacheElement) == 1;
    own[features.first] = CacheElement::rounded(IS_FP8 ? first / scale : first);
    own[features.second] = CacheElement::rounded(IS_FP8 ? second / scale : second);
  }
};

}  // namespace tw::linear
