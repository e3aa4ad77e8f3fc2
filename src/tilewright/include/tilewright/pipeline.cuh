// The barriers of a ring of shared-memory buffers between one producer thread and some consumer warps.
//
// Both sides count the items that have gone through; item n lives in stage n % STAGES. The producer owns a stage
// from `acquire` until its `full` barrier completes, and the consumers from `wait` until all have called
// `release`. One lane may do that for a warp whose wgmma did the reading; lanes that read for themselves each do it,
// since the arrival is what orders their reads before the next write. The buffers lie apart, since their alignment
// would pad each ring's barriers to a kilobyte.
#pragma once
#include <tilewright/detail/cluster.cuh>
#include <tilewright/detail/threads.cuh>

namespace tw {

// Where the CLUSTER blocks of a cluster multicast to each other, a stage is free once all their consumers have let go.
template <int STAGES, int CLUSTER = 1>
struct Pipeline {
  static_assert(STAGES >= 1 && CLUSTER >= 1, "a pipeline has at least one stage, in at least one block");

  Barrier full_barriers[STAGES];
  Barrier empty_barriers[STAGES];

  static TW_DEVICE u32 stage(u32 n) { return n % STAGES; }
  static TW_DEVICE u32 parity(u32 n) { return n / STAGES % 2; }

  // For each item, the calls of `release` in one block, and the arrivals at `full`.
  TW_DEVICE void init(int releases, int loads = 1) {
    for (int i = 0; i < STAGES; ++i) {
      full_barriers[i].init(loads);
      empty_barriers[i].init(releases * CLUSTER);
    }
  }

  TW_DEVICE Barrier& full(u32 n) { return full_barriers[stage(n)]; }

  // These two return the stage.
  TW_DEVICE u32 acquire(u32 n) {
    empty_barriers[stage(n)].wait(parity(n) ^ 1);
    return stage(n);
  }
  TW_DEVICE u32 wait(u32 n) {
    full(n).wait(parity(n));
    return stage(n);
  }

  TW_DEVICE void release(u32 n, bool in_this_lane = true) {
    if constexpr (CLUSTER == 1) {
      empty_barriers[stage(n)].arrive(in_this_lane);
    } else if (in_this_lane) {
#pragma unroll
      for (int rank = 0; rank < CLUSTER; ++rank) {
        arrive_in(rank, empty_barriers[stage(n)]);
      }
    }
  }
};

}  // namespace tw
