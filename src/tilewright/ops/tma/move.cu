// Copies or reduces one view into another, box by box. No thread touches the data, so one drives the whole block:
// it keeps loads running into a ring of STAGES buffers, and stores each as it arrives.
#include <tilewright/tma.cuh>

using namespace tw;

constexpr int RANK = CONFIG_RANK;
constexpr int STAGES = CONFIG_STAGES;
constexpr int STAGE_BYTES = CONFIG_STAGE_BYTES;

struct SharedMemory {
  alignas(128) char boxes[STAGES][STAGE_BYTES];  // busy from a load's start until its store has been read
  Barrier loaded[STAGES];
};
extern __shared__ SharedMemory shared_memory[];

extern "C" __global__ void tma_move(const __grid_constant__ TensorMap src, const __grid_constant__ TensorMap dst,
                                    Coord<RANK> shape, Coord<RANK> box, int box_bytes, int tiles) {
  SharedMemory& shared = shared_memory[0];
  for (Barrier& barrier : shared.loaded) {
    barrier.init(1);
  }
  fence_barrier_init();

  const int count = (tiles - 1 - blockIdx.x) / gridDim.x + 1;
  const auto origin = [&](int n) { return tile_origin(blockIdx.x + n * gridDim.x, shape, box); };
  const auto load = [&](int n) {
    shared.loaded[n % STAGES].arrive_expecting(box_bytes);
    tma_load(shared.boxes[n % STAGES], src, origin(n), shared.loaded[n % STAGES], CacheHint::CONFIG_HINT);
  };

  for (int n = 0; n < min(count, STAGES); ++n) {
    load(n);
  }
  for (int n = 0; n < count; ++n) {
    shared.loaded[n % STAGES].wait(n / STAGES % 2);
#ifdef CONFIG_REDUCTION
    tma_reduce<Reduction::CONFIG_REDUCTION>(dst, origin(n), shared.boxes[n % STAGES]);
#else
    tma_store(dst, origin(n), shared.boxes[n % STAGES]);
#endif
    store_commit();
    if (n > 0 && n - 1 + STAGES < count) {
      store_wait<1>();  // for the store before this one, which has had time to finish
      load(n - 1 + STAGES);
    }
  }
  store_wait<0>();
}
