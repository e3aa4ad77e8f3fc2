// What an attention kernel is told about its call, and the piece of it that one block takes on at a time.
#pragma once
#include <tilewright/detail/fragment.cuh>
#include <tilewright/detail/tensor_view.cuh>

#include "device/variant.cuh"

namespace tw::attention {

// `Problem` in cuda.py mirrors this. The inputs are named as in call.py, and null when absent.
struct Problem {
  StridedView out;
  StridedView blocks;  // if SPARSE: a `MaskRow` for each block of queries
  float* lse;          // (batch, heads, queries)
  float* parts;        // if SPLIT: (batch, queries, heads, splits, v_dim), not normalized
  float* statistics;   // and for each of those rows, as (batch, heads, queries, splits, 2): its reference and its sum
  u32* tickets;        // a counter for dealing the tiles; zero before and after
  int* fault;          // set if an index is out of range
  const int *query_bounds, *key_bounds, *lengths, *starts, *block_table;
  const float* sinks;
  const u64* seed;

  int sequences, heads;
  int group;    // query heads for each head of K and V
  int queries;  // rows of q
  int keys;     // the most that a sequence can have
  int v_dim;
  int pages, table_stride;
  int left, right;
  int splits;
  int tiles;
  int sorted_tiles;       // how many at the end are dealt by length
  u32 dropout_threshold;  // the least draw that keeps its weight
  float dropout_gain;
  float scale;  // unless CHANGES_SCORES: positive, and times log2(e)
  Captures captures;
};

struct MaskRow;

// Some of a head's queries, against some blocks of their keys.
struct alignas(16) WorkTile {
  int first_block, end_block;  // places in its `BlockList`; never empty
  int queries, keys;           // of the whole sequence
  int sequence;  // the rows before the first bound are number -1, and those after the last one more; they have no keys
  int head;
  int row;  // the tile's first query, counted within the sequence
  int split;
  int query_start, key_start;  // the sequence's first rows in q and k
  int query_batch, key_batch;
  u32 head_word, seed_word;  // for dropout
  const MaskRow* listed;     // if SPARSE, and it sees anything

  TW_DEVICE Position query(int row) const { return {query_batch, query_start + row, head}; }
  TW_DEVICE int queries_from(int row) const { return row < 0 ? 0 : queries - row; }  // rows above 0 are spare
};

TW_DEVICE void report_if(bool is_bad, const Problem& problem) {
  if (is_bad) *problem.fault = 1;
}

// The page on which a sequence keeps this slot. It may not exist.
TW_DEVICE int page_of(const Problem& problem, int sequence, u32 slot) {
  return __ldg(problem.block_table + i64(sequence) * problem.table_stride + slot / max(PAGE_SIZE, 1));
}

}  // namespace tw::attention
