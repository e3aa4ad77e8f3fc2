"""Random cases of `tw.tma`, whose results are all exact."""

import itertools

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.ops.tma.api import REDUCIBLE

DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.int64)


def copy(case):
    values = _numbers(_shape(case), case.dtype(DTYPES))
    dst = _place(case, values + 1, written=True)
    assert tw.tma.copy(_place(case, values), dst) is dst
    assert torch.equal(dst.cpu(), values)


def reduce(case):
    op = case.in_turn(*REDUCIBLE)
    dtype, shape, stacked = case.dtype(REDUCIBLE[op]), _shape(case, most_axes=4), case.chance(0.5)
    parts = _numbers((1 + (case.length(1, 6) if stacked else 1), *shape), dtype, 30) - 15  # no sum is rounded
    dst = _place(case, parts[0], written=True)
    tw.tma.reduce(dst, _place(case, parts[1:] if stacked else parts[1]), op)
    expected = {"add": torch.sum, "min": torch.amin, "max": torch.amax}[op](parts.double(), 0)
    assert torch.equal(dst.cpu().double(), expected)


def broadcast(case):
    dtype = case.dtype(DTYPES)
    values, copies = _numbers(_shape(case, most_axes=4, multiple=16 // dtype.itemsize), dtype), case.size(1, 11)
    assert torch.equal(tw.tma.broadcast(_place(case, values), copies).cpu(), values.expand(copies, *values.shape))


def transpose(case):
    dtype = case.dtype(DTYPES)
    outer = [case.length(1, 3) for _ in range(case.in_turn(0, 1, 2, 3))]
    values = _numbers((*outer, case.length(1, 20) * 16 // dtype.itemsize, case.length(1, 300)), dtype)
    assert torch.equal(tw.tma.transpose(_place(case, values)).cpu(), values.mT)


def gather_tiles(case):
    values = _numbers(_shape(case), case.dtype(DTYPES)) + 1
    box = [*(case.length(1, 2 if axis else 9) for axis in range(values.dim() - 1)), case.length(1, 300)]
    count = case.length(1, 20)
    origins = torch.stack(
        [torch.randint(-side, size + 1, [count]) for side, size in zip(box, values.shape, strict=True)], 1
    )
    padded = F.pad(values, [side for side in reversed(box) for _ in "lr"])
    tiles = [padded[tuple(slice(at + s, at + 2 * s) for at, s in zip(o, box, strict=True))] for o in origins.tolist()]
    result = tw.tma.gather_tiles(_place(case, values), case.place(origins.int()), box)
    assert torch.equal(result.cpu(), torch.stack(tiles))


def multicast_mask(case):
    shape = case.free.choice([s for s in itertools.product(range(1, 5), repeat=3) if torch.Size(s).numel() <= 16])
    coord, axis = [case.free.randrange(side) for side in shape], case.free.randrange(3)
    numbers = torch.arange(torch.Size(shape).numel()).view(shape[::-1]).permute(2, 1, 0)
    peers = numbers[(*coord[:axis], slice(None), *coord[axis + 1 :])]
    assert tw.tma.multicast_mask(shape, coord, axis) == (2**peers).sum()


def _shape(case, most_axes=5, multiple=1):
    outer = case.fixed.randrange(most_axes)
    width = case.length(1, (40000, 1500, 700, 300, 300)[outer] // multiple) * multiple
    return (*(case.length(1, 4 if axis else 80 // outer) for axis in range(outer)), width)


def _numbers(shape, dtype, below=100):
    return torch.randint(below, shape).to(dtype)


def _place(case, values, **options):
    """TMA takes only rows that start at multiples of 16 bytes."""
    whole = values.shape[-1] * values.element_size() % 16 == 0
    return case.place(values, ["aligned", "dense" if whole else "aligned"], **options)
