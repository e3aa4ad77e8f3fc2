// Turns rows of products into the result, 16 bytes to a lane. epilogue.py says what each kind does.
#pragma once
#include "layout.cuh"

namespace tw::wide {

constexpr int LANE_PAIRS = sizeof(Chunk) / HALF_BYTES;
constexpr int ROW_LANES = PAIRS / LANE_PAIRS;
constexpr int SQUARE_PARTS = ceil_div(CONFIG_WIDTH, SIDES* PAIRS);  // of a row of x
constexpr bool BEGINS_NORMS = CHAINED && THEN == Then::RESIDUAL;
constexpr bool FINISHES_NORMS = CHAINED && !BIAS && THEN != Then::RESIDUAL;

// Over so many neighbouring lanes.
template <int LANES>
TW_DEVICE float summed(float value) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  }
  return value;
}

TW_DEVICE float4 quartet_in(u32 rank, const float4& own) {
  float4 four;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
               : "r"(address_in(rank, &own))
               : "memory");
  return four;
}

// A lane's features of one side.
struct Values {
  float of[LANE_PAIRS];

  static TW_DEVICE Values from(Chunk chunk) {
    Values values;
#pragma unroll
    for (int i = 0; i < LANE_PAIRS; ++i) {
      values.of[i] = widened<Element>(chunk.words[i / 2], i % 2);
    }
    return values;
  }
  static TW_DEVICE Values at(const Element* place) { return from(*reinterpret_cast<const Chunk*>(place)); }

  TW_DEVICE float squares() const {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < LANE_PAIRS; ++i) {
      sum += of[i] * of[i];
    }
    return sum;
  }

  TW_DEVICE Values times(const Values& factors) const {
    Values products;
#pragma unroll
    for (int i = 0; i < LANE_PAIRS; ++i) {
      products.of[i] = of[i] * factors.of[i];
    }
    return products;
  }

  TW_DEVICE void scale(float factor) {
#pragma unroll
    for (int i = 0; i < LANE_PAIRS; ++i) {
      of[i] *= factor;
    }
  }

  template <class To>
  TW_DEVICE void store(To* place, float scale = 1.f) const {
    struct alignas(sizeof(To) * LANE_PAIRS) Packed {
      decltype(To::pack(0.f, 0.f)) pairs[LANE_PAIRS / 2];
    } packed;
    const auto scaled = [&](int i) { return sizeof(To) == 1 ? of[i] / scale : of[i]; };
#pragma unroll
    for (int i = 0; i < LANE_PAIRS / 2; ++i) {
      packed.pairs[i] = To::pack(scaled(2 * i), scaled(2 * i + 1));
    }
    *reinterpret_cast<Packed*>(place) = packed;
  }
};

// WARPS warps take PASSES passes over `count` rows, of which the first is `place.token`'s. All the loads come first.
template <int WARPS, int PASSES>
struct Epilogue {
  static constexpr int PASS_ROWS = WARPS * WARP_SIZE / ROW_LANES, ROWS = PASSES * PASS_ROWS;
  struct alignas(16) Angles {
    float of[LANE_PAIRS];
  };

  const Problem& problem;
  const Place place;
  const int count, thread;
  const int own_pair = thread % ROW_LANES * LANE_PAIRS, feature = place.feature(own_pair);

  Chunk residuals[PASSES][SIDES], next_norm[SIDES];
  float squares[PASSES];  // the lane's share of x's
  Angles cosines[PASSES], sines[PASSES];
  int slots[PASSES];

  TW_DEVICE void fetch() {
    if constexpr (BEGINS_NORMS) {
#pragma unroll
      for (int side = 0; side < SIDES; ++side) {
        next_norm[side] = problem.weighted ? chunk_of(problem.next_norm, side) : Chunk{};
      }
    }
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const i64 token = min(place.token + row(pass), problem.tokens - 1);
      if constexpr (FINISHES_NORMS) squares[pass] = share_of_squares(token);
      if constexpr (THEN == Then::RESIDUAL) {
#pragma unroll
        for (int side = 0; side < SIDES; ++side) {
          residuals[pass][side] = chunk_of(problem.residual + token * problem.features, side);
        }
      } else if constexpr (THEN == Then::ROTATION) {
        const u32 position = problem.positions[token];
        const i64 entry = i64(min(position, problem.table_length - 1)) * SPAN + feature % SPAN;
        slots[pass] = position < problem.table_length ? problem.slots[token] : problem.capacity;
        cosines[pass] = *reinterpret_cast<const Angles*>(problem.cos + entry);
        sines[pass] = *reinterpret_cast<const Angles*>(problem.sin + entry);
      }
    }
  }

  TW_DEVICE void finish(const Row* rows) const {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const Row& own = rows[min(row(pass), count - 1)];
      Values sides[SIDES] = {Values::at(own.sides[0] + own_pair), Values::at(own.sides[1] + own_pair)};
      finish_row(sides, pass);
    }
  }

  // Each block of the cluster has a share of each row. They are added in a fixed order.
  TW_DEVICE void finish(const PartialRow* rows) const {
    Values sums[PASSES][SIDES] = {};
#pragma unroll
    for (int i = 0; i < PASSES * SIDES * 2 * SPLITS; ++i) {
      const int split = i % SPLITS, half = i / SPLITS % 2, side = i / (2 * SPLITS) % SIDES;
      const int pass = i / (2 * SPLITS * SIDES);
      const float4 four = quartet_in(split, rows[min(row(pass), count - 1)].quartets[side][half][thread % ROW_LANES]);
      float* const sum = sums[pass][side].of + 4 * half;
      sum[0] += four.x;
      sum[1] += four.y;
      sum[2] += four.z;
      sum[3] += four.w;
    }
    // No block may leave while another reads its rows, and only a release waits for the loads that no store uses.
    asm volatile("barrier.cluster.arrive.release;" ::: "memory");
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      finish_row(sums[pass], pass);
    }
    asm volatile("barrier.cluster.wait;" ::: "memory");
  }

 private:
  TW_DEVICE int row(int pass) const { return pass * PASS_ROWS + thread / ROW_LANES; }
  TW_DEVICE bool is_q() const { return feature < problem.out_width; }
  TW_DEVICE bool is_v() const { return feature >= problem.out_width + problem.kv_width; }
  TW_DEVICE bool has(int side) const { return feature + side * SPAN < problem.features; }

  TW_DEVICE Chunk chunk_of(const Element* row, int side) const {
    return *reinterpret_cast<const Chunk*>(row + min(feature + side * int(SPAN), problem.features - LANE_PAIRS));
  }

  TW_DEVICE float share_of_squares(i64 token) const {
    float sum = 0.f;
#pragma unroll
    for (int first = 0; first < SQUARE_PARTS; first += ROW_LANES) {
      const int part = first + u32(thread) % ROW_LANES;
      sum += problem.squares && part < SQUARE_PARTS ? problem.squares[token * SQUARE_PARTS + part] : 0.f;
    }
    return sum;
  }

  // Every lane comes here, for the shuffles.
  TW_DEVICE void finish_row(Values (&sides)[SIDES], int pass) const {
    const i64 token = place.token + row(pass);
    const bool exists = row(pass) < count && token < problem.tokens && has(0);
    if constexpr (FINISHES_NORMS) finish_norm(sides, pass);
    if constexpr (HEAD_NORMS) norm_head(sides);
    if constexpr (THEN == Then::RESIDUAL) add_residual(sides, pass);
    if constexpr (BEGINS_NORMS) begin_norm(sides, token, exists && problem.weighted);
    if (exists) store(sides, problem.out + token * problem.out_width + feature, pass);
  }

  TW_DEVICE void add_residual(Values (&sides)[SIDES], int pass) const {
#pragma unroll
    for (int i = 0; i < LANE_PAIRS; ++i) {
      sides[0].of[i] += Values::from(residuals[pass][0]).of[i];
      sides[1].of[i] += Values::from(residuals[pass][1]).of[i];
    }
  }

  TW_DEVICE void begin_norm(const Values (&sides)[SIDES], i64 token, bool wanted) const {
    const float sum = summed<ROW_LANES>((has(0) ? sides[0].squares() : 0.f) + (has(1) ? sides[1].squares() : 0.f));
    if (!wanted) return;
    if (own_pair == 0) problem.squares[token * ceil_div(problem.features, SIDES * PAIRS) + place.pair / PAIRS] = sum;
#pragma unroll
    for (int side = 0; side < SIDES; ++side) {
      Element* const weighted = problem.weighted + token * problem.features + feature + side * SPAN;
      if (has(side)) sides[side].times(Values::from(next_norm[side])).store(weighted);
    }
  }

  TW_DEVICE void finish_norm(Values (&sides)[SIDES], int pass) const {
    const float mean_square = summed<ROW_LANES>(squares[pass]) * (1.f / CONFIG_WIDTH);
    const float inverse_root = problem.squares ? rsqrtf(mean_square + problem.norm_eps) : 1.f;
    sides[0].scale(inverse_root);
    sides[1].scale(inverse_root);
  }

  TW_DEVICE float gated(float gate, float up) const {
    if constexpr (CONFIG_CLAMPS) {
      gate = gate > problem.limit ? problem.limit : gate;  // which keeps a NaN, as a minimum would not
      up = (fabsf(up) > problem.limit ? copysignf(problem.limit, up) : up) + problem.shift;
    }
    const float logit = gate * (problem.slope + problem.cubic * gate * gate);
    return gate * fast_reciprocal(1.f + fast_exp2(-LOG2_E * logit)) * up;
  }

  TW_DEVICE void norm_head(Values (&sides)[SIDES]) const {
    const float sum = summed<SPAN / LANE_PAIRS>(sides[0].squares() + sides[1].squares());
    if (is_v()) return;
    const float inverse_root = rsqrtf(sum / (SIDES * SPAN) + problem.eps);
#pragma unroll
    for (int side = 0; side < SIDES; ++side) {
      const Values weights = Values::at((is_q() ? problem.q_norm : problem.k_norm) + feature % SPAN + side * SPAN);
      sides[side].scale(inverse_root);
      sides[side] = sides[side].times(weights);
    }
  }

  TW_DEVICE void store(Values (&sides)[SIDES], Element* out, int pass) const {
    float (&first)[LANE_PAIRS] = sides[0].of, (&second)[LANE_PAIRS] = sides[1].of;
#pragma unroll
    for (int i = 0; i < LANE_PAIRS; ++i) {
      if constexpr (THEN == Then::SWIGLU) {
        first[i] = gated(first[i], second[i]);
      } else if (THEN == Then::ROTATION && !is_v()) {
        const float rotated = first[i] * cosines[pass].of[i] - second[i] * sines[pass].of[i];
        second[i] = second[i] * cosines[pass].of[i] + first[i] * sines[pass].of[i];
        first[i] = rotated;
      }
    }
    if constexpr (THEN == Then::ROTATION) {
      if (slots[pass] >= problem.capacity) *problem.fault = 1;
      if (!is_q()) return cache(sides, slots[pass]);
    }
    sides[0].store(out);
    if (THEN != Then::SWIGLU && has(1)) sides[1].store(out + SPAN);
  }

  TW_DEVICE void cache(const Values (&sides)[SIDES], u32 slot) const {
    if (slot >= problem.capacity) return;
    CacheElement* const pages = is_v() ? problem.v_cache : problem.k_cache;
    const int channel = feature - problem.out_width - is_v() * problem.kv_width;
#pragma unroll
    for (int side = 0; side < SIDES; ++side) {
      sides[side].store(pages + i64(slot) * problem.kv_width + channel + side * SPAN,
                        is_v() ? problem.v_scale : problem.k_scale);
    }
  }
};

}  // namespace tw::wide
