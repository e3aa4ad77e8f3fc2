// The TMA unit's copies of boxes between a tensor and shared memory, for compute capability 9.0 and later.
//
// What docs/tma.md lists of it is public.
#pragma once
#include <tilewright/detail/barrier.cuh>

#if __CUDA_ARCH__ < 900
#error "TMA needs compute capability 9.0 or later"
#endif

namespace tw {

// Made by `tw.tma.TensorMap`, and taken as a `const __grid_constant__` parameter.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// A place or a shape, in elements and in torch's order of axes: the contiguous one is last.
template <int RANK>
struct Coord {
  static_assert(RANK >= 1 && RANK <= 5, "TMA has ranks 1 to 5");
  int at[RANK];

  TW_DEVICE int& operator[](int axis) { return at[axis]; }
  TW_DEVICE int operator[](int axis) const { return at[axis]; }
  TW_DEVICE int from_last(int i) const { return i < RANK ? at[RANK - 1 - i] : 0; }
};

// Where tile number `index` starts, when boxes cover `shape` with the last axis varying fastest.
template <int RANK>
TW_DEVICE Coord<RANK> tile_origin(u32 index, const Coord<RANK>& shape, const Coord<RANK>& box) {
  Coord<RANK> origin;
#pragma unroll
  for (int axis = RANK - 1; axis >= 0; --axis) {
    const u32 tiles = (shape[axis] - 1) / box[axis] + 1;
    origin[axis] = index % tiles * box[axis];
    index /= tiles;
  }
  return origin;
}

// How long L2 should keep what a load brings.
enum class CacheHint { NORMAL, EVICT_FIRST, EVICT_LAST };
enum class Reduction { ADD, MIN, MAX };

namespace detail {

TW_DEVICE u64 cache_policy(CacheHint hint) {
  u64 policy;
  if (hint == CacheHint::EVICT_FIRST) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else if (hint == CacheHint::EVICT_LAST) {
    asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

}  // namespace detail

// Spells an instruction for the RANK in scope. %0 to %5 are `map` and `origin`; the further operands start at %6.
// clang-format off
#define TW_TMA_AT_RANK(N, PLACE, NAME, BEFORE, AFTER, ...)                                              \
  if constexpr (RANK == N) {                                                                            \
    asm volatile(NAME "." #N "d" BEFORE "[%0, {" PLACE "}]" AFTER ";"                                   \
                 :                                                                                      \
                 : "l"(&map), "r"(origin.from_last(0)), "r"(origin.from_last(1)),                       \
                   "r"(origin.from_last(2)), "r"(origin.from_last(3)), "r"(origin.from_last(4)),        \
                   __VA_ARGS__                                                                          \
                 : "memory");                                                                           \
  }
#define TW_TMA(...)                                    \
  TW_TMA_AT_RANK(1, "%1", __VA_ARGS__)                 \
  TW_TMA_AT_RANK(2, "%1, %2", __VA_ARGS__)             \
  TW_TMA_AT_RANK(3, "%1, %2, %3", __VA_ARGS__)         \
  TW_TMA_AT_RANK(4, "%1, %2, %3, %4", __VA_ARGS__)     \
  TW_TMA_AT_RANK(5, "%1, %2, %3, %4, %5", __VA_ARGS__)
#define TW_TO_CLUSTER ".shared::cluster.global.mbarrier::complete_tx::bytes"
#if __CUDA_ARCH__ >= 1200  // where the cluster form is a call, not an instruction
#define TW_TO_SHARED ".shared::cta.global.mbarrier::complete_tx::bytes"
#else
#define TW_TO_SHARED TW_TO_CLUSTER
#endif

// One thread calls each of these. `box` is 128-byte aligned, and the origin's last coordinate 16-byte aligned.

// Brings the whole box, with the map's fill outside the tensor, and counts its bytes at `done`.
template <int RANK>
TW_DEVICE void tma_load(void* box, const TensorMap& map, Coord<RANK> origin, Barrier& done) {
  TW_TMA("cp.async.bulk.tensor", TW_TO_SHARED " [%6], ", ", [%7]", "r"(shared_address(box)), "r"(done.address()))
}

template <int RANK>
TW_DEVICE void tma_load(void* box, const TensorMap& map, Coord<RANK> origin, Barrier& done, CacheHint hint) {
  TW_TMA("cp.async.bulk.tensor", TW_TO_SHARED ".L2::cache_hint [%6], ", ", [%7], %8",
         "r"(shared_address(box)), "r"(done.address()), "l"(detail::cache_policy(hint)))
}

// The same, into `box` and `done` of each block of the cluster whose bit is set in `blocks`.
template <int RANK>
TW_DEVICE void tma_load_multicast(void* box, const TensorMap& map, Coord<RANK> origin, Barrier& done,
                                  unsigned short blocks, CacheHint hint = CacheHint::NORMAL) {
  TW_TMA("cp.async.bulk.tensor", TW_TO_CLUSTER ".multicast::cluster.L2::cache_hint [%6], ", ", [%7], %8, %9",
         "r"(shared_address(box)), "r"(done.address()), "h"(blocks), "l"(detail::cache_policy(hint)))
}

template <int RANK>
TW_DEVICE void tma_prefetch(const TensorMap& map, Coord<RANK> origin) {
  TW_TMA("cp.async.bulk.prefetch.tensor", ".L2.global ", "", "n"(0))
}

// Leaves out what lies past the tensor's end, but rounds that up to 16 bytes in a row. The origin must not be negative.
template <int RANK>
TW_DEVICE void tma_store(const TensorMap& map, Coord<RANK> origin, const void* box) {
  TW_TMA("cp.async.bulk.tensor", ".global.shared::cta.bulk_group ", ", [%6]", "r"(shared_address(box)))
}

// A store that combines each element, atomically, with the one that is there.
template <Reduction HOW, int RANK>
TW_DEVICE void tma_reduce(const TensorMap& map, Coord<RANK> origin, const void* box) {
  if constexpr (HOW == Reduction::ADD) {
    TW_TMA("cp.reduce.async.bulk.tensor", ".global.shared::cta.add.bulk_group ", ", [%6]", "r"(shared_address(box)))
  } else if constexpr (HOW == Reduction::MIN) {
    TW_TMA("cp.reduce.async.bulk.tensor", ".global.shared::cta.min.bulk_group ", ", [%6]", "r"(shared_address(box)))
  } else {
    TW_TMA("cp.reduce.async.bulk.tensor", ".global.shared::cta.max.bulk_group ", ", [%6]", "r"(shared_address(box)))
  }
}
// clang-format on

template <int RANK>
TW_DEVICE void tma_reduce_add(const TensorMap& map, Coord<RANK> origin, const void* box) {
  tma_reduce<Reduction::ADD>(map, origin, box);
}

TW_DEVICE void prefetch_descriptor(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Each thread that wrote a box calls this, before the synchronization that precedes the box's store. So does each that
// read a box, before the synchronization that precedes the next load into it.
TW_DEVICE void store_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Closes the group of stores that this thread has issued since its last commit.
TW_DEVICE void store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the latest PENDING groups have been read out of shared memory.
template <int PENDING>
TW_DEVICE void store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// This block's bit in a multicast mask.
TW_DEVICE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// All threads of all the cluster's blocks.
TW_DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

}  // namespace tw
