"""Cuts each operation into tensor maps and boxes. It runs on every device, so all of them refuse the same views."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tilewright.runtime.tensor_map import ALIGNMENT, LONGEST_BOX_SIDE, MOST_AXES, TensorMap

STAGE_BYTES = 16384
SWIZZLE_BYTES = 128
GATHERED_COLUMNS = 128
LARGEST_GATHERED_BYTES = 96 * 1024  # what every card with TMA gives a block


class Transfer(NamedTuple):
    src: TensorMap
    dst: TensorMap


Cut = tuple[list[Transfer], list[tuple[torch.Tensor, torch.Tensor]]]


def tile_count(shape: torch.Size | tuple[int, ...], box: tuple[int, ...]) -> int:
    return math.prod(-(-size // side) for size, side in zip(shape, box, strict=True))


def span_bytes(view: torch.Tensor) -> int:
    """From its first byte to its last."""
    return (
        1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    ) * view.itemsize


def require_apart(src: torch.Tensor, dst: torch.Tensor) -> None:
    """Boxes move in no fixed order. Overlaps between views whose strides differ are found only if both are dense."""
    if dst.numel() == 0 or src.numel() == 0:
        return
    axes = sorted((stride, size) for stride, size in zip(dst.stride(), dst.shape, strict=True) if size > 1)
    reach = 1
    for stride, size in axes:
        if stride < reach:
            raise ValueError(f"dst has strides {dst.stride()}, so its elements may share memory; clone it")
        reach += (size - 1) * stride
    offset = (dst.data_ptr() - src.data_ptr()) // dst.element_size()
    if src.stride() == dst.stride():
        remainders = {offset}  # after steps along the axes so far; 0 at the end is a shared element
        for stride, size in reversed(axes):
            remainders = {r - n * stride for r in remainders for n in (r // stride, r // stride + 1) if abs(n) < size}
        overlaps = 0 in remainders
    else:
        overlaps = src.is_contiguous() and dst.is_contiguous() and -dst.numel() < offset < src.numel()
    if overlaps:
        raise ValueError("src and dst overlap; clone one of them")


def transfers(src: torch.Tensor, dst: torch.Tensor, *, keep_first: bool = False, data_type: str | None = None) -> Cut:
    """What TMA moves of two views of one shape, and the ends of rows that it must leave to others.

    A store stops at the tensor's edge only to the next 16 bytes, so it would overwrite what follows a ragged row.
    With `keep_first`, axis 0 stays as it is and a box is one deep along it.
    """
    if dst.numel() == 0:
        return [], []
    found, ends = [], []
    for parts in _in_rows(*_merged(src, dst, int(keep_first))):
        box, length = _box(parts[1], int(keep_first)), parts[1].shape[-1]
        whole = length - length % max(ALIGNMENT // dst.element_size(), 1)
        # Even if no whole part is left, a view is refused by the same rules.
        maps = [
            _named(name, part[..., : whole or length], box, data_type=data_type)
            for name, part in zip(("src", "the result" if keep_first else "dst"), parts, strict=True)
        ]
        found += [Transfer(*maps)] if whole else []
        ends += [(parts[0][..., whole:], parts[1][..., whole:])] if whole < length else []
    return found, ends


def transposition(src: torch.Tensor, out: torch.Tensor) -> Transfer:
    side = SWIZZLE_BYTES // src.element_size()
    box = (*(1,) * (src.dim() - 2), side, side)
    options = {"swizzle": SWIZZLE_BYTES, "l2_promotion": 256}
    return Transfer(_named("src", src, box, **options), _named("the result", out, box, **options))


def gathering(src: torch.Tensor, box: list[int]) -> TensorMap:
    if max(box[:-1], default=0) > LONGEST_BOX_SIDE:
        raise ValueError(f"box is {tuple(box)}; every side but the last must be at most {LONGEST_BOX_SIDE}")
    aligned = ALIGNMENT // min(src.element_size(), ALIGNMENT)
    width = -(-(min(box[-1], GATHERED_COLUMNS) + aligned - 1) // aligned) * aligned
    tensor_map = _named("src", src, (*box[:-1], width))
    if tensor_map.box_bytes > LARGEST_GATHERED_BYTES:
        raise ValueError(
            f"box is {tuple(box)}, which takes {tensor_map.box_bytes:,} bytes of shared memory with its padding; "
            f"the most is {LARGEST_GATHERED_BYTES:,}"
        )
    return tensor_map


def _named(name: str, tensor: torch.Tensor, box: tuple[int, ...], **options: Any) -> TensorMap:
    try:
        if max(tensor.shape) >= 2**31:
            raise ValueError("TMA cannot serve this: its coordinates end at 2**31")
        return TensorMap(tensor, box, **options)
    except ValueError as error:
        raise ValueError(
            f"{error} (in {name}, seen as shape {tuple(tensor.shape)}, strides {tensor.stride()})"
        ) from None


def _merged(src: torch.Tensor, dst: torch.Tensor, kept: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The axes in dst's order in memory, with neighbours joined where both views step evenly across them."""
    free = (axis for axis in range(kept, dst.dim()) if dst.shape[axis] > 1)
    axes: list[tuple[int, int, int]] = []
    for axis in sorted(free, key=lambda axis: dst.stride(axis) or math.inf, reverse=True):
        size, src_stride, dst_stride = dst.shape[axis], src.stride(axis), dst.stride(axis)
        if axes and axes[-1][1:] == (size * src_stride, size * dst_stride):
            size *= axes.pop()[0]
        axes.append((size, src_stride, dst_stride))
    first = [(dst.shape[0], src.stride(0), dst.stride(0))] if kept else []
    if not axes or axes[-1][2] == 0 or (dst.shape[-1] == 1 and axes[-1][1:] != (1, 1)):  # rows of one element
        axes.append((1, 1, 1))
    shape, src_strides, dst_strides = zip(*first, *axes, strict=True)
    return src.as_strided(shape, src_strides), dst.as_strided(shape, dst_strides)


def _in_rows(src: torch.Tensor, dst: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """A box's side is short, so a long last axis is folded into rows of that length, and what is left goes apart."""
    length = dst.shape[-1]
    rows = length // LONGEST_BOX_SIDE
    if rows < 2 or dst.dim() == MOST_AXES:
        yield src, dst
        return
    whole = rows * LONGEST_BOX_SIDE
    yield src[..., :whole].unflatten(-1, (rows, -1)), dst[..., :whole].unflatten(-1, (rows, -1))
    if whole < length:
        yield src[..., whole:], dst[..., whole:]


def _box(view: torch.Tensor, kept: int) -> tuple[int, ...]:
    """As much as a stage holds, from the last axis outwards."""
    aligned = max(ALIGNMENT // view.element_size(), 1)
    box = [min(-(-view.shape[-1] // aligned) * aligned, LONGEST_BOX_SIDE)]
    for size in reversed(view.shape[kept:-1]):
        box.insert(0, min(size, LONGEST_BOX_SIDE, STAGE_BYTES // (math.prod(box) * view.element_size())))
    return (*(1,) * kept, *box)
