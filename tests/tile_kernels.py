"""Kernels as a user would write them over the public headers, for the tests and for compute-sanitizer."""

import runpy
from math import ceil
from pathlib import Path
from typing import NamedTuple

import torch

import tilewright as tw

for_tile = tw.tma.TensorMap.for_tile
TUTORIAL = Path(__file__).parents[1] / "examples/tutorial"
STEPS = runpy.run_path(TUTORIAL / "run.py")
KERNELS = {"move_tiles", "multiply_tiles", "copy", "gemm"}
TYPES = {
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.float8_e4m3fn: "__nv_fp8_e4m3",
    torch.float8_e5m2: "__nv_fp8_e5m2",
    torch.int8: "signed char",
    torch.uint8: "unsigned char",
    torch.int16: "short",
    torch.int32: "int",
    torch.uint32: "unsigned",
    torch.int64: "long long",
    torch.uint64: "unsigned long long",
    torch.bool: "bool",
    torch.complex64: "float2",
}


def declared(**names):
    lines = (
        f"using {name} = {TYPES[value]};" if value in TYPES else f"constexpr int {name} = {value};"
        for name, value in names.items()
    )
    return "\n".join(["#include <cuda_bf16.h>", "#include <cuda_fp16.h>", "#include <cuda_fp8.h>", *lines, ""])


# Each block of a cluster shows what it got in `seen`, and sends it on to its own matrix of `dst`.
MOVE = """
#include <tilewright/tile.cuh>

using Tile = tw::Tile<T, ROWS, COLUMNS, SWIZZLE>;

template <int HOW, class Map>
__device__ void send(const Map& dst, const Tile& tile, int copies) {
  if constexpr (HOW < 0) {
    tw::store_tile(dst, {blockIdx.x, blockIdx.y, blockIdx.z}, tile);
  } else {
    tw::reduce_tile<tw::Reduction(HOW)>(dst, {blockIdx.x % copies, blockIdx.y, blockIdx.z}, tile);
  }
  tw::store_wait<0>();
}

extern "C" __global__ void move_tiles(const __grid_constant__ tw::TileMap<Tile, BLOCKS> src,
                                      const __grid_constant__ tw::TileMap<Tile, 1, 3> dst, T* seen, int copies,
                                      int mask) {
  static_assert(sizeof(Tile) == ROWS * COLUMNS * sizeof(T));
  __shared__ Tile tile;
  __shared__ tw::Barrier loaded;
  if (threadIdx.x == 0) {
    loaded.init(1);
    tw::fence_barrier_init();
  }
  tw::cluster_sync();
  if (threadIdx.x == 0 && !mask) tw::load_tile(tile, src, {blockIdx.y, blockIdx.z}, loaded);
  if (threadIdx.x == 0 && mask) tw::load_tile(tile, src, {blockIdx.y, blockIdx.z}, loaded, mask << blockIdx.x % 2);
  loaded.wait(0);
  for (int i = threadIdx.x; i < ROWS * COLUMNS; i += blockDim.x) {
    const int row = (blockIdx.x * gridDim.y + blockIdx.y) * ROWS + i / COLUMNS;
    seen[(row * gridDim.z + blockIdx.z) * COLUMNS + i % COLUMNS] = tile(i / COLUMNS, i % COLUMNS);
  }
  if (threadIdx.x == 0) send<REDUCTION>(dst, tile, copies);
  tw::cluster_sync();
}"""


class Move(NamedTuple):
    dtype: torch.dtype
    rows: int
    columns: int
    swizzle: int
    cluster: int = 1
    how: str = "store"

    @property
    def kernel(self):
        how = ("store", "add", "min", "max").index(self.how) - 1
        shape = declared(ROWS=self.rows, COLUMNS=self.columns, SWIZZLE=self.swizzle, BLOCKS=self.cluster)
        return tw.Kernel(declared(T=self.dtype, REDUCTION=how) + shape + MOVE, "move_tiles")

    def __call__(self, src, dst, blocks, mask=0):
        """Returns what each of `blocks` blocks saw, with a further row and column of tiles outside the tensor."""
        tile = (self.rows, self.columns)
        grid = (blocks, ceil(src.shape[0] / self.rows) + 1, ceil(src.shape[1] / self.columns) + 1)
        seen = torch.ones(
            blocks, grid[1] * self.rows, grid[2] * self.columns * src.itemsize, dtype=torch.uint8, device="cuda"
        )
        maps = for_tile(src, tile, self.cluster, swizzle=self.swizzle), for_tile(dst, tile, swizzle=self.swizzle)
        self.kernel.launch(grid, 64, *maps, seen, len(dst), mask, cluster=blocks)
        return seen.view(src.dtype)


# A tile of each of a and b is loaded as it lies. LEFT and RIGHT make the operands of them, for warpgroup `group`.
PRODUCT = """
#include <tilewright/wgmma.cuh>
using namespace tw;
using ATile = Tile<A, A_ROWS, A_COLUMNS>;
using BTile = Tile<B, B_ROWS, B_COLUMNS>;
using CTile = Tile<C, 128, N>;
struct Shared { ATile a; BTile b; CTile c; Barrier loaded; };
extern __shared__ Shared shared[];

template <class Matrix>
__device__ auto loaded(const Matrix& a, int group) {
  Fragment<A, A_COLUMNS> fragment;
  fragment.load(a, 64 * group);
  return fragment;
}
template <class Matrix>
__device__ auto computed(const Matrix& a, int group) {
  Accumulator<A_COLUMNS> values = {};
  values.map([&](float, int row, int column) { return float(a(64 * group + row, column)); });
  return Fragment<A, A_COLUMNS>(values);
}

extern "C" __global__ void
multiply_tiles(const __grid_constant__ TileMap<ATile> a_map, const __grid_constant__ TileMap<BTile> b_map,
               const __grid_constant__ TileMap<CTile> c_map) {
  auto& [a, b, c, done] = shared[0];
  const int group = warpgroup();
  if (threadIdx.x + threadIdx.y == 0) {
    done.init(2);
    fence_barrier_init();
    load_tile(a, a_map, {0, 0}, done);
    load_tile(b, b_map, {0, 0}, done);
  }
  __syncthreads();
  done.wait(0);
  Accumulator<N> sums;
  const auto& left = LEFT;
  wgmma::mma(sums, left, RIGHT, false);
  wgmma::mma(sums, left, RIGHT);
  wgmma::wait<0>(sums);
  sums.map([](float twice, int, int) { return twice / 2; });
  sums.store(c, 64 * group);
  store_fence();
  __syncthreads();
  if (threadIdx.x + threadIdx.y == 0) {
    store_tile(c_map, {0, 0}, c);
    store_wait<0>();
  }
}"""
# The C++, the shape that it needs for a product of 128 x k by k x n, and the same in torch.
LEFTS = {
    "rows": ("row_part<64>(a, group)", lambda k: (128, k), lambda a: a),
    "columns": ("transposed(column_part<64>(a, group))", lambda k: (k, 128), lambda a: a.T),
    "half": (
        "column_part<A_COLUMNS / 2>(row_part<64>(a, group), 1)",
        lambda k: (128, 2 * k),
        lambda a: a.chunk(2, 1)[1],
    ),
    "loaded": ("loaded(a, group)", lambda k: (128, k), lambda a: a),
    "computed": ("computed(a, group)", lambda k: (128, k), lambda a: a),
}
RIGHTS = {
    "plain": ("b", lambda k, n: (k, n), lambda b: b),
    "transposed": ("transposed(b)", lambda k, n: (n, k), lambda b: b.T),
    "columns": ("column_part<N>(b, 1)", lambda k, n: (k, 2 * n), lambda b: b.chunk(2, 1)[1]),
    "rows": ("transposed(row_part<N>(b, 1))", lambda k, n: (2 * n, k), lambda b: b.chunk(2)[1].T),
}


class Product(NamedTuple):
    a: torch.dtype
    b: torch.dtype
    c: torch.dtype
    n: int
    k: int
    left: str = "rows"
    right: str = "transposed"

    @property
    def shapes(self):
        return LEFTS[self.left][1](self.k), RIGHTS[self.right][1](self.k, self.n)

    @property
    def kernel(self):
        (a_rows, a_columns), (b_rows, b_columns) = self.shapes
        types = declared(A=self.a, B=self.b, C=self.c)
        sides = declared(N=self.n, A_ROWS=a_rows, A_COLUMNS=a_columns, B_ROWS=b_rows, B_COLUMNS=b_columns)
        operands = {"LEFT": LEFTS[self.left][0], "RIGHT": RIGHTS[self.right][0]}
        return tw.Kernel(types + sides + PRODUCT, "multiply_tiles", defines=operands)

    def __call__(self):
        """The operands, as matrices to multiply, and the kernel's result."""
        a, b = (torch.randn(shape, device="cuda").to(dtype) for shape, dtype in zip(self.shapes, self, strict=False))
        c = torch.full((128, self.n), torch.nan, device="cuda").to(self.c)
        self.kernel.launch(1, (32, 8), *(for_tile(x, x.shape) for x in (a, b, c)), shared_bytes=220 * 1024)
        return LEFTS[self.left][2](a), RIGHTS[self.right][2](b), c


def under_sanitizer():
    """Tensors end where their allocations do, so that a step past an edge shows."""

    def ragged(*shape, dtype=torch.bfloat16):
        """Its last row has no padding."""
        strides = torch.empty(*shape[:-1], -(-shape[-1] // 16) * 16, device="meta").stride()
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda").fill_(1)

    for move in (
        Move(torch.float8_e4m3fn, 32, 48, 0, 2),
        Move(torch.bfloat16, 32, 48, 32, 1, "max"),
        Move(torch.float32, 32, 48, 64, 4, "add"),
        Move(torch.int64, 32, 48, 128, 2, "min"),
    ):
        move(ragged(35, 67, dtype=move.dtype), ragged(3, 35, 67, dtype=move.dtype), blocks=4)
    Product(torch.float16, torch.float16, torch.float16, 24, 96, "loaded", "rows")()
    Product(torch.float8_e4m3fn, torch.float8_e5m2, torch.float32, 40, 96, "computed", "rows")()
    STEPS["copy"](ragged(40, 300), ragged(40, 300))
    for step in ("multiply", "specialize", "gemm"):
        STEPS[step](ragged(130, 330), ragged(259, 330), ragged(130, 259))
