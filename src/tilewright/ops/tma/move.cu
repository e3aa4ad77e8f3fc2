// Copies or reduces one view into another, a box to a block. No thread touches the data, so a block has only one.
#include <tilewright/tma.cuh>

using namespace tw;

constexpr int RANK = CONFIG_RANK;

extern __shared__ __align__(128) char box[];

extern "C" __global__ void tma_move(const __grid_constant__ TensorMap src, const __grid_constant__ TensorMap dst,
                                    Coord<RANK> shape, Coord<RANK> sides, int box_bytes) {
  __shared__ Barrier loaded;
  const Coord<RANK> origin = tile_origin(blockIdx.x, shape, sides);
  loaded.init(1);
  fence_barrier_init();
  loaded.arrive_expecting(box_bytes);
#ifdef CONFIG_REDUCTION
  // L2 does the arithmetic, and is slow at it when it must fetch the line first. So src must not push those out.
  tma_load(box, src, origin, loaded, CacheHint::EVICT_FIRST);
  tma_prefetch(dst, origin);
  loaded.wait(0);
  tma_reduce<Reduction::CONFIG_REDUCTION>(dst, origin, box);
#else
  tma_load(box, src, origin, loaded);
  loaded.wait(0);
  tma_store(dst, origin, box);
#endif
  store_commit();
  store_wait<0>();
}
