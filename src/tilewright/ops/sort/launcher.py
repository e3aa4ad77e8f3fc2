"""Sorts with the network or torch's radix sort, and cuts a top-k down to two short sorts."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.reduce.launcher import default_blocking, reduce_rows
from tilewright.ops.reduce.monoids import best_key
from tilewright.ops.sort import kernel
from tilewright.ops.sort.keys import key_dtype
from tilewright.runtime.triton_view import rows
from tilewright.runtime.tuning.tunable import Bucket, Explanation, Tunable, rounded

# Beyond these lengths torch's radix sort is faster on an H100. It has a quicker one for a single row.
CROSSOVER, SINGLE_ROW_CROSSOVER = 2**18, 2**16
LONGEST_FOR_RADIX = 2**31 - 1  # torch's own limit
COLUMNS_IN_A_WORD = 2**32
STAGES_PER_PASS = 4  # of a merge across tiles
MERGING_THREADS = 256
REGISTERS_PER_WORD = 8  # at most, so that an SM holds two tiles and one computes while the other waits
LONGEST_SORTED_WHOLE = 1024  # by top-k
SMALLEST_GROUP = 4
RESTORED_AT_ONCE = 1024


@dataclass(frozen=True)
class Network:
    tile: int  # the longest run that one program sorts
    words_per_thread: int


@dataclass(frozen=True)
class TorchRadixSort:
    pass


class SortCall(NamedTuple):
    x: torch.Tensor  # with the sorted axis last
    dim: int  # where that axis goes in the results
    descending: bool
    kept: int  # how many of each row's first results are wanted
    # With a size above 1, they all lie in these `kept` groups of columns, or after the last whole group.
    group_size: int = 1
    groups: torch.Tensor | None = None

    @property
    def size(self) -> int:
        """How many columns are sorted."""
        length = self.x.shape[-1]
        return length if self.group_size == 1 else self.kept * self.group_size + length % self.group_size

    @property
    def fits_words(self) -> bool:
        return self.x.element_size() <= 4 and self.x.shape[-1] <= COLUMNS_IN_A_WORD


class Sort(Tunable):
    def bucket(self, call: SortCall) -> Bucket:
        shape = {"rows": rounded(call.x.shape[:-1].numel()), "width": rounded(call.size)}
        return {"dtype": str(call.x.dtype), **shape, "fits_words": call.fits_words}

    def default(self, call: SortCall) -> Network | TorchRadixSort:
        crossover = SINGLE_ROW_CROSSOVER if call.x.shape[:-1].numel() == 1 else CROSSOVER
        if not call.fits_words or crossover < call.size <= LONGEST_FOR_RADIX:
            return TorchRadixSort()
        return Network(4096, 8 if call.size <= 2048 else 16)

    def candidates(self, call: SortCall) -> list[Network | TorchRadixSort]:
        tiles = [tile for tile in (1024, 2048, 8192) if call.size > min(tile, 4096)]
        networks = [Network(tile, words) for tile in (4096, *tiles) for words in (8, 16)]
        return [TorchRadixSort(), *(networks if call.fits_words else ())]

    def explain(self, call: SortCall) -> Explanation:
        if call.fits_words:
            return super().explain(call)
        return Explanation(self.name, TorchRadixSort(), ("a key and its column do not fit in one 64-bit word",))

    def run(self, call: SortCall, config: Network | TorchRadixSort) -> list[torch.Tensor]:
        shape = list(call.x.shape[:-1])
        shape.insert(call.dim, call.kept)
        results = [call.x.new_empty(shape), call.x.new_empty(shape, dtype=torch.int64)]
        values, indices = (result.movedim(call.dim, -1) for result in results)
        if values.numel() and isinstance(config, Network):
            _by_network(call, config, values, indices)
        elif values.numel():
            _by_radix(call, values, indices)
        return results


def _by_network(call: SortCall, config: Network, values: torch.Tensor, indices: torch.Tensor) -> None:
    x, size, kept = call.x, call.size, call.kept
    count, results = x.shape[:-1].numel(), (rows(values), rows(indices))
    width = min(max(rounded(size), config.words_per_thread), config.tile)
    threads = max(width // config.words_per_thread, 32)
    rows_per_tile, tiles = threads * config.words_per_thread // width, triton.cdiv(size, width)
    narrow = x.element_size() <= 2 and x.shape[-1] <= 2**16
    runs = x.new_empty((count, tiles * width), dtype=torch.int32 if narrow else torch.int64) if tiles > 1 else None
    grid, block = (triton.cdiv(count, rows_per_tile) * tiles,), {"THREADS": threads, "num_warps": threads // 32}

    kernel.sort_tiles.launch(
        x.device,
        grid,
        x=rows(x),
        groups=None if call.groups is None else rows(call.groups),
        runs=runs,
        results=results if runs is None else None,
        count=count,
        length=x.shape[-1],
        size=size,
        kept=kept,
        group_bits=call.group_size.bit_length() - 1,
        descending=int(call.descending),
        WORD=tl.int32 if narrow else tl.int64,
        ROWS=rows_per_tile,
        WIDTH=width,
        maxnreg=REGISTERS_PER_WORD * config.words_per_thread,
        **block,
    )
    if runs is not None:
        levels = range(width.bit_length(), rounded(size).bit_length())
        for level in levels:
            _merge_across_tiles(runs, size, width, level)
            target = results if level == levels[-1] else None
            kernel.merge_within_tiles.launch(x.device, grid, rows(x), runs, target, size, kept, TILE=width, **block)


def _merge_across_tiles(runs: torch.Tensor, size: int, tile: int, level: int) -> None:
    """Of the stages that make runs of 2^level words, those whose partners lie in different tiles."""
    tile_bits = tile.bit_length() - 1
    for top in range(level, tile_bits, -STAGES_PER_PASS):
        stages = min(top - tile_bits, STAGES_PER_PASS)
        programs_per_row = (triton.cdiv(size, 1 << top) << top - stages) // MERGING_THREADS
        kernel.merge_across_tiles.launch(
            runs.device,
            (len(runs) * programs_per_row,),
            runs=runs,
            size=size,
            programs_per_row=programs_per_row,
            low_bits=top - stages,
            STAGES=stages,
            MIRROR=top == level,
            TILE=tile,
            THREADS=MERGING_THREADS,
        )


def _by_radix(call: SortCall, values: torch.Tensor, indices: torch.Tensor) -> None:
    x, columns = call.x, None
    if call.groups is not None:
        columns = _columns_in_order(call.groups, call.group_size, x.shape[-1])
    keys = x if columns is None else x.gather(-1, columns)
    if keys.is_floating_point():  # on a GPU torch would order NaNs by their bits, and put the negative ones first
        keys = keys.nan_to_num(torch.nan, torch.inf, -torch.inf)
    if call.kept == x.shape[-1] >= RESTORED_AT_ONCE:
        torch.ops.aten.sort.values_stable(keys, stable=True, descending=call.descending, values=values, indices=indices)
        if x.is_floating_point():
            grid = (x.shape[:-1].numel() * triton.cdiv(call.kept, RESTORED_AT_ONCE),)
            kernel.restore_nans.launch(
                x.device, grid, rows(x), rows(values), rows(indices), call.kept, RESTORED_AT_ONCE
            )
        return
    order = torch.ops.aten.sort.stable(keys, stable=True, descending=call.descending)[1][..., : call.kept]
    indices.copy_(order if columns is None else columns.gather(-1, order))
    torch.gather(x, -1, indices, out=values)


def _columns_in_order(groups: torch.Tensor, group_size: int, length: int) -> torch.Tensor:
    grouped = torch.ops.aten.sort(groups)[0].unsqueeze(-1) * group_size + torch.arange(group_size, device=groups.device)
    rest = torch.arange(length - length % group_size, length, device=groups.device)
    return torch.cat([grouped.flatten(-2), rest.expand(*groups.shape[:-1], -1)], -1)


class TopK(Sort):
    """Cuts a row into groups. Its top k lie in the k groups with the largest maxima, since whatever is in another
    group comes after those k maxima. Finding these groups is a top-k of a shorter row, and then only their columns are
    sorted. The config is that of the last sort.
    """

    def run(self, call: SortCall, config: Network | TorchRadixSort) -> list[torch.Tensor]:
        if call.group_size > 1:
            maxima = _group_maxima(call.x, call.group_size, call.descending)
            _, groups = self(maxima, call.kept, maxima.dim() - 1, largest=True)
            call = call._replace(groups=groups)
        return super().run(call, config)


def _group_size(length: int, k: int) -> int:
    """A power of two near the square root of length / k, so that neither sort is much longer than the other."""
    if k == 0 or length <= LONGEST_SORTED_WHOLE or length < k * SMALLEST_GROUP**2:
        return 1
    return 1 << math.isqrt(length // k).bit_length() - 1


def _group_maxima(x: torch.Tensor, size: int, largest: bool) -> torch.Tensor:
    """As keys, of the whole groups. The sort takes in whatever follows them."""
    groups = x.unfold(-1, size, size)
    maxima, monoid = x.new_empty(groups.shape[:-1], dtype=key_dtype(x)), best_key(key_dtype(x), largest)
    reduce_rows([groups], monoid, [maxima], default_blocking(monoid))
    return maxima


def _describe_sort(x: torch.Tensor, dim: int, descending: bool) -> SortCall:
    return SortCall(x.movedim(dim, -1), dim, descending, kept=x.shape[dim])


def _describe_topk(x: torch.Tensor, k: int, dim: int, largest: bool) -> SortCall:
    return SortCall(x.movedim(dim, -1), dim, descending=largest, kept=k, group_size=_group_size(x.shape[dim], k))


launch = Sort("sort", _describe_sort)
launch_topk = TopK("topk", _describe_topk)
