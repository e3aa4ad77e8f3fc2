"""Finds which blocks of scores a mask hides wholly, partly or not at all, and lists them for the kernels.

`key_blocks` is (batch or 1, heads or 1, blocks of queries, 2 + blocks of keys), and `query_blocks` the same the other
way round. Row r holds how many of its blocks are not hidden; which row is the r-th longest; and then those blocks in
order, each as 2 · its number, plus 1 if it is partial.

A `BlockMask` keeps a copy of the tensors that its function reads, since not every write to them advances their version.
Each call compares the two on the GPU, and the kernels here end at once if nothing has changed.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.attention.call import AttentionCall
from tilewright.ops.attention.score import jit
from tilewright.ops.attention.score.block_mask import BLOCK
from tilewright.ops.attention.score.program import Program, of_mask
from tilewright.ops.attention.score.reference import span
from tilewright.ops.attention.score.trace import Trace
from tilewright.runtime.prepared import Launcher, Prepared, allocator
from tilewright.runtime.triton_kernel import INTERPRETED, follow_previous_kernel, steps, triton_kernel

_BLOCK, _ROWS = tl.constexpr(BLOCK), tl.constexpr(64)
# A strip's queries go one by one, so that only the keys are spread over the lanes. The interpreter would be too slow.
_STRIP = tl.constexpr(BLOCK if INTERPRETED else 8)
_SEEN, _HIDES = tl.constexpr(1), tl.constexpr(2)  # the bits of a block's kind: whether some pair is seen; is hidden
_PROGRAMS, _CHUNK = tl.constexpr(2**14), tl.constexpr(4096)
# The bytes of a lister's notes: a flag for each of its two kernels, the blocks' kinds, and then the copies.
_CHANGED, _CLASSIFIED, _KINDS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(16)
MOST_COPIED_BYTES = 2**25  # a function that reads more has its blocks sorted at each call


@dataclass
class _Origin:
    """What a `BlockMask`'s lists were made from, and on which stream. It hangs on their memory."""

    identity: Any
    stream: int
    notes: Tensor
    versions: Any = None  # of the tensors, when they were last compared


class Lister:
    """Makes the lists of one program, for (batch, heads, queries, keys). It `keeps` copies for a `BlockMask`."""

    def __init__(
        self, program: Program, tensors: Sequence[Any], sizes: Sequence[int], like: Tensor, keeps: bool
    ) -> None:
        batch, heads, queries, keys = sizes
        batch, heads = batch if "batch" in program.hides_by else 1, heads if "head" in program.hides_by else 1
        rows, columns = triton.cdiv(queries, BLOCK), triton.cdiv(keys, BLOCK)
        blocks, read = batch * heads * rows * columns, program.tensors(tensors)
        spans = [span(x) * x.element_size() for x in read]
        self._program, self._identity = program, (program.code, program.numbers, batch, heads, queries, keys, spans)
        self._shapes = (batch, heads, rows, 2 + columns), (batch, heads, columns, 2 + rows)

        copied = spans if keeps and sum(spans) <= MOST_COPIED_BYTES else ()
        starts = list(accumulate(copied, initial=_KINDS.value + 2 * blocks))
        notes = like.new_empty(starts.pop(), dtype=torch.int8)
        lists = [like.new_empty(shape, dtype=torch.int32) for shape in self._shapes]
        self._new_notes, self._new_by_query, self._new_by_key = map(allocator, (notes, *lists))
        self._compare = [
            compare_and_copy.prepare(like.device, (triton.cdiv(size, _CHUNK.value),), x, notes, start, size)
            for x, start, size in zip(read, starts, spans, strict=False)
        ]
        self._classify_if_changed, self._classify = (
            classify_blocks.prepare(
                like.device,
                (min(blocks, _PROGRAMS.value),),
                notes,
                jit.captured(program, tensors),
                blocks=blocks,
                heads=heads,
                queries=queries,
                keys=keys,
                always=always,
                FUNCTIONS=jit.function(program.code),
                LAST_KIND=1 if program.code.visible is None else 3,
                num_warps=1,
            )
            for always in (0, 1)
        )
        self._list = list_blocks.prepare(like.device, (batch * heads * (rows + columns),), notes, *lists, rows, columns)

    def empty(self) -> tuple[Tensor, Tensor]:
        return self._new_by_query(), self._new_by_key()

    def kept(self, tensors: Sequence[Any], like: Tensor) -> Sequence[Tensor]:
        """New lists for a `BlockMask`."""
        if torch.is_inference_mode_enabled():  # it may be trained with later
            with torch.inference_mode(False):
                return self.kept(tensors, like)
        lists = self.empty()
        if (stream := _stream(like)) is not None:
            self._start(self._program.tensors(tensors), lists, stream)
        return lists

    def with_lists(self, call: AttentionCall, is_backward: bool = False) -> AttentionCall:
        """The call's own, brought up to date; or else lists for this call alone."""
        read, by_query, by_key = self._program.tensors(call.function_tensors), call.key_blocks, call.query_blocks
        if by_query is not None and by_key is not None and (by_query.shape, by_key.shape) == self._shapes:
            origin = getattr(by_query.untyped_storage(), "origin", None)
            if origin is not None and origin.stream == _stream(call.q):
                if origin.identity != self._identity:
                    origin = self._start(read, (by_query, by_key), origin.stream)
                elif read and not (is_backward and origin.versions and origin.versions == _versions(read)):
                    self._update(read, (by_query, by_key), origin.notes, always=not self._compare)
                origin.versions = _versions(read)  # since its forward pass, autograd trusts those too
                return call
        notes, (by_query, by_key) = self._new_notes(), self.empty()
        self._classify(notes, *read)
        self._list(notes, by_query, by_key)
        return call._replace(key_blocks=by_query, query_blocks=by_key)

    def _start(self, read: list[Tensor], lists: Sequence[Tensor], stream: int) -> _Origin:
        origin = _Origin(self._identity, stream, self._new_notes())
        self._update(read, lists, origin.notes, always=True)
        lists[0].untyped_storage().origin = origin  # type: ignore[attr-defined]
        return origin

    def _update(self, read: list[Tensor], lists: Sequence[Tensor], notes: Tensor, always: bool) -> None:
        for compare, tensor in zip(self._compare, read, strict=False):
            compare(tensor, notes)
        (self._classify if always else self._classify_if_changed)(notes, *read)
        self._list(notes, *lists)


def _versions(tensors: list[Tensor]) -> list[Any] | None:
    if any(x.is_inference() for x in tensors):
        return None
    return [(weakref.ref(x.untyped_storage()), x.data_ptr(), x._version) for x in tensors]


def _stream(like: Tensor) -> int | None:
    """None while a graph is captured: what its replays will find in the captured tensors is not known yet."""
    if not like.is_cuda:
        return 0
    return None if torch.cuda.is_current_stream_capturing() else torch._C._cuda_getCurrentRawStream(like.get_device())


def _prepare(like: Tensor, sizes: tuple[int, ...], *fields: Any) -> Launcher:
    lister = Lister(*of_mask(Trace(*fields), sizes), sizes, like, keeps=True)
    return lambda like, sizes, text, captured, *_: lister.kept([None, None, *(captured or ())], like)


_prepared = Prepared(_prepare)


def for_block_mask(trace: Trace, sizes: tuple[int, ...], like: Tensor) -> Sequence[Tensor]:
    return _prepared(like, sizes, *trace)


def for_call(call: AttentionCall) -> tuple[AttentionCall, Callable[..., AttentionCall]]:
    """The call with blank lists, to prepare a kernel for; and what gives any call like it its true ones."""
    sizes = call.sequences, call.heads, call.queries, call.capacity
    program = Program.of(call, only_masks=True)
    lister = Lister(program, call.function_tensors, sizes, call.q, keeps=call.key_blocks is not None)
    by_query, by_key = lister.empty()
    return call._replace(key_blocks=by_query, query_blocks=by_key), lister.with_lists


@triton_kernel(lengths=["start", "size"])
def compare_and_copy(
    tensor: tl.tensor, notes: tl.tensor, start: tl.tensor, size: tl.tensor, OVERLAP: tl.constexpr
) -> None:
    follow_previous_kernel(OVERLAP)
    byte = tl.program_id(0) * _CHUNK + tl.arange(0, _CHUNK)
    now = tl.load(tensor.to(tl.pointer_type(tl.int8)) + byte, byte < size, other=0)
    if tl.max((now != tl.load(notes + start + byte, byte < size, other=0)).to(tl.int32)) != 0:
        tl.store(notes + start + byte, now, byte < size)
        tl.store(notes + _CHANGED, 1)


@triton_kernel(lengths=["blocks", "heads", "queries", "keys", "always"])
def classify_blocks(
    notes: tl.tensor,  # its kinds are, for each batch and head, a matrix of blocks and then its transpose
    captured: tl.tuple,
    blocks: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    always: tl.tensor,
    FUNCTIONS: tl.constexpr,
    LAST_KIND: tl.constexpr,  # after which there is no more to learn
    OVERLAP: tl.constexpr,
) -> None:
    """A warp takes a block at a time, by strips of queries. Past the ends it repeats the last pairs."""
    follow_previous_kernel(OVERLAP)
    has_work = (always | tl.load(notes + _CHANGED)) != 0
    if tl.program_id(0) == 0:
        tl.store(notes + _CLASSIFIED, has_work)
    rows, columns = tl.cdiv(queries, _BLOCK), tl.cdiv(keys, _BLOCK)
    for block in steps(tl.program_id(0), tl.where(has_work, blocks, 0), _PROGRAMS):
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
        kinds = notes + _KINDS + owner.to(tl.int64) * 2 * rows * columns
        tl.store(kinds + row * columns + column, kind)
        tl.store(kinds + (columns + column) * rows + row, kind)


@triton_kernel(lengths=["rows", "columns"])
def list_blocks(
    notes: tl.tensor,
    key_blocks: tl.tensor,
    query_blocks: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    """A program writes one row of either direction. It counts all the others too, which is quicker than a launch."""
    follow_previous_kernel(OVERLAP)
    if tl.load(notes + _CLASSIFIED) == 0:
        return
    if tl.program_id(0) == 0:
        tl.store(notes + _CHANGED, 0)
    owner, row = (tl.program_id(0) // (rows + columns)).to(tl.int64), tl.program_id(0) % (rows + columns)
    kinds, lists = notes + _KINDS + owner * 2 * rows * columns, key_blocks
    is_transposed = row >= rows
    if is_transposed:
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
        # If the call is causal as well, later queries and earlier keys have more work.
        wins_tie = tl.where(is_transposed, other < row, (other > row) & (other < rows))
        rank += tl.sum(((theirs > count) | ((theirs == count) & wins_tie)).to(tl.int32))
    tl.store(own, count)
    tl.store(lists + rank * (2 + columns) + 1, row)
