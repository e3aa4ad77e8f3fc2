"""The stages of a reduction or scan over any monoid, which all keep the order of the elements.

A program takes `ROWS` rows and walks one chunk of them, a tile at a time. Where rows are cut into several chunks to
fill the card, a first launch writes the total of each, and a second one combines those. A scan then reads
its input twice, so a large one goes to `scan_tiles` instead.
"""

import triton
import triton.language as tl

from tilewright.ops.reduce.monoids import Reduction, combine_tiles, last_column, scan_tile
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import row_of


@triton_kernel(lengths=["count"])
def reduce_chunks(
    inputs: tl.tuple,
    outputs: tl.tuple,
    count: tl.tensor,
    length: tl.tensor,
    monoid: Reduction,
    FINISH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes the total of each chunk: as the result with `FINISH`, or else as an element."""
    follow_previous_kernel(OVERLAP)
    row = _own_rows(ROWS)
    start, stop = _own_chunk(length, BLOCK)
    total = _identity(monoid, ROWS)
    for first in steps(start, stop, BLOCK):
        column, in_row = _columns(first, length, BLOCK)
        elements = _load(inputs, row, column, (row < count) & in_row, monoid, LIFT=True)
        total = combine_tiles(total, monoid.fold(elements, monoid.combine), monoid.combine)
    if FINISH:
        _store(outputs, row, 0, monoid.finish(total), row < count)
    else:
        _store(outputs, row, tl.program_id(1), total, row < count)


@triton_kernel(lengths=["count", "chunks"])
def reduce_totals(
    totals: tl.tuple,
    outputs: tl.tuple,
    count: tl.tensor,
    chunks: tl.tensor,
    monoid: Reduction,
    CHUNKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    row = _own_rows(1)
    _store(outputs, row, 0, monoid.finish(_total_before(totals, row, count, chunks, monoid, CHUNKS)), row < count)


@triton_kernel(lengths=["count"])
def scan_chunks(
    inputs: tl.tuple,
    totals: tl.tuple | None,
    outputs: tl.tuple,
    count: tl.tensor,
    length: tl.tensor,
    monoid: Reduction,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    row = _own_rows(ROWS)
    start, stop = _own_chunk(length, BLOCK)
    if totals is None:
        carry = _identity(monoid, ROWS)
    else:
        carry = _total_before(totals, row, count, tl.program_id(1), monoid, BLOCK)
    for first in steps(start, stop, BLOCK):
        column, in_row = _columns(first, length, BLOCK)
        inside = (row < count) & in_row
        prefixes = scan_tile(_load(inputs, row, column, inside, monoid, LIFT=True), monoid.combine)
        prefixes = combine_tiles(carry, prefixes, monoid.combine)
        _store(outputs, row, column, monoid.finish(prefixes), inside)
        carry = [last_column(part) for part in prefixes]


@triton_kernel(lengths=["tiles"])
def scan_tiles(
    inputs: tl.tuple,
    totals: tl.tuple,
    outputs: tl.tuple,
    flags: tl.tensor,  # zeros: one for each tile, set once its total is written, and then a counter
    tiles: tl.tensor,  # of a row
    length: tl.tensor,
    monoid: Reduction,
    BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program holds one tile while it waits for the totals before it, back to the start of a window.

    A window's first tile gives the total of the row so far. So the order of combining never depends on timing.
    """
    follow_previous_kernel(OVERLAP)
    ticket = tl.atomic_add(flags + tl.num_programs(0), 1, sem="relaxed")  # so that those it waits for have started
    row, tile = tl.full((1, 1), ticket // tiles, tl.int64), ticket % tiles
    column, inside = _columns(tile.to(tl.int64) * BLOCK, length, BLOCK)
    prefixes = scan_tile(_load(inputs, row, column, inside, monoid, LIFT=True), monoid.combine)
    total = [last_column(part) for part in prefixes]
    if tile % WINDOW != 0:
        _publish(totals, row, tile, total, flags + ticket)

    earlier, is_earlier = _columns(tl.maximum(tile - 1, 0) // WINDOW * WINDOW, tile, WINDOW)
    awaited, missing = flags + (ticket - tile) + earlier, tl.full([], 1, tl.int32)
    while missing > 0:
        missing = 1 - tl.min(tl.load(awaited, is_earlier, other=1, volatile=True))
    carry = monoid.fold(_load(totals, row, earlier, is_earlier, monoid, LIFT=False), monoid.combine)
    if tile % WINDOW == 0:
        _publish(totals, row, tile, combine_tiles(carry, total, monoid.combine), flags + ticket)
    _store(outputs, row, column, monoid.finish(combine_tiles(carry, prefixes, monoid.combine)), inside)


@triton.jit
def _publish(totals: tl.tuple, row: tl.tensor, tile: tl.tensor, total: tl.tuple, flag: tl.tensor) -> None:
    _store(totals, row, tile, total, None)
    tl.debug_barrier()
    tl.atomic_xchg(flag, 1, sem="release")


@triton.jit
def _own_rows(ROWS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def _own_chunk(length: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    share = tl.cdiv(tl.cdiv(tl.cast(length, tl.int64), BLOCK), tl.num_programs(1)) * BLOCK
    return tl.program_id(1) * share, tl.minimum((tl.program_id(1) + 1) * share, length)


@triton.jit
def _columns(first: tl.tensor, stop: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """A tile's columns, and which of them come before `stop`. Comparing in 32 bits takes half the instructions."""
    lanes = tl.arange(0, BLOCK)[None, :]
    return tl.cast(first, tl.int64) + lanes, lanes < tl.minimum(tl.cast(stop, tl.int64) - first, BLOCK).to(tl.int32)


@triton.jit
def _total_before(
    totals: tl.tuple, row: tl.tensor, count: tl.tensor, chunk: tl.tensor, monoid: Reduction, BLOCK: tl.constexpr
) -> tl.tuple:
    total = _identity(monoid, row.shape[0])
    for first in steps(0, chunk, BLOCK):
        column, before = _columns(first, chunk, BLOCK)
        elements = _load(totals, row, column, (row < count) & before, monoid, LIFT=False)
        total = combine_tiles(total, monoid.fold(elements, monoid.combine), monoid.combine)
    return total


@triton.jit
def _identity(monoid: Reduction, ROWS: tl.constexpr) -> tl.tuple:
    parts: tl.tuple = ()
    for i in tl.static_range(len(monoid.identity)):
        parts += (tl.full((ROWS, 1), monoid.identity[i], monoid.dtypes[i]),)
    return parts


@triton.jit
def _load(
    tensors: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor, monoid: Reduction, LIFT: tl.constexpr
) -> tl.tuple:
    """Inputs with `LIFT`, or else totals, which a running program may have written. Idle lanes hold the identity."""
    parts = [tl.load(row_of(tensor, row, (column,)), mask=inside, volatile=not LIFT) for tensor in tensors]
    if LIFT:
        parts = monoid.lift(parts, column)
    identity = _identity(monoid, 1)
    elements: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        elements += (tl.where(inside, parts[i].to(monoid.dtypes[i]), identity[i]),)
    return elements


@triton.jit
def _store(tensors: tl.tuple, row: tl.tensor, column: tl.tensor, parts: tl.tuple, inside: tl.tensor) -> None:
    for i in tl.static_range(len(tensors)):
        tl.store(row_of(tensors[i], row, (column,)), parts[i], mask=inside)
