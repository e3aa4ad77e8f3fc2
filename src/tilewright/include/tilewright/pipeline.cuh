// The barriers of a ring of shared-memory buffers between one producer thread and some consumer warps.
//
// Both sides count the items that have gone through; item n lives in stage n % STAGES. The producer owns a stage
// from `acquire` until its `full` barrier completes, and the consumers from `wait` until all have called
// `release`. One lane may do that for a warp whose wgmma did the reading; lanes that read for themselves each do it,
// since the arrival is what orders their reads before the next write. The buffers lie apart, since their alignment
// would pad each ring's barriers to a kilobyte.
#pragma once
#include <tilewright/detail/barrier.cuh>

namespace tw {

template <int STAGES>
struct Pipeline {
  Barrier full_barriers[STAGES];
  Barrier empty_barriers[STAGES];

  static TW_DEVICE u32 stage(u32 n) { return n % STAGES; }
  static TW_DEVICE u32 parity(u32 n) { return n / STAGES % 2; }

  TW_DEVICE void init(int releases, int producers = 1) {
    for (int i = 0; i < STAGES; ++i) {
      full_barriers[i].init(producers);
      empty_barriers[i].init(releases);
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

  TW_DEVICE void release(u32 n, bool in_this_lane = true) { empty_barriers[stage(n)].arrive(in_this_lane); }
};

}  // namespace tw
