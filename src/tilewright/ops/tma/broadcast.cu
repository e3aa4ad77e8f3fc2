// A cluster takes one box of the source. Its first block reads it into every block's shared memory, and each block
// stores its share of the copies. Axis 0 of both maps counts the copies; the source's has stride 0.
#include <tilewright/tma.cuh>

using namespace tw;

constexpr int RANK = CONFIG_RANK;
constexpr int CLUSTER = CONFIG_CLUSTER;
constexpr bool MULTICAST = CONFIG_MULTICAST;  // without it each block reads for itself, for comparison

struct SharedMemory {
  alignas(128) char box[CONFIG_STAGE_BYTES];
  Barrier loaded;
};
extern __shared__ SharedMemory shared_memory[];

extern "C" __global__ void tma_broadcast(const __grid_constant__ TensorMap src, const __grid_constant__ TensorMap dst,
                                         Coord<RANK> shape, Coord<RANK> box, int box_bytes) {
  SharedMemory& shared = shared_memory[0];
  Coord<RANK> origin = tile_origin(blockIdx.x / CLUSTER, shape, box);
  shared.loaded.init(1);
  fence_barrier_init();
  shared.loaded.arrive_expecting(box_bytes);
  if constexpr (MULTICAST) {
    cluster_sync();  // every barrier is ready
    if (cluster_rank() == 0) tma_load_multicast(shared.box, src, origin, shared.loaded, (1 << CLUSTER) - 1);
  } else {
    tma_load(shared.box, src, origin, shared.loaded);
  }

  shared.loaded.wait(0);
  for (origin[0] = blockIdx.x % CLUSTER; origin[0] < shape[0]; origin[0] += CLUSTER) {
    tma_store(dst, origin, shared.box);
  }
  store_commit();
  if constexpr (MULTICAST) cluster_sync();  // the first block outlives its load
  store_wait<0>();
}
