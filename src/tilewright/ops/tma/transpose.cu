// Swaps the last two axes. A block loads a few square boxes, 128 bytes wide and swizzled, turns each in place, and
// stores it at the mirrored origin. A box is 8 x 8 cells of 16-byte rows; a thread turns one cell in its registers.
#include <tilewright/tile.cuh>

using namespace tw;

using Element = CONFIG_ELEMENT;
constexpr int RANK = CONFIG_RANK;
constexpr int BOXES_DOWN = CONFIG_BOXES_DOWN;
constexpr int BOXES_ACROSS = CONFIG_BOXES_ACROSS;
constexpr int BOXES = BOXES_DOWN * BOXES_ACROSS;
constexpr int CELLS = 8;  // along a box's side
constexpr int CELL = 16 / sizeof(Element);
constexpr int SIDE = CELLS * CELL;

struct alignas(16) CellRow {
  Element at[CELL];
};

using Box = Tile<Element, SIDE, SIDE>;

TW_DEVICE CellRow& at(Box& box, int row, int cell) { return reinterpret_cast<CellRow&>(box(row, cell * CELL)); }

struct SharedMemory {
  Box boxes[BOXES];  // each belongs to 64 threads
  Barrier loaded[BOXES];
};
extern __shared__ SharedMemory shared_memory[];

extern "C" __global__ void __launch_bounds__(BOXES * CELLS * CELLS, 4)  // left to itself, ptxas spills for bytes
    tma_transpose(const __grid_constant__ TensorMap src, const __grid_constant__ TensorMap dst, Coord<RANK> shape,
                  Coord<RANK> tile) {
  const int index = threadIdx.x / (CELLS * CELLS);
  const bool leads = threadIdx.x % (CELLS * CELLS) == 0;
  Box& box = shared_memory->boxes[index];
  Barrier& loaded = shared_memory->loaded[index];
  Coord<RANK> origin = tile_origin(blockIdx.x, shape, tile);
  const int row = origin[RANK - 2] += index / BOXES_ACROSS * SIDE;
  const int column = origin[RANK - 1] += index % BOXES_ACROSS * SIDE;
  if (leads) {
    loaded.init(1);
    fence_barrier_init();
    loaded.arrive_expecting(sizeof(Box));
    tma_load(&box, src, origin, loaded);
  }
  __syncthreads();
  loaded.wait(0);

  // Along diagonals, so that eight neighbouring threads differ in the cell that they read and in the one they write.
  const int down = threadIdx.x % CELLS;
  const int across = (threadIdx.x + threadIdx.x / CELLS) % CELLS;
  CellRow cell[CELL];
#pragma unroll
  for (int i = 0; i < CELL; ++i) {
    cell[i] = at(box, down * CELL + i, across);
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < CELL; ++j) {
    CellRow turned;
#pragma unroll
    for (int i = 0; i < CELL; ++i) {
      turned.at[i] = cell[i].at[j];
    }
    at(box, across * CELL + j, down) = turned;
  }
  store_fence();
  __syncthreads();

  if (leads) {
    origin[RANK - 2] = column;
    origin[RANK - 1] = row;
    tma_store(dst, origin, &box);
    store_commit();
    store_wait<0>();
  }
}
