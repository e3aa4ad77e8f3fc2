"""The operations of `tw.tma`: the public functions, their checks and their operators."""

import math
from collections.abc import Sequence

import torch

from tilewright.ops import checks
from tilewright.ops.tma import reference
from tilewright.runtime.registration import Function, Operator
from tilewright.runtime.tensor_map import MOST_AXES

_HALVES_AND_INTEGERS = (torch.float16, torch.bfloat16, torch.int32, torch.int64)
REDUCIBLE = {"add": (*_HALVES_AND_INTEGERS, torch.float32), "min": _HALVES_AND_INTEGERS, "max": _HALVES_AND_INTEGERS}
LARGEST_MASK = 16  # bits


def copy(src: torch.Tensor, dst: torch.Tensor | None = None) -> torch.Tensor:
    """Copies between two views of one shape that do not overlap, and returns `dst`: by default a contiguous tensor."""
    _check_source(src)
    if dst is None:
        dst = src.new_empty(src.shape)
    checks.require_beside("dst", dst, "src", src)
    checks.require_same_shape("dst", dst, "src", src)
    MOVE(src, dst, "copy")
    return dst


def reduce(dst: torch.Tensor, src: torch.Tensor, op: str = "add") -> torch.Tensor:
    """Combines `src`, or each entry of its one extra leading axis, into `dst` in place, in dst's dtype."""
    if op not in REDUCIBLE:
        raise ValueError(f"op is {op!r}; it must be {', '.join(map(repr, REDUCIBLE))}")
    _check_source(src)
    checks.require_beside("dst", dst, "src", src)
    if src.dtype not in REDUCIBLE[op]:
        raise TypeError(f"src has dtype {src.dtype}; TMA has {op!r} for {', '.join(map(str, REDUCIBLE[op]))}")
    if dst.shape not in (src.shape, src.shape[1:]):
        raise ValueError(
            f"src has shape {tuple(src.shape)}; it must be {tuple(dst.shape)}, or that after one more axis"
        )
    MOVE(src, dst, op)
    return dst


def broadcast(src: torch.Tensor, copies: int) -> torch.Tensor:
    """(copies, *src.shape). A cluster of blocks reads each part once, by multicast."""
    _check_source(src)
    return BROADCAST(src, checks.require_integer("copies", copies, 0))


def transpose(src: torch.Tensor) -> torch.Tensor:
    """The last two axes swapped, contiguous."""
    _check_source(src, fewest_axes=2)
    return TRANSPOSE(src)


def gather_tiles(src: torch.Tensor, origins: torch.Tensor, box: Sequence[int]) -> torch.Tensor:
    """(n, *box): the tiles that start at `origins`, (n, rank). What lies outside `src` reads as zero."""
    _check_source(src)
    checks.require_beside("origins", origins, "src", src, (torch.int32,))
    checks.require_shape("origins", origins, n=None, rank=src.dim())
    if not isinstance(box, Sequence) or len(box) != src.dim():
        raise ValueError(f"box is {box!r}; it must have a side for each of src's {src.dim()} axes")
    return GATHER_TILES(src, origins, [checks.require_integer("box", side, 1) for side in box])


def multicast_mask(cluster_shape: Sequence[int], coord: Sequence[int], axis: int) -> int:
    """A bit for each block of the cluster that differs from `coord` only along `axis`. Axis 0 varies fastest."""
    if not isinstance(cluster_shape, Sequence) or not isinstance(coord, Sequence):
        raise TypeError(
            f"cluster_shape and coord are {cluster_shape!r} and {coord!r}; each must be a sequence, as (4,)"
        )
    if not cluster_shape or min(cluster_shape) < 1 or math.prod(cluster_shape) > LARGEST_MASK:
        raise ValueError(f"cluster_shape is {cluster_shape}; it must have from 1 to {LARGEST_MASK} blocks")
    if len(coord) != len(cluster_shape) or not all(
        0 <= at < side for at, side in zip(coord, cluster_shape, strict=True)
    ):
        raise ValueError(f"coord is {coord}; it must lie in a cluster of shape {cluster_shape}")
    checks.require_integer("axis", axis, 0, len(cluster_shape) - 1)
    strides = [math.prod(cluster_shape[:i]) for i in range(len(cluster_shape))]
    first = sum(at * stride for at, stride in zip(coord, strides, strict=True)) - coord[axis] * strides[axis]
    return sum(1 << (first + i * strides[axis]) for i in range(cluster_shape[axis]))


def _check_source(src: torch.Tensor, fewest_axes: int = 1) -> None:
    if not isinstance(src, torch.Tensor):
        raise TypeError(f"src must be a torch.Tensor, not {type(src).__name__}")
    if not fewest_axes <= src.dim() <= MOST_AXES:
        raise ValueError(f"src has {src.dim()} axes; it must have from {fewest_axes} to {MOST_AXES}")


def _operator(schema: str, outputs: Function) -> Operator:
    name = schema.partition("(")[0]
    kernel = f"tilewright.ops.tma.launcher:{name}"
    return Operator(
        f"tma_{schema}", outputs=outputs, reference=getattr(reference, name), kernel=kernel, interpretable=False
    )


MOVE = _operator("move(Tensor src, Tensor(a!) dst, str op) -> ()", lambda *_: None)
BROADCAST = _operator("broadcast(Tensor src, SymInt copies) -> Tensor", lambda src, n: src.new_empty((n, *src.shape)))
TRANSPOSE = _operator("transpose(Tensor src) -> Tensor", lambda src: src.new_empty(src.mT.shape))
GATHER_TILES = _operator(
    "gather_tiles(Tensor src, Tensor origins, int[] box) -> Tensor",
    lambda src, origins, box: src.new_empty((origins.shape[0], *box)),
)
