"""Finds which blocks of scores a mask hides wholly, partly or not at all, and lists them for the kernels.

`key_blocks` is (batch or 1, heads or 1, blocks of queries, 2 + blocks of keys), and `query_blocks` the same the other
way round. Row r holds how many of its blocks are not hidden; which row is the r-th longest; and then those blocks in
order, each as 2 · its number, plus 1 if it is partial.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.attention.call import AttentionCall
from tilewright.ops.attention.score import jit
from tilewright.ops.attention.score.block_mask import BLOCK
from tilewright.ops.attention.score.program import Program, of_mask
from tilewright.ops.attention.score.trace import Trace
from tilewright.runtime.prepared import Launcher, Prepared, allocator
from tilewright.runtime.triton_kernel import INTERPRETED, follow_previous_kernel, steps, triton_kernel

_BLOCK, _ROWS = tl.constexpr(BLOCK), tl.constexpr(64)
# A strip's queries go one by one, so that only the keys are spread over the lanes. The interpreter would be too slow.
_STRIP = tl.constexpr(BLOCK if INTERPRETED else 16)
_SEEN, _HIDES = tl.constexpr(1), tl.constexpr(2)  # the bits of a block's kind: whether some pair is seen; is hidden


class Lister:
    """Makes the lists of one program, for (batch, heads, queries, keys)."""

    def __init__(self, program: Program, tensors: Sequence[Any], sizes: Sequence[int], like: Tensor) -> None:
        batch, heads, queries, keys = sizes
        batch, heads = batch if "batch" in program.hides_by else 1, heads if "head" in program.hides_by else 1
        rows, columns = triton.cdiv(queries, BLOCK), triton.cdiv(keys, BLOCK)
        self._program = program
        self._shapes = (batch, heads, rows, 2 + columns), (batch, heads, columns, 2 + rows)
        self._identity = program.code, program.numbers, batch, heads, queries, keys
        kinds = like.new_empty(batch * heads * 2 * rows * columns, dtype=torch.int8)
        lists = [like.new_empty(shape, dtype=torch.int32) for shape in self._shapes]
        self._new_kinds, self._new_by_query, self._new_by_key = map(allocator, (kinds, *lists))
        self._classify = classify_blocks.prepare(
            like.device,
            (batch * heads * rows * columns,),
            kinds,
            jit.captured(program, tensors),
            heads,
            queries,
            keys,
            FUNCTIONS=jit.function(program.code),
            LAST_KIND=1 if program.code.visible is None else 3,
            num_warps=1,
        )
        grid = (batch * heads * (rows + columns),)
        self._list = list_blocks.prepare(like.device, grid, kinds, *lists, rows, columns)

    def empty(self) -> tuple[Tensor, Tensor]:
        return self._new_by_query(), self._new_by_key()

    def fill(self, tensors: Sequence[Any], lists: Sequence[Tensor]) -> Sequence[Tensor]:
        kinds = self._new_kinds()
        self._classify(kinds, *self._program.tensors(tensors))
        self._list(kinds, *lists)
        return lists

    def kept(self, tensors: Sequence[Any], like: Tensor) -> Sequence[Tensor]:
        """New lists, whose memory notes what they were made from, and on which stream."""
        if torch.is_inference_mode_enabled():  # they may be trained with later
            with torch.inference_mode(False):
                return self.kept(tensors, like)
        lists = self.empty()
        if (stream := _stream(like)) is not None:
            self.fill(tensors, lists)
            lists[0].untyped_storage().origin = self._identity, stream  # type: ignore[attr-defined]
        return lists

    def with_lists(self, call: AttentionCall) -> AttentionCall:
        """The call's own, brought up to date; or else lists for this call alone."""
        tensors, by_query, by_key = call.function_tensors, call.key_blocks, call.query_blocks
        if by_query is not None and by_key is not None and (by_query.shape, by_key.shape) == self._shapes:
            memory: Any = by_query.untyped_storage()
            made_from, stream = getattr(memory, "origin", (None, -1))
            if stream == _stream(call.q):
                # Not every write to a tensor advances its version, so one that is read may always have changed.
                if self._program.places or self._identity != made_from:
                    self.fill(tensors, (by_query, by_key))
                    memory.origin = self._identity, stream
                return call
        by_query, by_key = self.fill(tensors, self.empty())
        return call._replace(key_blocks=by_query, query_blocks=by_key)


def _stream(like: Tensor) -> int | None:
    """None while a graph is captured: what its replays will find in the captured tensors is not known yet."""
    if not like.is_cuda:
        return 0
    return None if torch.cuda.is_current_stream_capturing() else torch._C._cuda_getCurrentRawStream(like.get_device())


def _prepare(like: Tensor, sizes: tuple[int, ...], *fields: Any) -> Launcher:
    lister = Lister(*of_mask(Trace(*fields), sizes), sizes, like)
    return lambda like, sizes, text, captured, *_: lister.kept([None, None, *(captured or ())], like)


_prepared = Prepared(_prepare)


def for_block_mask(trace: Trace, sizes: tuple[int, ...], like: Tensor) -> Sequence[Tensor]:
    return _prepared(like, sizes, *trace)


def for_call(call: AttentionCall) -> tuple[AttentionCall, Callable[[AttentionCall], AttentionCall]]:
    """The call with blank lists, to prepare a kernel for; and what gives any call like it its true ones."""
    sizes = call.sequences, call.heads, call.queries, call.capacity
    lister = Lister(Program.of(call, only_masks=True), call.function_tensors, sizes, call.q)
    by_query, by_key = lister.empty()
    return call._replace(key_blocks=by_query, query_blocks=by_key), lister.with_lists


@triton_kernel(lengths=["heads", "queries", "keys"])
def classify_blocks(
    kinds: tl.tensor,  # for each batch and head, a matrix of blocks and then its transpose
    captured: tl.tuple,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    FUNCTIONS: tl.constexpr,
    LAST_KIND: tl.constexpr,  # after which there is no more to learn
    OVERLAP: tl.constexpr,
) -> None:
    """A warp takes one block, a strip of queries at a time. Past the ends it repeats the last pairs."""
    follow_previous_kernel(OVERLAP)
    block, rows, columns = tl.program_id(0), tl.cdiv(queries, _BLOCK), tl.cdiv(keys, _BLOCK)
    owner, row, column = block // columns // rows, block // columns % rows, block % columns
    key = tl.minimum(column * _BLOCK + tl.arange(0, _BLOCK), keys - 1)
    first, kind = row * _BLOCK, 0
    while (first < (row + 1) * _BLOCK) & (kind != LAST_KIND):
        any_seen, all_visible = key < 0, key >= 0
        for i in tl.static_range(1 if INTERPRETED else _STRIP):
            query = tl.minimum(first + (tl.arange(0, _STRIP)[:, None] if INTERPRETED else i), queries - 1)
            index = (owner // heads, owner % heads, query, key, keys - queries)
            any_seen |= FUNCTIONS("reachable", None, None, index, captured)
            all_visible &= FUNCTIONS("visible", None, None, index, captured)
        kind |= tl.max(tl.where(any_seen, _SEEN, 0)) | tl.max(tl.where(all_visible, 0, _HIDES))
        first += _STRIP
    kinds += owner.to(tl.int64) * 2 * rows * columns
    tl.store(kinds + row * columns + column, kind)
    tl.store(kinds + (columns + column) * rows + row, kind)


@triton_kernel(lengths=["rows", "columns"])
def list_blocks(
    kinds: tl.tensor,
    key_blocks: tl.tensor,
    query_blocks: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    """A program writes one row of either direction. It counts all the others too, which is quicker than a launch."""
    follow_previous_kernel(OVERLAP)
    owner, row = (tl.program_id(0) // (rows + columns)).to(tl.int64), tl.program_id(0) % (rows + columns)
    kinds, lists = kinds + owner * 2 * rows * columns, key_blocks
    if row >= rows:
        kinds, lists, row, rows, columns = kinds + rows * columns, query_blocks, row - rows, columns, rows
    lists += owner * rows * (2 + columns)
    own, count, rank = lists + row * (2 + columns), 0, 0
    for start in steps(0, columns, _BLOCK):
        block = start + tl.arange(0, _BLOCK)
        kind = tl.load(kinds + row * columns + block, block < columns, other=0).to(tl.int32)
        tl.store(own + 1 + count + tl.cumsum(kind & _SEEN), 2 * block + kind // _HIDES, kind & _SEEN != 0)
        count += tl.sum(kind & _SEEN)
    for first in steps(0, rows, _ROWS):
        other, theirs = first + tl.arange(0, _ROWS), tl.zeros([_ROWS], tl.int32)
        for start in steps(0, columns, _ROWS):
            down, across = other[:, None], start + tl.arange(0, _ROWS)[None, :]
            square = tl.load(kinds + down * columns + across, (down < rows) & (across < columns), other=0)
            theirs += tl.sum(square.to(tl.int32) & _SEEN, 1)
        rank += tl.sum(((theirs > count) | ((theirs == count) & (other < row))).to(tl.int32))
    tl.store(own, count)
    tl.store(lists + rank * (2 + columns) + 1, row)
