"""Argmax as a monoid on (key, column): the larger key wins, and then the lower column."""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.reduce.launcher import default_blocking, reduce_rows
from tilewright.ops.reduce.reductions import Instance, instance
from tilewright.ops.sort.keys import greatest, key_dtype, ordered_key
from tilewright.runtime.tuning.tunable import Blocking, RowTunable


class Call(NamedTuple):
    x: torch.Tensor

    @property
    def monoid(self) -> Instance:
        return _monoid(key_dtype(self.x), torch.int32 if self.x.shape[-1] < 2**31 else torch.int64)


def _run(call: Call, blocking: Blocking) -> torch.Tensor:
    out = call.x.new_empty(call.x.shape[:-1], dtype=torch.int64)
    reduce_rows([call.x], call.monoid, [out], blocking)
    return out


launch = RowTunable("argmax", Call, _run, lambda call: default_blocking(call.monoid))


@functools.cache
def _monoid(key: torch.dtype, column: torch.dtype) -> Instance:
    return instance((-math.inf, math.inf), (key, column), _winner, _fold_winner, lift=_entrants, finish=_column)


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
