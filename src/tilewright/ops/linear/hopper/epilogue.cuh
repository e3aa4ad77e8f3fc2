// Turns a lane's finished sums into the result. epilogue.py says what each kind does.
#pragma once
#include "formats.cuh"
#include "layout.cuh"

namespace tw::linear {

using CacheElement = CONFIG_CACHE_ELEMENT;

// A warp that finishes one strip of each tile. The kernel's end waits for it, so it loads what it needs while the
// teams multiply: all of it for a few tokens, and else for as long a run of a lane's tokens as there are registers for.
struct Epilogue {
  static constexpr int LONGEST_RUN = TEAMS * STRIPS > 8 || TOKENS > 64 || THEN == Then::ROTATION ? 8 : 16;
  static constexpr int RUN = Products::PER_ROW < LONGEST_RUN ? Products::PER_ROW : LONGEST_RUN;

  const Problem& problem;
  const Schedule& schedule;
  SharedMemory& shared;
  const int warp, lane;
  const int strip = warp * CLUSTER + schedule.rank;

  Features features;
  Group groups[ROWS_PER_LANE];
  Element biases[ROWS_PER_LANE];
  Element residuals[ROWS_PER_LANE][RUN];
  u32 positions[RUN];
  int slots[RUN];
  int pairs[RUN];
  static_assert(!EXPERTS || RUN == Products::PER_ROW, "a block's pairs are looked up at once");
  float cosines[RUN], sines[RUN];

  TW_DEVICE void run() {
    look_up_tokens(0);  // no running kernel writes these
    wait_for_previous_kernel();
    find_inverse_roots();
    if (strip >= STRIPS) return;
#pragma unroll 1
    for (int round = 0; round < schedule.rounds; ++round) {
      open(round);
      Products products = gathered(round);
#pragma unroll
      for (int start = 0; start < Products::PER_ROW; start += RUN) {
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
          const float first = finished(products, 0, start, i), second = finished(products, 1, start, i);
          if (exists(start + i) && features.first < problem.features) store(first, second, start, i);
        }
        if constexpr (RUN < Products::PER_ROW) look_up_tokens((start + RUN) % Products::PER_ROW);
        if (start + RUN < Products::PER_ROW) load_run(start + RUN);
      }
      // Not before the sums have been used, since the next ones can overtake a load that is still on its way. After
      // the last round, the other blocks may be gone.
      __syncwarp();
      if (lane < CLUSTER && round + 1 < schedule.rounds) arrive_in(lane, shared.sums_free[strip]);
    }
  }

 private:
  static constexpr bool SCALED = FORMAT != Format::PLAIN && GROUP == 0;

  TW_DEVICE int token(int i) const { return Products::column(lane, i); }
  TW_DEVICE bool exists(int i) const { return EXPERTS ? pairs[i] >= 0 : token(i) < problem.tokens; }
  TW_DEVICE int readable_token(int i) const { return min(token(i), problem.tokens - 1); }

  TW_DEVICE void find_inverse_roots() {
#if CONFIG_NORM
    constexpr int CHUNKS = WIDTH * HALF_BYTES / sizeof(Chunk);
    for (int token = warp; token < problem.tokens; token += EPILOGUE_WARPS) {
      const Chunk* const row = reinterpret_cast<const Chunk*>(problem.x + i64(token) * problem.x_stride);
      float sum = 0.f;
#pragma unroll 8
      for (int first = 0; first < CHUNKS; first += WARP_SIZE) {
        const Chunk chunk = first + lane < CHUNKS ? row[first + lane] : Chunk{};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float value = widened<Element>(chunk.words[i / 2], i % 2);
          sum = fmaf(value, value, sum);
        }
      }
#pragma unroll
      for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
      }
      if (lane == 0) shared.inverse_roots[token] = rsqrtf(sum / WIDTH + problem.eps);
    }
    sync_named(1, EPILOGUE_WARPS * WARP_SIZE);
#endif
  }

  TW_DEVICE void look_up_tokens(int start) {
    if constexpr (THEN == Then::ROTATION) {
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        positions[i] = problem.positions[readable_token(start + i)];
        slots[i] = problem.slots[readable_token(start + i)];
      }
    }
  }

  TW_DEVICE void open(int round) {
    features = Features::of(schedule, round, strip, lane);
#pragma unroll
    for (int i = 0; EXPERTS && i < RUN; ++i) {
      pairs[i] = schedule.pair(round, token(i));
    }
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      if constexpr (SCALED) groups[r] = Group::load(problem, features, r, 0);
      biases[r] = problem.bias ? problem.bias[features.readable(r, problem)] : Element{};
    }
    load_run(0);
  }

  TW_DEVICE Products gathered(int round) {
    const auto& all_sums = shared.sums[warp];
    Barrier& full = shared.sums_full[warp];
    if (lane == 0) full.arrive_expecting(sizeof(all_sums));
    full.wait(round % 2);
    Products products = {};
#pragma unroll
    for (const PartialSums& sums : all_sums) {
#pragma unroll
      for (int i = 0; i < Products::SIZE / 4; ++i) {
        const float4 four = sums.values[i][lane];
        products.values[4 * i] += four.x;
        products.values[4 * i + 1] += four.y;
        products.values[4 * i + 2] += four.z;
        products.values[4 * i + 3] += four.w;
      }
    }
    return products;
  }

  TW_DEVICE void load_run(int start) {
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      if constexpr (THEN == Then::RESIDUAL) {
        const Element* const row = problem.residual + readable_token(start + i) * problem.features;
        residuals[0][i] = row[features.readable(0, problem)];
        residuals[1][i] = row[features.readable(1, problem)];
      } else if constexpr (THEN == Then::ROTATION) {
        constexpr u32 HALF = SPAN * 8;
        const i64 place = i64(min(positions[i], problem.table_length - 1)) * HALF + features.first % HALF;
        cosines[i] = problem.cos[place];
        sines[i] = problem.sin[place];
      }
    }
  }

  TW_DEVICE float finished(Products& products, int r, int start, int i) const {
    float value = products.at(r, start + i);
#if CONFIG_NORM
    value *= shared.inverse_roots[readable_token(start + i)];
#endif
    if constexpr (SCALED) value *= groups[r].widened() * SCALE_FACTOR;
    value += biases[r].widened();
    return THEN == Then::RESIDUAL ? value + residuals[r][i].widened() : value;
  }

  TW_DEVICE void store(float first, float second, int start, int i) const {
    Element* const out =
        problem.out + (EXPERTS ? i64(pairs[i]) * problem.out_width : token(start + i) * problem.out_width);
    if constexpr (THEN == Then::SWIGLU) {
      out[features.first] = Element::rounded(problem.gated(first, second));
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
    if (features[1] < problem.features) out[features[1]] = Element::rounded(second);
  }

  TW_DEVICE void cache(void* pages, int first_feature, int slot, float first, float second, float scale) const {
    if (u32(slot) >= problem.capacity) return;
    CacheElement* const own = static_cast<CacheElement*>(pages) + i64(slot) * problem.kv_width - first_feature;
    constexpr bool IS_FP8 = sizeof(CacheElement) == 1;
    own[features.first] = CacheElement::rounded(IS_FP8 ? first / scale : first);
    own[features[1]] = CacheElement::rounded(IS_FP8 ? second / scale : second);
  }
};

}  // namespace tw::linear
