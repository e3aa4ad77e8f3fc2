"""Monoids as the kernels take them: the built-in ones, and the wrapping of a user's.

An element is a tuple of parts. In a kernel each part is a tile, with a row of the input along its last axis.
"""

import functools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.reduce.api import BY_NAME
from tilewright.ops.reduce.reference import BUILT_INS, accumulator_dtype, nearest_in
from tilewright.ops.sort.keys import greatest, ordered_key
from tilewright.runtime.triton_kernel import INTERPRETED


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


def _instance(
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
        return _instance(BY_NAME[op].identity_parts, dtypes, BY_NAME[op].combine, _fold_in_order)
    if op == "logsumexp":
        return _instance((-math.inf, 0), dtypes * 2, _add_scaled, _fold_scaled, lift=_as_scaled, finish=_logarithm)
    combine, fold = {
        "sum": (_add, _fold_sum),
        "prod": (_multiply, _fold_in_any_order),
        "max": (_larger, _fold_in_any_order),
        "min": (_smaller, _fold_in_any_order),
    }[op]
    return _instance((BUILT_INS[op].identity,), dtypes, combine, fold)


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
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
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
    scale = _exp_of_difference(_smaller(top_a, top_b), _larger(top_a, top_b))
    return _larger(top_a, top_b), tl.where(top_a > top_b, total_a + total_b * scale, total_a * scale + total_b)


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


# Argmax, on (key, column): the larger key wins, and then the lower column.


@functools.cache
def first_maximum(key: torch.dtype, column: torch.dtype) -> Instance:
    return _instance((-math.inf, math.inf), (key, column), _winner, _fold_winner, lift=_entrants, finish=_column)


@triton.jit
def _entrants(tiles: tl.tuple, columns: tl.tensor) -> tl.tuple:
    return ordered_key(tiles[0]), columns


@triton.jit
def _winner(key_a: tl.tensor, column_a: tl.tensor, key_b: tl.tensor, column_b: tl.tensor) -> tl.tuple:
    a_wins = (key_a > key_b) | ((key_a == key_b) & (column_a < column_b))
    return tl.where(a_wins, key_a, key_b), tl.where(a_wins, column_a, column_b)


@triton.jit
def _fold_winner(parts: tl.tuple, combine: tl.constexpr) -> tl.tuple:
    """A warp takes the maximum or minimum of integers in one instruction."""
    keys, columns = parts
    key = tl.max(keys, 1, keep_dims=True)
    return key, tl.min(tl.where(keys == key, columns, greatest(columns.dtype)), 1, keep_dims=True)


@triton.jit
def _column(parts: tl.tuple) -> tl.tuple:
    return (parts[1],)


# For top-k: the key of the largest element, or the complement of that of the smallest.


@functools.cache
def best_key(key: torch.dtype, largest: bool) -> Instance:
    return _instance((-math.inf,), (key,), _larger, _fold_keys, lift=_keys if largest else _reversed_keys)


@triton.jit
def _keys(tiles: tl.tuple, columns: tl.tensor) -> tl.tuple:
    return (ordered_key(tiles[0]),)


@triton.jit
def _reversed_keys(tiles: tl.tuple, columns: tl.tensor) -> tl.tuple:
    return (~ordered_key(tiles[0]),)


@triton.jit
def _fold_keys(parts: tl.tuple, combine: tl.constexpr) -> tl.tuple:
    return (tl.max(parts[0], 1, keep_dims=True),)


# What a `combine` written for scalars can do to tiles.


@triton.jit
def combine_tiles(earlier: tl.tuple, later: tl.tuple, combine: tl.constexpr) -> tl.tuple:
    """Element by element, since `combine` may branch on its arguments."""
    if INTERPRETED:  # which has no map_elementwise, so it scans pairs
        pairs = [tl.join(earlier[i], later[i]) for i in range(len(later))]
        parts: tl.tuple = [tl.split(pair)[1] for pair in scan_tile(tuple(pairs), combine)]
    elif len(later) == 1:
        parts = (tl.map_elementwise(_boxed(combine).function, earlier[0], later[0]),)
    else:
        parts = tl.map_elementwise(_boxed(combine).function, *earlier, *later)
    return parts


@triton.jit
def scan_tile(parts: tl.tuple, combine: tl.constexpr) -> tl.tuple:
    return tl.associative_scan(parts, len(parts[0].shape) - 1, _boxed(combine).function)


@triton.jit
def last_column(part: tl.tensor) -> tl.tensor:
    """By a sum of integers, which keeps every bit."""
    bits = part.to(tl.core.get_int_dtype(part.dtype.primitive_bitwidth, False), bitcast=True)
    is_last = tl.arange(0, part.shape[1]) == part.shape[1] - 1
    return tl.sum(tl.where(is_last[None, :], bits, 0), 1, keep_dims=True).to(bits.dtype).to(part.dtype, bitcast=True)


@triton.jit
def _fold_in_order(parts: tl.tuple, combine: tl.constexpr) -> tl.tuple:
    """`tl.reduce` swaps and interleaves its operands on a GPU; a scan keeps their order."""
    return [last_column(part) for part in scan_tile(parts, combine)]


@triton.jit
def _fold_in_any_order(parts: tl.tuple, combine: tl.constexpr) -> tl.tuple:
    return (tl.reduce(parts[0], 1, _boxed(combine).function, keep_dims=True),)


@triton.constexpr_function
def _boxed(function: Any) -> SimpleNamespace:
    """Triton's scan refuses a function that came as an argument, but takes one that is an attribute."""
    return SimpleNamespace(function=function)
