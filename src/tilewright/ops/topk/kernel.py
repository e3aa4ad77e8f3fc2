"""Top-k as a reduction and two short sorts.

Cut a row into groups. Its top k lie in the k groups with the largest maxima, since whatever is in another group comes
after those k maxima. Finding these groups is a top-k of a shorter row, and then only their columns are sorted.
"""

import functools
import math

import torch
import triton
import triton.language as tl

from tilewright.ops.reduce.launcher import default_blocking, reduce_rows
from tilewright.ops.reduce.reductions import Instance, instance, larger
from tilewright.ops.sort.keys import key_dtype, ordered_key
from tilewright.ops.sort.launcher import SOURCES, Call, Network, Sort, TorchRadixSort

LONGEST_SORTED_WHOLE = 1024
SMALLEST_GROUP = 4


class TopK(Sort):
    """Its config is that of the last sort."""

    def run(self, call: Call, config: Network | TorchRadixSort) -> list[torch.Tensor]:
        if call.group_size > 1:
            maxima = _group_maxima(call.x, call.group_size, call.descending)
            _, groups = self(maxima, call.kept, maxima.dim() - 1, largest=True)
            call = call._replace(groups=groups)
        return super().run(call, config)


def _describe(x: torch.Tensor, k: int, dim: int, largest: bool) -> Call:
    return Call(x.movedim(dim, -1), dim, largest, k, _group_size(x.shape[dim], k))


launch = TopK("topk", _describe, SOURCES)


def _group_size(length: int, k: int) -> int:
    """A power of two near the square root of length / k, so that neither sort is much longer than the other."""
    if k == 0 or length <= LONGEST_SORTED_WHOLE or length < k * SMALLEST_GROUP**2:
        return 1
    return 1 << math.isqrt(length // k).bit_length() - 1


def _group_maxima(x: torch.Tensor, size: int, largest: bool) -> torch.Tensor:
    """As keys, of the whole groups. The sort takes in whatever follows them."""
    groups = x.unfold(-1, size, size)
    maxima, monoid = x.new_empty(groups.shape[:-1], dtype=key_dtype(x)), _monoid(key_dtype(x), largest)
    reduce_rows([groups], monoid, [maxima], default_blocking(monoid))
    return maxima


@functools.cache
def _monoid(key: torch.dtype, largest: bool) -> Instance:
    return instance((-math.inf,), (key,), larger, _fold_keys, lift=_keys if largest else _reversed_keys)


@triton.jit
def _keys(tiles: tl.tuple, columns: tl.tensor) -> tl.tuple:
    return (ordered_key(tiles[0]),)


@triton.jit
def _reversed_keys(tiles: tl.tuple, columns: tl.tensor) -> tl.tuple:
    return (~ordered_key(tiles[0]),)


@triton.jit
def _fold_keys(parts: tl.tuple, combine: tl.constexpr) -> tl.tuple:
    return (tl.max(parts[0], 1, keep_dims=True),)
