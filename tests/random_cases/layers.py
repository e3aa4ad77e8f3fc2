"""Random cases of rms_norm, rope, swiglu and deformable attention, each with its gradients."""

from functools import partial
from unittest import mock

import torch

import oracle
import tilewright as tw
from oracle_gradients import gradients
from random_cases.pool import FEWEST_ELEMENTS
from tilewright.ops.deformable import cuda as deformable_cuda
from tilewright.runtime.device import gpu_of


def rms_norm(case):
    low, high = case.in_turn((33, 64), (1025, 2048), (1, 32), (129, 256), (8193, 9000), (513, 1024), (2049, 4096))
    dtype, shape = case.dtype(), (*_rows(case, low), case.size(low, high))
    eps = case.free.choice([1e-6, 1e-5, 0.1])
    inputs = [case.floats(shape, dtype), case.floats(shape[-1:], case.fixed.choice([dtype, torch.float32]))]
    inputs += [case.floats(shape, dtype)] if case.chance(0.5) else []

    def ours(x, weight, residual=None):
        return tw.rms_norm(x, weight, eps, residual=residual)

    def naive(x, weight, residual=None):
        total = x if residual is None else x + residual
        return oracle.rms_norm(x, weight, eps) if residual is None else (oracle.rms_norm(total, weight, eps), total)

    check(case, ours, naive, inputs, backward=low >= FEWEST_ELEMENTS)  # with one column, x's would be all rounding


def rope(case):
    dtype, dim = case.dtype(), case.fixed.choice([2, 7, 32, 64, 64, 80, 128, 256])
    pairs = dim // 2 if case.chance(0.5) else case.fixed.randint(1, dim // 2)
    tokens, length = _rows(case, dim, most=12), case.size(1, 300)
    angles, table_dtype = torch.randn(length, pairs) * 3, case.fixed.choice([dtype, torch.float32])
    options = {
        "cos": case.place(angles.cos().to(table_dtype)),
        "sin": case.place(angles.sin().to(table_dtype)),
        "positions": case.indices(torch.randint(length, tokens[-1:] if case.chance(0.3) else tokens)),
        "interleaved": case.in_turn(False, True),
    }
    x = case.floats((*tokens, case.size(1, case.most(40, 9)), dim), dtype)
    check(case, partial(tw.rope, **options), partial(oracle.rope, **options), [x])


def swiglu(case):
    dtype, (low, high) = case.dtype(), case.in_turn((32, 1100), (1, 31), (1000, 5000))
    shape = (*_rows(case, low), case.size(low, high))
    gate = case.place((torch.randn(shape) * case.free.uniform(0.5, 4)).to(dtype))
    check(case, tw.swiglu, oracle.swiglu, [gate, case.floats(shape, dtype)])


def resident(case):
    """The kernel that keeps the last pixels in shared memory, here so few that the others are read too."""
    case.patches.enter_context(mock.patch.object(deformable_cuda, "SHORTEST_RUN", 0))
    configs = [deformable_cuda.ResidentConfig(deformable_cuda.SLICE_BYTES * case.length(1, 700))]
    case.patches.enter_context(mock.patch.object(deformable_cuda, "resident_configs", return_value=configs))
    deformable(case, is_resident=True)


def deformable(case, through_tma=False, is_resident=False):
    """Locations reach past the borders, and keep clear of the pixels' edges, where their gradient jumps."""
    dtype, fixed = case.dtype(), case.fixed
    channels = fixed.choice([32, 64] if is_resident else [16, 32, 48, 64] if through_tma else [3, 8, 20, 32, 32, 64])
    levels, points = fixed.randint(1, case.most(4, 2)), fixed.choice([1, 2, 3, 4, 4, 9])
    pixels = case.size(40, case.most(600, 80))
    shapes = [(case.length(1, 3), case.length(1, 4)) for _ in range(levels - 1)]
    rest = pixels - sum(height * width for height, width in shapes)
    height = case.free.choice([side for side in range(1, rest + 1) if rest % side == 0])
    shapes.insert(case.free.randrange(levels), (height, rest // height))
    batch, heads, queries = (
        case.size(1, case.most(3, 2)),
        case.size(1, case.most(5, 2)),
        case.size(*case.most((32, 300), (5, 12))),
    )
    sides = torch.tensor([shape[::-1] for shape in shapes])[:, None]
    cells = (torch.rand(batch, queries, heads, levels, points, 2) * (sides + 2) - 1.5).floor()
    locations = (cells + 0.55 + 0.9 * torch.rand_like(cells)) / sides
    rounds_locations = case.chance(0.2)  # which may move one on to an edge
    inputs = [
        case.floats((batch, pixels, heads, channels), dtype, layouts=["dense"] if is_resident else None),
        case.place(locations.to(dtype) if rounds_locations else locations),
        case.place((0.25 + torch.rand(cells.shape[:-1])).to(fixed.choice([dtype, torch.float32]))),
    ]
    given_shapes, config = case.indices(shapes) if case.chance(0.4) and not through_tma else shapes, None
    if through_tma:
        config = tw.DeformableTmaConfig(fixed.randint(1, 4), fixed.choice([1, 2, 4]), fixed.choice([1, 3, 5, 8]))
        config = config if gpu_of(case.device).capability >= (9, 0) else None

    def ours(value, *points):
        return tw.deformable_attention(value, given_shapes, *points, config=config)

    def naive(value, locations, weights):
        return oracle.deformable_attention(
            value, shapes, locations.to(torch.promote_types(locations.dtype, torch.float32)), weights
        )

    # Many points fall outside and many pixels are never sampled, so a row needs more elements to have as many terms.
    check(
        case,
        ours,
        naive,
        inputs,
        backward=not (through_tma or is_resident or rounds_locations),
        fewest=4 * FEWEST_ELEMENTS,
    )


def _rows(case, narrowest, most=40):
    """The leading axes, with elements enough to judge by."""
    if narrowest < FEWEST_ELEMENTS:
        return (case.size(FEWEST_ELEMENTS, case.most(200, FEWEST_ELEMENTS + 4)),)
    rank = case.fixed.choice([0, 1, 1, 2, 2, 3])
    return tuple(case.size(1, case.most(most if axis == 0 else 4, 3 if axis == 0 else 2)) for axis in range(rank))


def check(case, ours, naive, inputs, backward=True, **options):
    versions = [
        function(*tensors) for function, tensors in ((ours, inputs), (naive, oracle.widened(inputs)), (naive, inputs))
    ]
    versions = [results if isinstance(results, tuple) else (results,) for results in versions]
    for place, three in enumerate(zip(*versions, strict=True)):
        case.assert_close(f"result {place}", *three)
    if backward:
        upstream = [case.floats(result.shape, result.dtype) for result in versions[0]]
        truth = gradients(naive, oracle.widened(inputs), oracle.widened(upstream))
        found, own = (gradients(function, inputs, upstream) for function in (ours, naive))
        for place, three in enumerate(zip(found, truth, own, strict=True)):
            case.assert_close(f"the gradient of argument {place}", *three, **options)
