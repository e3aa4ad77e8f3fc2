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

struct Epilogue {
  using Products = Sums::Products;
  // Of a lane's tokens, as many as there are registers for.
  static constexpr int LONGEST_RUN = THEN != Then::ROTATION ? 16 : TOKENS == 64 ? 8 : 4;
  static constexpr int RUN = Products::PER_ROW < LONGEST_RUN ? Products::PER_ROW : LONGEST_RUN;

  const Problem& problem;
  const Features features;
  const int lane;

  // A run's loads come before its stores, which the compiler would otherwise have to keep in order with them.
  TW_DEVICE void run(Sums& sums) const {
    if (features.first >= problem.features) return;
#pragma unroll
    for (int start = 0; start < Products::PER_ROW; start += RUN) {
      scale_and_add(sums, start);
      THEN == Then::ROTATION ? rotate_and_store(sums.products, start) : store(sums.products, start);
    }
  }

 private:
  TW_DEVICE int token(int i) const { return Products::column(lane, i); }
  TW_DEVICE int readable_token(int i) const { return min(token(i), problem.tokens - 1); }

  TW_DEVICE void scale_and_add(Sums& sums, int start) const {
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      const u32 feature = min(features[r], problem.features - 1);
      const float bias = problem.bias ? problem.bias[feature].widened() : 0.f;
      float scale = 1.f;
      if constexpr (FORMAT != Format::PLAIN && GROUP == 0) {
        scale = SCALE_FACTOR * Group::load(problem, feature / problem.block_rows, feature, 0).widened();
      }
#pragma unroll
      for (int i = start; i < start + RUN; ++i) {
        float& value = sums.products.at(r, i);
        if constexpr (NORM) value *= rsqrtf(sums.squares[i] / problem.width + problem.eps);
        value = fmaf(value, scale, bias);
        if constexpr (THEN == Then::RESIDUAL) {
          value += problem.residual[readable_token(i) * problem.features + feature].widened();
        }
      }
    }
  }

  TW_DEVICE void store(Products& products, int start) const {
#pragma unroll
    for (int i = start; i < start + RUN; ++i) {
      if (token(i) >= problem.tokens) continue;
      Element* const out = problem.out + token(i) * problem.out_width;
      const float first = products.at(0, i), second = products.at(1, i);
      if constexpr (THEN == Then::SWIGLU) {
        out[features.first] = Element::rounded(first * fast_reciprocal(1.f + __expf(-first)) * second);
      } else {
        out[features.first] = Element::rounded(first);
        if (features.second < problem.features) out[features.second] = Element::rounded(second);
      }
    }
  }

  TW_DEVICE void rotate_and_store(Products& products, int start) const {
    const int half = problem.span * 8;
    const bool is_q = features.first < problem.out_width;
    const bool is_v = features.first >= problem.out_width + problem.kv_width;
    int slots[Products::PER_ROW];
    bool is_bad = false;
#pragma unroll
    for (int i = start; i < start + RUN; ++i) {
      const u32 position = problem.positions[readable_token(i)];
      slots[i] = problem.slots[readable_token(i)];
      is_bad |= position >= problem.table_length || slots[i] >= problem.capacity;
      const i64 place = i64(min(position, problem.table_length - 1)) * half + features.first % half;
      const float cos = problem.cos[place], sin = problem.sin[place];
      const float first = products.at(0, i), second = products.at(1, i);
      products.at(0, i) = is_v ? first : first * cos - second * sin;
      products.at(1, i) = is_v ? second : second * cos + first * sin;
    }
    if (is_bad) *problem.fault = 1;

    CacheElement* const cache = static_cast<CacheElement*>(is_v ? problem.v_cache : problem.k_cache);
    const int first_cached = problem.out_width + (is_v ? problem.kv_width : 0);
    const float factor = is_v ? problem.v_factor : problem.k_factor;
#pragma unroll
    for (int i = start; i < start + RUN; ++i) {
#pragma unroll
      for (int r = 0; r < ROWS_PER_LANE; ++r) {
        if (token(i) >= problem.tokens) continue;
        if (is_q) {
          problem.out[token(i) * problem.out_width + features[r]] = Element::rounded(products.at(r, i));
        } else if (u32(slots[i]) < problem.capacity) {
          const i64 place = i64(slots[i]) * problem.kv_width + features[r] - first_cached;
          cache[place] = CacheElement::rounded(products.at(r, i) * factor);
        }
      }
    }
  }
};

}  // namespace tw::linear
