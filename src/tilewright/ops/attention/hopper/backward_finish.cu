// Scales and rounds the dQ of an `Entry` of backward_layout.cuh, and puts it in order. A warp takes 16 queries.
#include "device/results.cuh"
#include "device/scheduler.cuh"
#include "hopper/backward_layout.cuh"

using namespace tw;
using namespace tw::attention;

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    hopper_backward_finish(const __grid_constant__ Problem problem, const __grid_constant__ Gradients gradients) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  WorkTile tile;  // backwards, since the main kernel's last sums are still in L2
  if (!Scheduler<QUERIES, SLICE_COLUMNS, QUERIES>{problem}.find(gridDim.x - 1 - blockIdx.x, tile)) return;
  const int warp = threadIdx.x / WARP_SIZE;
  const int lane = threadIdx.x % WARP_SIZE;
  const Strip strip = {problem, tile, tile.row + warp * FRAGMENT_ROWS, lane};
  if (strip.present_rows() <= 0) return;
  const Entry& entry = entry_of(tile, problem, gradients);
  const bool has_sums = !IN_TURN || entry.turn != 0;

  Accumulator<QK_DIM> dq;
#pragma unroll
  for (int i = 0; i < dq.SIZE; i += 4) {
    const PartialSums& sums =
        entry.dq[warp / WARPGROUP_WARPS * PIECES_ACROSS + i / Piece::SIZE][warp % WARPGROUP_WARPS];
    const float4 four = has_sums ? sums.values[i % Piece::SIZE / 4][lane] : float4{};
    dq.values[i] = four.x;
    dq.values[i + 1] = four.y;
    dq.values[i + 2] = four.z;
    dq.values[i + 3] = four.w;
  }
  dq.scale_rows({gradients.scale, gradients.scale});
  strip.store(dq, gradients.dq, gradients.dim);
}
