"""Sorts rows as words of (key, column), a tile at a time. A row longer than a tile is then merged through memory."""

import triton
import triton.language as tl

from tilewright.ops.sort import network
from tilewright.ops.sort.keys import column_of, greatest, ordered_key, pack
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import Rows, row_of


@triton_kernel(lengths=["count", "length", "size", "kept", "group_bits", "descending"])
def sort_tiles(
    x: Rows,
    groups: Rows | None,
    runs: tl.tensor | None,
    results: tl.tuple | None,
    count: tl.tensor,
    length: tl.tensor,
    size: tl.tensor,
    kept: tl.tensor,
    group_bits: tl.tensor,
    descending: tl.tensor,
    WORD: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Sorts `size` columns of each row: all of them, or those in its `groups` and those after its last whole group."""
    follow_previous_kernel(OVERLAP)
    row, place = _place(1 if runs is None else tl.cdiv(size.to(tl.int64), WIDTH), ROWS, WIDTH)
    inside = (row < count) & (place < size)
    column = place
    if groups is not None:
        grouped = place >> group_bits < kept
        group = tl.load(row_of(groups, row, (place >> group_bits,)), mask=inside & grouped)
        column = tl.where(grouped, place + (group - (place >> group_bits) << group_bits), place + length - size)
    keys = ordered_key(tl.load(row_of(x, row, (column,)), mask=inside))
    words = tl.where(inside, pack(keys ^ -descending, column, WORD), greatest(WORD))
    words = network.sort_runs(words, WIDTH, THREADS)
    if runs is None:
        _store_results(x, results, row, place, words, (row < count) & (place < kept))
    else:
        tl.store(_own_tile(runs, WIDTH), words)


@triton_kernel(lengths=["size", "programs_per_row", "low_bits"])
def merge_across_tiles(
    runs: tl.tensor,
    size: tl.tensor,
    programs_per_row: tl.tensor,
    low_bits: tl.tensor,
    STAGES: tl.constexpr,
    MIRROR: tl.constexpr,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The stages for the position's bits just above its `low_bits`, in place.

    Every run ascends, so the padding up to a power of two would never move, and needs no memory.
    """
    follow_previous_kernel(OVERLAP)
    row, thread = _place(programs_per_row, 1, THREADS)
    width = tl.cdiv(size.to(tl.int64), TILE) * TILE
    stride = 1 << low_bits.to(tl.int64)
    low = thread & (stride - 1)
    places: tl.tuple = ()
    for i in tl.static_range(1 << STAGES):
        mirrored = stride - 1 - low if MIRROR and i >> (STAGES - 1) else low
        places += ((thread - low << STAGES) + i * stride + mirrored,)
    runs += row * width
    registers = [tl.load(runs + place, place < width, greatest(runs.dtype.element_ty)) for place in places]
    registers = network.merge_registers(registers, STAGES, MIRROR)
    for i in tl.static_range(1 << STAGES):
        tl.store(runs + places[i], registers[i], mask=places[i] < width)


@triton_kernel(lengths=["size", "kept"])
def merge_within_tiles(
    x: Rows,
    runs: tl.tensor,
    results: tl.tuple | None,
    size: tl.tensor,
    kept: tl.tensor,
    TILE: tl.constexpr,
    THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The stages that `merge_across_tiles` leaves. The last merge of a sort writes the results."""
    follow_previous_kernel(OVERLAP)
    words = network.sort_bitonic(tl.load(_own_tile(runs, TILE)), THREADS)
    if results is None:
        tl.store(_own_tile(runs, TILE), words)
    else:
        row, place = _place(tl.cdiv(size.to(tl.int64), TILE), 1, TILE)
        _store_results(x, results, row, place, words, place < kept)


@triton.jit
def _place(programs_per_row: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """This program's rows, and its positions in them."""
    program = tl.program_id(0).to(tl.int64)
    row = program // programs_per_row * ROWS + tl.arange(0, ROWS)
    place = program % programs_per_row * WIDTH + tl.arange(0, WIDTH)
    return row[:, None], place[None, :]


@triton.jit
def _own_tile(runs: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return runs + tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]


@triton.jit
def _store_results(
    x: Rows, results: tl.tuple, row: tl.tensor, place: tl.tensor, words: tl.tensor, mask: tl.tensor
) -> None:
    """The values come from x again, since a key keeps neither a zero's sign nor a NaN's bits."""
    values, indices = results
    column = column_of(words)
    tl.store(row_of(indices, row, (place,)), column, mask=mask)
    tl.store(row_of(values, row, (place,)), tl.load(row_of(x, row, (column,)), mask=mask), mask=mask)


@triton_kernel()
def restore_nans(
    x: Rows, values: Rows, indices: Rows, length: tl.tensor, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """Gives each NaN among the sorted values its bits from x."""
    follow_previous_kernel(OVERLAP)
    blocks = tl.cdiv(length, BLOCK)
    row, places = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    found = tl.load(row_of(values, row, (places,)), places < length, other=0.0)
    is_nan = ordered_key(found) == greatest(found.dtype)
    columns = tl.load(row_of(indices, row, (places,)), is_nan)
    tl.store(row_of(values, row, (places,)), tl.load(row_of(x, row, (columns,)), is_nan), is_nan)
