// A block fetches up to COLUMNS columns of one tile. TMA starts a row only at a multiple of 16 bytes, so the box is
// that much wider than they are, and the threads write out the part that was asked for.
#include <tilewright/tma.cuh>

using namespace tw;

using Element = CONFIG_ELEMENT;
constexpr int RANK = CONFIG_RANK;
constexpr int ALIGNED = 16 / sizeof(Element);
constexpr int LONGEST_SIDE = 256;

struct SharedMemory {
  Barrier loaded;
  alignas(128) Element box[1];  // as long as the launch makes it
};
extern __shared__ SharedMemory shared_memory[];

extern "C" __global__ void tma_gather(const __grid_constant__ TensorMap src, const int* origins, Element* out,
                                      Coord<RANK> shape, int rows, int width, int columns, int box_width) {
  SharedMemory& shared = shared_memory[0];
  const i64 tile = blockIdx.x;
  const int first_column = blockIdx.y * columns;
  Coord<RANK> origin;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) {  // any further out is just as empty, and might overflow
    const i64 start = i64(origins[tile * RANK + axis]) + (axis == RANK - 1 ? first_column : 0);
    origin[axis] = max(min(start, i64(shape[axis])), i64(-LONGEST_SIDE));
  }
  const int shift = origin[RANK - 1] & (ALIGNED - 1);
  origin[RANK - 1] -= shift;
  if (threadIdx.x == 0) {
    shared.loaded.init(1);
    fence_barrier_init();
    shared.loaded.arrive_expecting(rows * box_width * sizeof(Element));
    tma_load(shared.box, src, origin, shared.loaded);
  }
  __syncthreads();
  shared.loaded.wait(0);

  const Element* box = shared.box;
  const int count = min(columns, width - first_column);
  for (int i = threadIdx.x; i < rows * count; i += blockDim.x) {
    out[(tile * rows + i / count) * width + first_column + i % count] = box[i / count * box_width + shift + i % count];
  }
}
