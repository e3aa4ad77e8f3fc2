"""Chooses between the network and torch's radix sort, and launches either."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.sort import kernel
from tilewright.runtime.explanation import Explanation
from tilewright.runtime.triton_view import rows
from tilewright.runtime.tuning.tunable import Bucket, Tunable, rounded

# Beyond these lengths torch's radix sort is faster on an H100. It has a quicker one for a single row.
CROSSOVER, SINGLE_ROW_CROSSOVER = 2**18, 2**16
LONGEST_FOR_RADIX = 2**31 - 1  # torch's own limit
COLUMNS_IN_A_WORD = 2**32
STAGES_PER_PASS = 4  # of a merge across tiles
MERGING_THREADS = 256
REGISTERS_PER_WORD = 8  # at most, so that an SM holds two tiles and one computes while the other waits
SOURCES = [Path(__file__).with_name(name) for name in ("kernel.py", "network.py", "keys.py")]


@dataclass(frozen=True)
class Network:
    tile: int  # the longest run that one program sorts
    words_per_thread: int


@dataclass(frozen=True)
class TorchRadixSort:
    pass


class Call(NamedTuple):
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
    def bucket(self, call: Call) -> Bucket:
        shape = {"rows": rounded(call.x.shape[:-1].numel()), "width": rounded(call.size)}
        return {"dtype": str(call.x.dtype), **shape, "fits_words": call.fits_words}

    def default(self, call: Call) -> Network | TorchRadixSort:
        crossover = SINGLE_ROW_CROSSOVER if call.x.shape[:-1].numel() == 1 else CROSSOVER
        if not call.fits_words or crossover < call.size <= LONGEST_FOR_RADIX:
            return TorchRadixSort()
        return Network(4096, 8 if call.size <= 2048 else 16)

    def candidates(self, call: Call) -> list[Network | TorchRadixSort]:
        tiles = [tile for tile in (1024, 2048, 8192) if call.size > min(tile, 4096)]
        networks = [Network(tile, words) for tile in (4096, *tiles) for words in (8, 16)]
        return [TorchRadixSort(), *(networks if call.fits_words else ())]

    def explain(self, call: Call) -> Explanation:
        if call.fits_words:
            return super().explain(call)
        return Explanation(self.name, TorchRadixSort(), ("a key and its column do not fit in one 64-bit word",))

    def run(self, call: Call, config: Network | TorchRadixSort) -> list[torch.Tensor]:
        shape = list(call.x.shape[:-1])
        shape.insert(call.dim, call.kept)
        results = [call.x.new_empty(shape), call.x.new_empty(shape, dtype=torch.int64)]
        values, indices = (result.movedim(call.dim, -1) for result in results)
        if values.numel() and isinstance(config, Network):
            _by_network(call, config, values, indices)
        elif values.numel():
            _by_radix(call, values, indices)
        return results


def _by_network(call: Call, config: Network, values: torch.Tensor, indices: torch.Tensor) -> None:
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
        *(rows(x), None if call.groups is None else rows(call.groups), runs, results if runs is None else None),
        *(count, x.shape[-1], size, kept, call.group_size.bit_length() - 1, int(call.descending)),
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
            *(runs, size, programs_per_row, top - stages),
            STAGES=stages,
            MIRROR=top == level,
            TILE=tile,
            THREADS=MERGING_THREADS,
        )


def _by_radix(call: Call, values: torch.Tensor, indices: torch.Tensor) -> None:
    x, columns = call.x, None
    if call.groups is not None:
        columns = _columns_in_order(call.groups, call.group_size, x.shape[-1])
    keys = x if columns is None else x.gather(-1, columns)
    if keys.is_floating_point():  # on a GPU torch would order NaNs by their bits, and put the negative ones first
        keys = keys.nan_to_num(torch.nan, torch.inf, -torch.inf)
    order = keys.sort(stable=True, descending=call.descending).indices[..., : call.kept]
    indices.copy_(order if columns is None else columns.gather(-1, order))
    torch.gather(x, -1, indices, out=values)


def _columns_in_order(groups: torch.Tensor, group_size: int, length: int) -> torch.Tensor:
    grouped = groups.sort().values.unsqueeze(-1) * group_size + torch.arange(group_size, device=groups.device)
    rest = torch.arange(length - length % group_size, length, device=groups.device)
    return torch.cat([grouped.flatten(-2), rest.expand(*groups.shape[:-1], -1)], -1)


def _describe(x: torch.Tensor, dim: int, descending: bool) -> Call:
    return Call(x.movedim(dim, -1), dim, descending, x.shape[dim])


launch = Sort("sort", _describe, SOURCES)
