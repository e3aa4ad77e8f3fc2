"""Monoids as the kernels take them: the built-in ones, and the wrapping of a user's.

An element is a tuple of parts. In a kernel each part is a tile, with a row of the input along its last axis.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.reduce.monoid import BY_NAME
from tilewright.ops.reduce.reference import BUILT_INS, accumulator_dtype, nearest_in
from tilewright.ops.reduce.tiles import fold_in_any_order, fold_in_order


class Reduction(NamedTuple):
    """Constants that a kernel is compiled for."""

    identity: tuple[Any, ...]
    dtypes: tuple[Any, ...]  # of the parts, while they accumulate
    combine: Any  # (*earlier, *later) -> parts, on scalars
    fold: Any  # (parts, combine) -> the total of each row of a tile
    lift: Any  # (a tile of each input, their columns) -> parts
    finish: Any  # parts -> a tile of each output


class Instance(NamedTuple):
    """A monoid for inputs of given dtypes."""

    reduction: Reduction
    dtypes: tuple[torch.dtype, ...]


def instance(
    identity: tuple[float, ...], dtypes: tuple[torch.dtype, ...], combine: Any, fold: Any, **steps: Any
) -> Instance:
    """`steps` are `lift` and `finish`, for a monoid whose elements are not the inputs and outputs themselves."""
    identities = tuple(tl.constexpr(nearest_in(*part)) for part in zip(dtypes, identity, strict=True))
    names = ("int1" if dtype == torch.bool else str(dtype).removeprefix("torch.") for dtype in dtypes)
    types = tuple(tl.constexpr(getattr(tl, name)) for name in names)
    steps = {"lift": _as_loaded, "finish": _as_combined} | steps
    return Instance(Reduction(identities, types, combine, fold, **steps), dtypes)


@functools.cache
def named(op: str, input_dtypes: tuple[torch.dtype, ...]) -> Instance:
    dtypes = tuple(accumulator_dtype(op, dtype) for dtype in input_dtypes)
    if op in BY_NAME:
        return instance(BY_NAME[op].identity_parts, dtypes, BY_NAME[op].combine, fold_in_order)
    if op == "logsumexp":
        return instance((-math.inf, 0), dtypes * 2, _add_scaled, _fold_scaled, lift=_as_scaled, finish=_logarithm)
    combine, fold = {
        "sum": (_add, _fold_sum),
        "prod": (_multiply, fold_in_any_order),
        "max": (larger, fold_in_any_order),
        "min": (_smaller, fold_in_any_order),
    }[op]
    return instance((BUILT_INS[op].identity,), dtypes, combine, fold)


@triton.jit
def _fold_sum(parts: tl.tuple, combine: tl.constexpr) -> tl.tuple:
    return (tl.sum(parts[0], 1, keep_dims=True),)


@triton.jit
def _as_loaded(tiles: tl.tuple, columns: tl.tensor) -> tl.tuple:
    return tiles


@triton.jit
def _as_combined(parts: tl.tuple) -> tl.tuple:
    return parts


@triton.jit
def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


# Log-sum-exp: the element (top, total) stands for total · e^top, which cannot overflow.


@triton.jit
def _as_scaled(tiles: tl.tuple, columns: tl.tensor) -> tl.tuple:
    return tiles[0], tl.full(tiles[0].shape, 1, tl.float32)


@triton.jit
def _add_scaled(top_a: tl.tensor, total_a: tl.tensor, top_b: tl.tensor, total_b: tl.tensor) -> tl.tuple:
    scale = _exp_of_difference(_smaller(top_a, top_b), larger(top_a, top_b))
    return larger(top_a, top_b), tl.where(top_a > top_b, total_a + total_b * scale, total_a * scale + total_b)


@triton.jit
def _fold_scaled(parts: tl.tuple, combine: tl.constexpr) -> tl.tuple:
    tops, totals = parts
    top = tl.max(tops, 1, keep_dims=True)
    return top, tl.sum(totals * _exp_of_difference(tops, top), 1, keep_dims=True)


@triton.jit
def _exp_of_difference(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(a == b, 1.0, tl.exp(a - b))  # equal infinities would give NaN


@triton.jit
def _logarithm(parts: tl.tuple) -> tl.tuple:
    return (parts[0] + tl.log(parts[1]),)
