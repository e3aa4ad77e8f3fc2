// Turns the sums of a warp's 16 rows into what the call returns.
#pragma once
#include "device/softmax.cuh"

namespace tw::attention {

// Which rows those are.
struct Strip {
  const Problem& problem;
  const WorkTile& tile;
  const int first_row;  // within the sequence
  const int lane;

  TW_DEVICE int present_rows() const { return tile.queries_from(first_row); }
  TW_DEVICE bool has(int r) const { return Accumulator<8>::row(lane, r) < present_rows(); }
  TW_DEVICE Position position(int r) const { return tile.query(first_row + Accumulator<8>::row(lane, r)); }

  // Among (batch, heads, queries).
  TW_DEVICE i64 flat_index(int r) const {
    const Position at = position(r);
    return (i64(at.batch) * problem.heads + at.head) * problem.queries + at.row;
  }

  // Normalizes the output and writes the log-sum-exp. A row that saw no key gives zeros and minus infinity.
  template <int DIM>
  TW_DEVICE void normalize(Accumulator<DIM>& output, const OnlineSoftmax& softmax) const {
    const OnlineSoftmax::Row rows[ROWS_PER_LANE] = {softmax.finish(0, sink(), problem),
                                                    softmax.finish(1, sink(), problem)};
    output.scale_rows({rows[0].factor(), rows[1].factor()});
    if (!problem.lse) return;
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      if (lane % 4 == 0 && has(r)) problem.lse[flat_index(r)] = rows[r].lse();
    }
  }

  // Leaves this split's share for `merge_splits`.
  template <int DIM>
  TW_DEVICE void store_part(Accumulator<DIM>& output, const OnlineSoftmax& softmax) const {
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      const OnlineSoftmax::Row row = softmax.finish(r, tile.split == 0 ? sink() : minus_infinity(), problem);
      if (!has(r)) continue;
      const float2 statistics = {row.total == 0.f ? minus_infinity() : row.reference, row.total};
      reinterpret_cast<float2*>(problem.statistics)[flat_index(r) * problem.splits + tile.split] = statistics;
      const Position at = position(r);
      const i64 row_of_out = (i64(at.batch) * problem.queries + at.row) * problem.heads + at.head;
      float* const own =
          problem.parts + (row_of_out * problem.splits + tile.split) * problem.v_dim + output.column(lane, 0);
#pragma unroll
      for (int i = 0; i < output.PER_ROW; i += 2) {
        const float2 pair = {output.at(r, i) * row.correction, output.at(r, i + 1) * row.correction};
        if (output.column(0, i) < problem.v_dim) *reinterpret_cast<float2*>(own + output.column(0, i)) = pair;
      }
    }
  }

  // Straight from the registers. A quad first trades pairs, so that each lane has 16 bytes in a row.
  template <int DIM>
  TW_DEVICE void store(Accumulator<DIM>& output, const StridedView& to, int columns) const {
    constexpr int LANE_COLUMNS = 8;
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      const int first_column = lane % 4 * LANE_COLUMNS;
      char* const own = to.at(position(r)) + first_column * HALF_BYTES;
      const int present_columns = has(r) ? columns - first_column : 0;
#pragma unroll
      for (int i = 0; i < output.PER_ROW; i += LANE_COLUMNS) {
        u32 pairs[4] = {};
#pragma unroll
        for (int j = 0; j < 4 && i + 2 * j < output.PER_ROW; ++j) {
          pairs[j] = Element::pack(output.at(r, i + 2 * j), output.at(r, i + 2 * j + 1));
        }
        quad_transpose(pairs, lane);
        const int column = output.column(0, i);
        store_if(column < present_columns, own + column * HALF_BYTES, pairs);
      }
    }
  }

  TW_DEVICE float sink() const { return SINKS ? __ldg(problem.sinks + tile.head) : minus_infinity(); }
};

}  // namespace tw::attention
