// The backward kernels' compile-time shape, their workspace and the main one's shared memory. The CONFIG_ macros come
// from backward.py.
//
// backward_prepare.cu fills in an `Entry` for every QUERIES queries of each head. backward.cu finds dK and dV, and sums
// dQ into the entries in float32. backward_finish.cu rounds those sums and puts them in order.
//
// A block of the main kernel owns some keys and goes through the queries that see them, so all its matrices are the
// forward's transposed. So is its `Problem`: what that and `WorkTile` call queries are keys there, and the other way
// round, and the sides of the window have changed places. The forward's scheduler and mask then serve as they are.
#pragma once
#include <tilewright/detail/tiled_view.cuh>
#include <tilewright/pipeline.cuh>
#include <tilewright/wgmma.cuh>

#include "device/problem.cuh"

namespace tw::attention {

constexpr int KEYS = CONFIG_KEYS;        // of a tile: 64 for each consumer, or the same 64 for both
constexpr int QUERIES = CONFIG_QUERIES;  // of a step
constexpr int STAGES = CONFIG_STAGES;
constexpr int KEY_STAGES = CONFIG_KEY_STAGES;
constexpr int D_SCORE_STAGES = 2;
constexpr bool IN_TURN = CONFIG_IN_TURN;  // tiles add to dQ in the order of their keys, so its bits never vary

constexpr bool TIGHT = CONFIG_TIGHT;  // there are no registers for P and dP at once, so P is rounded before dP starts

constexpr int CONSUMERS = 2;  // warpgroups
constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUP_WARPS;
constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP_SIZE;
constexpr int CONSUMER_REGISTERS = 240;
constexpr int PRODUCER_REGISTERS = 24;
constexpr int ROW_THREADS = QUERIES / FRAGMENT_ROWS * WARP_SIZE;  // of the two small kernels

// A step's dQ is cut into pieces of 64 queries, which the consumers take by turns.
constexpr int PIECE_COLUMNS = CONFIG_PIECE_COLUMNS;
constexpr int PIECES_ACROSS = QK_DIM / PIECE_COLUMNS;
constexpr int PIECES = QUERIES / wgmma::ROWS * PIECES_ACROSS;
using Piece = Accumulator<PIECE_COLUMNS>;

// A warp's share of a piece, as it lies in the lanes' registers.
struct PartialSums {
  float4 values[Piece::SIZE / 4][WARP_SIZE];
};

// A weight is 2^((score - shift) * scale - lse).
struct alignas(16) RowTerms {
  float lse[QUERIES];    // infinite for a row that sees no key, or does not exist
  float delta[QUERIES];  // the output's row times its gradient, less the gradient of `lse`; over dropout's gain
  u32 dropout_words[DROPOUT ? QUERIES : 2];
  int has_shifts;  // which are 0 unless a row's scores are huge
};

struct alignas(128) Entry {
  RowTerms terms;
  float shifts[QUERIES];
  u64 turn;  // if IN_TURN: the number of the tile that may add next, within its head; 0 until one has stored
  alignas(128) PartialSums dq[PIECES][WARPGROUP_WARPS];
};
static_assert(sizeof(Entry) == CONFIG_ENTRY_BYTES, "backward.py and Entry disagree");

// Entries go by blocks of queries, then by heads. Packed sequences have the scheduler's slots.
TW_DEVICE u32 first_block_of(int sequence, int first_query, int queries) {
  return RAGGED ? first_query / QUERIES + sequence + 1 : sequence * ceil_div(queries, QUERIES);
}

// `Gradients` in backward.py mirrors this.
struct Gradients {
  StridedView q, k, d_out, dq, dk, dv;
  Entry* entries;
  const float* d_lse;
  float* d_sinks;  // a term for each query, laid out as `lse`
  int dim, v_dim;
  int group;    // query heads that a tile goes through
  int parts;    // how many tiles share out the query heads of the same keys; each has a head of `dk` and `dv`
  float scale;  // of dQ and dK, dropout's gain included
};

// For the two small kernels, whose tiles are of queries.
TW_DEVICE Entry& entry_of(const WorkTile& tile, const Problem& problem, const Gradients& gradients) {
  const u32 slot = first_block_of(tile.sequence, tile.query_start, tile.queries) + tile.row / QUERIES;
  return gradients.entries[slot * problem.heads + tile.head];
}

struct Step {
  u32 entry;
  int block;
  u32 turn;  // to wait for; 0 if no tile comes before this one
  int head;  // of the queries
  bool is_partial;
};

// A step's dQ, on its way to an entry.
struct Sent {
  u32 entry;
  u32 turn, next_turn;  // a next turn of 0 is the end
};

constexpr int SENDERS = 2;  // threads, which take those by turns

struct Work {
  WorkTile tile;
  int steps;  // negative tells the consumers to stop
};

// It is written before the keys have a buffer, and read after they have given it back.
constexpr int WORK_IN_FLIGHT = KEY_STAGES + 2;

struct SharedMemory {
  PaddedTile<Element, KEYS, QK_DIM> k[KEY_STAGES];
  PaddedTile<Element, KEYS, V_DIM> v[KEY_STAGES];
  PaddedTile<Element, QUERIES, QK_DIM> q[STAGES];
  PaddedTile<Element, QUERIES, V_DIM> d_out[STAGES];
  PaddedTile<Element, KEYS, QUERIES>
      d_scores[D_SCORE_STAGES];  // each row is written by one consumer, and both read them all
#if CONFIG_STAGED
  PartialSums dq[PIECES][WARPGROUP_WARPS];  // each warp has its own; busy until its last sum has been read
#endif
  RowTerms row_terms[STAGES];
  Step steps[STAGES];
  Work work[WORK_IN_FLIGHT];
  Sent sent[SENDERS];

  Pipeline<KEY_STAGES> key_pipeline;  // k, v and work
  Pipeline<STAGES> query_pipeline;    // q, d_out, row_terms and steps
  Pipeline<D_SCORE_STAGES> d_score_pipeline;
  Pipeline<SENDERS> sent_pipeline;  // if IN_TURN: sent and dq
};
static_assert(sizeof(SharedMemory) <= CONFIG_SHARED_BYTES, "backward.py and SharedMemory disagree");

}  // namespace tw::attention
