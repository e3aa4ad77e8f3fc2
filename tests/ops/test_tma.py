import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright.hardware.gpus import GPUS
from tilewright.ops.tma import launcher
from tilewright.ops.tma.api import REDUCIBLE
from tilewright.runtime import tensor_map

DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.int64]
GUARD = 77


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hopper])])
def device(request):
    return request.param


def numbers(shape, dtype, device):
    return torch.randint(0, 20, shape, device=device).to(dtype)


def padded_view(shape, dtype, device, order):
    """A view of this shape, with its outer axes in `order` in memory and guard values all round; and its storage."""
    stored = [shape[axis] + 1 for axis in order] + [(shape[-1] // 16 + 2) * 16]
    storage = torch.full(stored, GUARD, dtype=dtype, device=device)
    view = storage.permute(*map(order.index, range(len(order))), -1)
    return view[(*(slice(1, None) for _ in order), slice(16, 16 + shape[-1]))], storage


shapes = st.tuples(st.lists(st.integers(1, 5), max_size=4), st.sampled_from([1, 5, 16, 100, 257, 1001, 5000]))


@given(shapes, st.sampled_from(DTYPES), st.randoms())
def test_copy_between_any_views_writes_nothing_else(device, shape, dtype, draw):
    shape = (*shape[0], shape[1])
    orders = [draw.sample(range(len(shape) - 1), len(shape) - 1) for _ in range(2)]
    (src, _), (dst, storage) = (padded_view(shape, dtype, device, order) for order in orders)
    src.copy_(numbers(shape, dtype, device))
    assert tw.tma.copy(src, dst) is dst
    assert torch.equal(dst, src)
    assert (storage != GUARD).sum() == src.numel()


@pytest.mark.parametrize("shape", [(0, 3), (1,), (7, 9), (3_000_001,), (600, 7, 1000)])
def test_copy_of_contiguous_tensors_of_any_size(device, shape):
    src = numbers(shape, torch.float16, device)
    assert torch.equal(tw.tma.copy(src), src)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(16, 16), (528, 400), (3, 1, 2, 48, 144), (0, 16)])
def test_transpose(device, dtype, shape):
    src = numbers(shape, dtype, device)
    out = tw.tma.transpose(src)
    assert out.is_contiguous()
    assert torch.equal(out, src.mT)


def test_copy_between_the_halves_of_one_matrix(device):
    left, right = numbers((9, 16), torch.float32, device).chunk(2, 1)
    assert torch.equal(tw.tma.copy(left, right), left)


def test_a_repeated_call_follows_its_tensors_and_still_refuses_an_overlap(device):
    """A row of 1,001 is moved in three parts: rows of 256, the rest, and its last bytes."""
    flat = numbers((7, 1008), torch.float32, device)
    expected = flat.clone()
    for source, target in [(0, 1), (3, 2), (1, 5)]:
        tw.tma.reduce(flat[target, :1001], flat[source, :1001])
        expected[target, :1001] += expected[source, :1001]
        assert torch.equal(tw.tma.broadcast(flat[source], 3), expected[source].expand(3, -1))
        assert torch.equal(tw.tma.transpose(flat[source].view(36, 28)), expected[source].view(36, 28).T)
    assert torch.equal(flat, expected)
    with pytest.raises(ValueError, match="overlap"):
        tw.tma.reduce(flat.view(-1)[1000:2001], flat[0, :1001])


def test_a_conjugate_view_is_conjugated(device):
    src = torch.randn(8, 8, dtype=torch.complex64, device=device).conj()
    assert torch.equal(tw.tma.transpose(src), src.T)


@pytest.mark.parametrize("copies", [0, 1, 3, 8, 21])
@pytest.mark.parametrize("shape", [(8,), (1000, 72), (2, 3, 4, 5, 8)])
def test_broadcast(device, copies, shape):
    src = numbers(shape, torch.float16, device)
    assert torch.equal(tw.tma.broadcast(src, copies), src.expand(copies, *shape))


@pytest.mark.parametrize("parts", [None, 1, 5])
@pytest.mark.parametrize(
    ("op", "dtype"), [(op, dtype) for op, dtypes in REDUCIBLE.items() for dtype in dtypes], ids=str
)
def test_reduce(device, op, dtype, parts):
    dst, storage = padded_view((9, 1001), dtype, device, [0])
    src, _ = padded_view((parts or 1, 9, 1001), dtype, device, [0, 1])
    dst.copy_(numbers(dst.shape, dtype, device) - 10)
    src.copy_(numbers(src.shape, dtype, device) - 10)
    expected = {"add": torch.sum, "min": torch.amin, "max": torch.amax}[op](torch.cat([dst[None], src]), 0)
    tw.tma.reduce(dst, src if parts else src[0], op)
    assert torch.equal(dst, expected.to(dtype))
    assert (storage != GUARD).sum() == dst.numel()


@given(st.lists(st.integers(1, 4), max_size=4), st.sampled_from([1, 3, 16, 300]), st.sampled_from(DTYPES))
def test_gather_tiles_from_anywhere(device, sides, width, dtype):
    box, shape = (*sides, width), (*(5 for _ in sides), 336)
    if 2 * torch.Size(sides).numel() * min(width + 16, 144) * dtype.itemsize > 96 * 1024:
        box = (*(1 for _ in sides), width)
    src = numbers(shape, dtype, device) + 1
    origins = torch.stack([torch.randint(-side, size + 1, (12,)) for side, size in zip(box, shape, strict=True)], 1)
    padded = F.pad(src, [side for side in reversed(box) for _ in "lr"])
    expected = [
        padded[tuple(slice(at + s, at + 2 * s) for at, s in zip(o, box, strict=True))] for o in origins.tolist()
    ]
    assert torch.equal(tw.tma.gather_tiles(src, origins.int().to(device), box), torch.stack(expected))


def test_gather_tiles_far_outside(device):
    origins = torch.tensor([[0, 2**31 - 1], [-(2**31), 0], [0, -(2**31)], [0, -301]], dtype=torch.int32, device=device)
    assert not tw.tma.gather_tiles(torch.ones(8, 8, device=device), origins, (2, 300)).any()


@pytest.mark.parametrize(
    ("shape", "coord", "axis", "mask"),
    [
        ((4,), (2,), 0, 0b1111),
        ((2, 2), (1, 1), 0, 0b1100),
        ((2, 2), (1, 0), 1, 0b1010),
        ((2, 2, 2), (1, 1, 0), 2, 0x88),
    ],
)
def test_multicast_mask(shape, coord, axis, mask):
    assert tw.tma.multicast_mask(shape, coord, axis) == mask


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.tma.copy(x.T), "last axis has stride 16.*in src"),
        (lambda x: tw.tma.copy(x[:, 1:9]), "starts 4 bytes past"),
        (lambda x: tw.tma.copy(x.clone(), x[:1].expand_as(x)), "share memory"),
        (lambda x: tw.tma.copy(x[:-1, 4:12], x[1:, :8]), "overlap"),
        (lambda x: tw.tma.reduce(x[0], x), "overlap"),
        (lambda x: tw.tma.transpose(x[:7]), "stride of 28 bytes.*in the result"),
        (lambda x: tw.tma.transpose(x[0]), "from 2 to 5"),
        (lambda x: tw.tma.reduce(x, x.clone(), "max"), "TMA has 'max' for torch.float16"),
        (lambda x: tw.tma.reduce(x, x[:4]), "or that after one more axis"),
        (lambda x: tw.tma.gather_tiles(x, x[:, :2].int(), (256, 128)), "bytes of shared memory"),
        (lambda x: tw.tma.multicast_mask((2, 2), (2, 0), 0), "must lie in a cluster"),
    ],
)
def test_what_tma_cannot_serve_says_why(device, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.zeros(16, 16, device=device))


def test_a_card_without_tma_is_named(monkeypatch):
    monkeypatch.setattr(tensor_map, "gpu_of", lambda device: GPUS["rtx4090"])
    with pytest.raises(ValueError, match=r"TMA needs compute capability 9.0, and NVIDIA GeForce RTX 4090 has 8.9"):
        launcher.transpose(torch.zeros(16, 16))


def all_of_them(x, origins):
    total = tw.tma.reduce(tw.tma.copy(x), tw.tma.broadcast(tw.tma.transpose(x), 2))
    return tw.tma.gather_tiles(total, origins, (3, 5))


def test_they_compile_to_one_graph_and_replay(device, monkeypatch):
    monkeypatch.undo()
    x, origins = numbers((16, 16), torch.float32, device), torch.tensor([[1, 2]], dtype=torch.int32, device=device)
    compiled = torch.compile(all_of_them, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, origins)[0], (x + 2 * x.T)[1:4, 2:7])
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = all_of_them(x, origins)
        x += 1
        graph.replay()
        assert torch.equal(out[0], (x + 2 * x.T)[1:4, 2:7])


@pytest.mark.gpu
@pytest.mark.hopper
def test_past_2_to_the_31_elements():
    src = torch.randint(0, 255, (2**31 + 48,), dtype=torch.uint8, device="cuda")
    assert torch.equal(tw.tma.copy(src)[-9999:], src[-9999:])


@pytest.mark.parametrize(
    ("rank", "card"),
    [
        pytest.param(rank, card, marks=() if (rank, card) == (3, "h100") else pytest.mark.targets)
        for rank in range(1, 6)
        for card in ("h100", "b200", "rtx5090")
    ],
)
def test_the_instructions_are_in_the_code(rank, card):
    to_cluster = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    load = to_cluster.replace("::cluster", "::cta") if card == "rtx5090" else to_cluster
    store = f"cp.async.bulk.tensor.{rank}d.global.shared::cta"
    kernels = [
        (launcher.move_kernel(rank, "copy"), [load, store, "mbarrier.try_wait", "wait_group.read 0"]),
        (
            launcher.broadcast_kernel(rank, 4, multicast=True),
            [f"{to_cluster}.multicast::cluster", "barrier.cluster", store],
        ),
        (launcher.gather_kernel(rank, 2), [load]),
    ]
    for op in ("add", "min", "max"):
        kernels.append(
            (launcher.move_kernel(rank, op), [f"cp.reduce.async.bulk.tensor.{rank}d.global.shared::cta.{op}"])
        )
    if rank > 1:
        kernels.append((launcher.transpose_kernel(rank, 2 ** (rank - 2)), [load, "fence.proxy.async", store]))
    for kernel, instructions in kernels:
        binary = kernel._build(GPUS[card])
        assert binary.resources.spill_bytes == 0
        assert binary.resources.stack_bytes == 0 or (card, kernel.name) == ("rtx5090", "tma_broadcast")  # a call there
        assert [instruction for instruction in instructions if instruction not in binary.ptx] == []
