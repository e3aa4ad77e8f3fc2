// Which weights dropout keeps. reference.py and general/scores.py compute the same.
//
// A weight's draw is the product of its query's word and its key's, modulo 2^32, and the top bits decide. Both are odd
// and the first is well mixed, so two draws are related only if the ratio of their words happens to be a small one.
// That costs a weight one multiplication, whichever way round its block lies. The four keys that a lane has of every
// 16 share a hash, times powers of a multiplier that makes a good congruential generator.
#pragma once
#include "device/problem.cuh"

namespace tw::attention::dropout {

constexpr u32 FIRST_MIXER = 0x21F0AAAD;
constexpr u32 SECOND_MIXER = 0x735A2D97;
constexpr u32 STEP = 0x2C9277B5;
constexpr u32 SHARING_BITS = 9;  // of a key's number: those that differ among a lane's four

// A permutation of 32-bit words, in which each bit depends on all.
TW_DEVICE u32 mixed(u32 word) {
  word = (word ^ word >> 16) * FIRST_MIXER;
  word = (word ^ word >> 15) * SECOND_MIXER;
  return word ^ word >> 15;
}

TW_DEVICE void note_seed(WorkTile& tile, u64 seed) {
  tile.head_word = mixed(mixed(u32(seed) ^ tile.sequence) ^ tile.head);
  tile.seed_word = seed >> 32;
}

TW_DEVICE u32 query_word(const WorkTile& tile, int query) {
  return mixed(tile.head_word ^ mixed(tile.seed_word ^ query)) | 1;
}

// Of the keys whose numbers come to this with the sharing bits set.
TW_DEVICE u32 shared_word(u32 last_key) {
  const u32 word = last_key * FIRST_MIXER;
  return (word ^ word >> 15) | 1;
}

TW_DEVICE constexpr u32 own_factor(u32 key) { return (key & 1 ? STEP : 1) * (key & 8 ? STEP * STEP : 1); }
TW_DEVICE u32 key_word(u32 key) { return shared_word(key | SHARING_BITS) * own_factor(key); }

TW_DEVICE float left_of(float weight, u32 draw, const Problem& problem) {
  return !DROPOUT || draw >= problem.dropout_threshold ? weight : 0.f;
}

// For a lane's two queries.
struct Queries {
  u32 words[ROWS_PER_LANE];

  static TW_DEVICE Queries of(const WorkTile& tile, int first_row, int lane) {
    using Rows = Accumulator<8>;
    return {{query_word(tile, first_row + Rows::row(lane, 0)), query_word(tile, first_row + Rows::row(lane, 1))}};
  }

  // Of the weight `at(r, i)` in the block of keys from `first_key` on.
  TW_DEVICE float left_of(float weight, int r, int i, int first_key, int lane, const Problem& problem) const {
    const int column = Accumulator<8>::column(0, i);
    const u32 shared = shared_word(first_key + Accumulator<8>::column(lane, 0) + (column | SHARING_BITS));
    return dropout::left_of(weight, opaque(words[r] * shared) * own_factor(column), problem);
  }

  template <int N>
  TW_DEVICE void drop(Accumulator<N>& weights, int block, int lane, const Problem& problem) const {
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
#pragma unroll
      for (int i = 0; i < weights.PER_ROW; ++i) {
        weights.at(r, i) = left_of(weights.at(r, i), r, i, block * N, lane, problem);
      }
    }
  }
};

}  // namespace tw::attention::dropout
