import re

import pytest
import torch

import tilewright as tw
from tile_kernels import TUTORIAL, TYPES, Move, Product, for_tile
from tilewright.runtime.signature import Signature

H100 = tw.planner.GPUS["h100"]
F16, BF16, F32, E4M3, E5M2 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2
# Each size of element meets each swizzle, in tiles of several boxes.
MOVES = [
    *(
        Move(dtype, 32, (swizzle or 16) * 3 // dtype.itemsize, swizzle, cluster)
        for dtype in (E4M3, BF16, F32, torch.int64)
        for swizzle, cluster in ((0, 2), (32, 1), (64, 4), (128, 2))
    ),
    *(Move(dtype, 16, 128 // dtype.itemsize, 128) for dtype in TYPES if dtype not in (E4M3, BF16, F32, torch.int64)),
    Move(F16, 528, 32, 64, cluster=2),  # taller than a box
    Move(F16, 8, 528, 0),  # and wider
    Move(F16, 64, 64, 32, cluster=8),
]
REDUCTIONS = [
    Move(dtype, 16, 64, swizzle, 2, how)
    for how, dtypes in (
        ("add", (F16, BF16, F32, torch.int32, torch.uint32, torch.uint64)),
        ("min", (F16, BF16, torch.int32, torch.uint32, torch.int64, torch.uint64)),
        ("max", (BF16, F16, torch.uint32, torch.int32, torch.uint64, torch.int64)),
    )
    for dtype, swizzle in zip(dtypes, (128, 64, 32, 0, 128, 64), strict=True)
]
PRODUCTS = [
    Product(BF16, BF16, BF16, 256, 128),
    Product(F16, F16, F32, 8, 16),
    Product(F16, F16, F16, 24, 96, "loaded", "rows"),
    Product(BF16, BF16, F32, 176, 48, "computed", "plain"),
    Product(BF16, BF16, BF16, 96, 32, "columns", "plain"),
    Product(F16, F16, F16, 128, 32, "half", "columns"),
    Product(F16, F16, E4M3, 32, 64, "columns", "columns"),
    Product(E4M3, E4M3, F32, 136, 256),
    Product(E5M2, E4M3, BF16, 64, 64, "loaded"),
    Product(E4M3, E5M2, F32, 40, 96, "computed", "rows"),
    Product(E5M2, E5M2, E5M2, 16, 32, "half"),
]


def name(case):
    return "-".join(str(field).removeprefix("torch.") for field in case)


def edges(move):
    """Whole tiles; part of one at both edges; rows that end within 16 bytes; and less than those 16."""
    chunk = 16 // move.dtype.itemsize
    rows, columns = move.rows, move.columns
    return [(rows, 2 * columns), (rows + 3, columns + chunk), (2 * rows - 1, 2 * columns - 1), (1, chunk - 1)]


def padded(*shape, dtype):
    """Random bytes, with rows that go on past the shape."""
    size = (*shape[:-2], shape[-2] + 1, (shape[-1] // 16 + 2) * 16 * dtype.itemsize)
    return torch.randint(2 if dtype == torch.bool else 256, size, dtype=torch.uint8, device="cuda").view(dtype)


def raw(tensor):
    return tensor.view(torch.uint8)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("move", MOVES, ids=name)
def test_tiles_are_loaded_multicast_and_stored_to_the_byte(move):
    blocks = max(move.cluster, 4)  # so that smaller groups share a cluster
    for rows, columns in edges(move):
        src = padded(rows, columns, dtype=move.dtype)[:rows, :columns]
        around = padded(blocks, rows, columns, dtype=move.dtype)
        expected, row_bytes = raw(around).clone(), columns * move.dtype.itemsize
        expected[:-1, :rows, :row_bytes] = raw(src)
        seen = raw(move(src, around[:-1, :rows, :columns], blocks))  # the last block stores outside the tensor
        assert torch.equal(raw(around), expected)
        assert (seen[:, :rows, :row_bytes] == raw(src)).all()
        assert not seen[:, rows:].any()
        assert not seen[:, :, row_bytes:].any()


@pytest.mark.gpu
@pytest.mark.hopper
def test_blocks_that_are_not_neighbours_share_a_tile():
    src, dst = torch.randn(70, 200, device="cuda").to(BF16), torch.zeros(4, 70, 200, device="cuda", dtype=BF16)
    Move(BF16, 32, 192, 128, 2)(src, dst, blocks=4, mask=tw.tma.multicast_mask((2, 2), (0, 0), axis=1))
    assert (dst == src).all()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("move", REDUCTIONS, ids=name)
def test_several_blocks_reduce_into_the_same_tiles(move):
    combine = {"add": lambda a, b: a + 4 * b, "min": torch.minimum, "max": torch.maximum}[move.how]
    for rows, columns in edges(move):
        src, dst = torch.randint(-30 * move.dtype.is_signed, 30, (2, 1, rows + 1, 144))  # their sums are exact
        found = dst.to(move.dtype).cuda()
        move(src.to(move.dtype).cuda()[0, :rows, :columns], found[:, :rows, :columns], blocks=4)
        dst[:, :rows, :columns] = combine(dst, src)[:, :rows, :columns]
        assert torch.equal(found.cpu().long(), dst)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("product", PRODUCTS, ids=name)
def test_mma_multiplies_every_kind_of_operand(product):
    a, b, found = product()
    exact = a.double() @ b.double()
    rounding = (exact.to(product.c).double() - exact).norm(dim=1) / exact.norm(dim=1)
    # Hopper keeps 14 bits of a sum of FP8 products.
    bound = max(2 * rounding.max(), 2**-10 if product.a.itemsize == 1 else 2**-20)
    assert ((found.double() - exact).norm(dim=1) / exact.norm(dim=1)).max() <= bound


@pytest.mark.parametrize("product", [PRODUCTS[3], PRODUCTS[9]], ids=name)
def test_a_product_compiles_without_a_warning(product):
    log = product.kernel.log("h100")
    assert "warning" not in log
    assert "Performance Loss" not in log


def test_the_manuals_product_compiles():
    (body,) = re.findall(r"```cpp\n(.*?)```", (TUTORIAL.parents[1] / "docs/kernels.md").read_text(), re.DOTALL)
    source = f"""#include <cuda_fp16.h>
    #include <tilewright/wgmma.cuh>
    __global__ void f() {{
      __shared__ tw::Tile<half, 64, 64> q, out_tile;
      __shared__ tw::Tile<half, 128, 64> k, v;
      tw::Accumulator<64> out = {{}};
      {body}
    }}"""
    log = tw.Kernel(source, "f").log("h100")
    assert not re.search("warning|Performance Loss", log)


@pytest.mark.targets
def test_every_width_of_mma_compiles():
    for n in range(8, 257, 8):
        assert f"m64n{n}k16.f32.f16.f16" in Product(F16, F16, F16, n, 16, ("rows", "loaded")[n % 16 // 8]).kernel.ptx(
            "h100"
        )


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "box", "swizzle"),
    [
        ((128, 64), BF16, {}, (128, 64), 128),
        ((512, 256), BF16, {}, (256, 64), 128),
        ((256, 96), F16, {"cluster": 4}, (64, 32), 64),
        ((264, 8), F32, {}, (88, 8), 32),
        ((8, 264), F16, {}, (8, 88), 0),
        ((8, 64), F32, {"swizzle": 0}, (8, 64), 0),
    ],
)
def test_for_tile_picks_the_box_and_swizzle_that_the_device_does(shape, dtype, options, box, swizzle):
    tensor_map = for_tile(torch.empty(3, 100, 64, dtype=dtype), shape, **options)
    assert (tensor_map.box, tensor_map._descriptor.swizzle) == ((1, *box), swizzle)
    arguments = ", ".join(map(str, ["float" if dtype == F32 else "short", *shape, *[0] * ("swizzle" in options)]))
    source = f"""#include <tilewright/tile.cuh>
    using Map = tw::TileMap<tw::Tile<{arguments}>, {options.get("cluster", 1)}>;
    static_assert(Map::BOX_ROWS == {box[0]} && Map::Tile::PANEL_WIDTH == {box[1]} && Map::Tile::SWIZZLE == {swizzle});
    __global__ void f() {{}}"""
    tw.Kernel(source, "f").ptx("h100")


@pytest.mark.parametrize(
    ("tensor", "shape", "options", "message"),
    [
        (torch.empty(64), (8, 8), {}, "at least two axes"),
        (torch.empty(8, 8), (8,), {}, r"must be the \(rows, columns\)"),
        (torch.empty(8, 8), (12, 8), {}, "a multiple of 8"),
        (torch.empty(8, 8), (8, 8), {"cluster": 2}, "with cluster=2, make them a multiple of 16"),
        (torch.empty(8, 8), (8, 8), {"cluster": 0}, "from 1 to 8 blocks"),
        (torch.empty(8, 8), (8, 6), {}, "24 bytes; make its columns a multiple of 4"),
        (torch.empty(8, 8), (8, 8), {"swizzle": 64}, r"one of \[32, 0\]"),
        (torch.empty(8, 7), (8, 8), {}, "pad the rows"),
    ],
)
def test_for_tile_names_what_cannot_be_tiled(tensor, shape, options, message):
    with pytest.raises(ValueError, match=message):
        for_tile(tensor, shape, **options)


MATRIX = torch.empty(64, 64, dtype=BF16)
TAKES = r"the kernel takes tiles of \(32, 192\) in torch.bfloat16, with cluster=2 and swizzle=128"


@pytest.mark.parametrize(
    ("given", "blocks", "message"),
    [
        (for_tile(MATRIX, (32, 64), 2), 2, rf"has tiles of \(32, 64\).*{TAKES}"),  # the same box
        (for_tile(MATRIX, (16, 192)), 2, TAKES),  # likewise
        (for_tile(MATRIX.half(), (32, 192), 2), 2, f"torch.float16.*{TAKES}"),
        (for_tile(MATRIX, (32, 192), 2, swizzle=64), 2, f"swizzle=64.*{TAKES}"),
        (for_tile(MATRIX[None], (32, 192), 2), 2, f"3 axes.*{TAKES}"),
        (tw.tma.TensorMap(MATRIX, (16, 64), swizzle=128), 2, f"must come from TensorMap.for_tile: {TAKES}"),
        (MATRIX, 2, "must come from"),
        (for_tile(MATRIX, (32, 192), 2), 1, "launch with cluster=2"),
    ],
)
def test_a_map_of_other_tiles_is_refused(given, blocks, message):
    signature = Signature.of(Move(BF16, 32, 192, 128, 2).kernel._binary(H100), H100)
    with pytest.raises((TypeError, ValueError), match=message):
        signature.convert([given, None, None, 1, 0], blocks)


@pytest.mark.parametrize(
    ("name", "message"), [("n::copies", "must be `const __grid_constant__`"), ("shares", "with its namespace")]
)
def test_a_map_that_would_not_reach_tma_is_refused(name, message):
    source = """#include <tilewright/tile.cuh>
    namespace n {
    using Map = tw::TileMap<tw::Tile<short, 8, 64>>;
    extern __shared__ Map::Tile tiles[];
    __global__ void copies(Map map) { tw::store_tile(map, {0, 0}, tiles[0]); }
    extern "C" __global__ void shares(const __grid_constant__ Map map) { tw::store_tile(map, {0, 0}, tiles[1]); }
    }"""
    signature = Signature.of(tw.Kernel(source, name)._binary(H100), H100)
    assert signature.has_extern_shared
    with pytest.raises(TypeError, match=message):
        signature.convert([for_tile(MATRIX.view(torch.int16), (8, 64))], 1)


def test_the_users_macros_do_not_reach_our_headers():
    source = """#define WARP_SIZE 64
    #include <tilewright/pipeline.cuh>  // which has a STAGES of its own
    #include <tilewright/wgmma.cuh>
    static_assert(STAGES == 3 && N == 8 && WARP_SIZE == 64 && __LINE__ == 4);
    __global__ void f() { __shared__ tw::Pipeline<STAGES> ring; ring.init(1); }"""
    assert tw.Kernel(source, "f", defines={"STAGES": 3, "N": 8}).resources("h100").shared_bytes == 48


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_launch_itself_refuses_it():
    with pytest.raises(ValueError, match=TAKES):
        Move(BF16, 32, 192, 128, 2)(MATRIX.cuda().half(), MATRIX.cuda()[None], blocks=2)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("Tile<float, 12, 8> t;", "a multiple of 8 rows"),
        ("Tile<float, 8, 6> t;", "a multiple of 16 bytes"),
        ("TileMap<Tile<float, 8, 8>, 2> m;", "each loads a multiple of 8 rows"),
        ("store_tile(at<TileMap<Tile<float, 8, 8>>>(), {1}, at<Tile<float, 8, 8>>());", "an index for each"),
        (
            "reduce_tile<Reduction::MIN>(at<TileMap<Tile<float, 8, 8>>>(), {0, 0}, at<Tile<float, 8, 8>>());",
            "min and max",
        ),
        ("MMA(64, Float16, 128, 64, Float16, 64, 64)", "a has 64 rows"),
        ("MMA(32, Float16, 64, 64, Float16, 32, 64)", r"is transposed\(b\) meant"),
        ("MMA(64, Float16, 64, 32, Float16, 64, 64)", "as many columns as b has rows"),
        ("MMA(64, Float16, 64, 64, BFloat16, 64, 64)", "both in float16"),
        ("MMA(64, float, 64, 64, float, 64, 64)", "both in float16"),
        ("MMA(64, Float8, 64, 64, Float8, 64, 64)", "in FP8 the depth runs along"),
        ("MMA(320, Float16, 64, 64, Float16, 64, 320)", "up to 256"),
        ("MMA(8, Float16, 64, 16, Float16, 16, 8)", "needs a swizzled tile"),
        ("Accumulator<64>().store(at<Tile<float, 64, 32>>());", "smaller than the accumulator"),
        ("Accumulator<12> d;", "a multiple of 8 columns"),
        ("Accumulator<8>().store(row_part<64>(at<Tile<float, 128, 8>>(), 1));", "a part is only an operand"),
        ("wgmma::mma(at<Accumulator<64>>(), at<Accumulator<64>>(), at<Tile<Float16, 64, 64>>());", "as a Fragment"),
    ],
)
def test_a_shape_that_cannot_work_says_why_in_the_first_error(code, message):
    source = f"""#include <tilewright/wgmma.cuh>
    using namespace tw;
    template <class T> __device__ T& at();
    #define MMA(N, A, I, J, B, K, L) wgmma::mma(at<Accumulator<N>>(), at<Tile<A, I, J>>(), at<Tile<B, K, L>>());
    __global__ void f() {{ {code} }}"""
    with pytest.raises(RuntimeError) as failure:
        tw.Kernel(source, "f").ptx("h100")
    assert re.search(f"static assertion failed.*{message}", re.search("error: .*", str(failure.value))[0])
