"""How Triton kernels address tensors: any strides, with 64-bit offsets."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl


class View(NamedTuple):
    """A tensor addressed by one index per axis, through `at`."""

    base: Any
    strides: tuple[int, ...]


class Rows(NamedTuple):
    """A tensor whose leading axes are counted through as one, by `row_of`."""

    base: Any
    sizes: tuple[int, ...]  # of the leading axes, from the inside out; the outermost is unused, and always 1
    row_strides: tuple[int, ...]  # of the same axes
    strides: tuple[int, ...]  # of the axes within a row


def view(tensor: torch.Tensor) -> View:
    # An axis of one element may have any stride, and an odd one would cost a recompile and the wide loads.
    strides = (stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return View(tensor, tuple(strides))


def rows(tensor: torch.Tensor, row_axes: int = 1) -> Rows:
    """Leading axes that step through memory evenly merge, so the usual tensor costs its kernel no division."""
    leading = tensor.dim() - row_axes
    axes = [axis for axis in reversed(range(leading)) if tensor.shape[axis] > 1]
    # A single row keeps the stride that several would have, and so their kernel.
    sizes, strides = [1], [tensor.stride(axes[0] if axes else leading - 1) if leading else 0]
    for axis in axes:
        if tensor.stride(axis) == sizes[-1] * strides[-1]:
            sizes[-1] *= tensor.shape[axis]
        else:
            sizes.append(tensor.shape[axis])
            strides.append(tensor.stride(axis))
    return Rows(tensor, (*sizes[:-1], 1), tuple(strides), tensor.stride()[leading:])


@triton.jit
def at(tensor: View, index: tl.tuple) -> tl.tensor:
    """Pointers to `tensor[index]`, where the indices broadcast against each other."""
    pointer = tensor.base
    for axis in tl.static_range(len(index)):
        pointer = pointer + tl.cast(index[axis], tl.int64) * tensor.strides[axis]
    return pointer


@triton.jit
def row_of(tensor: Rows, row: tl.tensor, index: tl.tuple) -> tl.tensor:
    """Pointers to the elements `index` of the row numbered `row`."""
    pointer = tensor.base
    rest = tl.cast(row, tl.int64)
    for axis in tl.static_range(len(tensor.sizes) - 1):
        pointer = pointer + rest % tensor.sizes[axis] * tensor.row_strides[axis]
        rest = rest // tensor.sizes[axis]
    pointer = pointer + rest * tensor.row_strides[len(tensor.sizes) - 1]
    for axis in tl.static_range(len(index)):
        pointer = pointer + tl.cast(index[axis], tl.int64) * tensor.strides[axis]
    return pointer
