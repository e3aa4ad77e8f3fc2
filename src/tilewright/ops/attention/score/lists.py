"""Finds which blocks of scores a mask hides wholly, partly or not at all, and lists them for the kernels.

`key_blocks` is (batch or 1, heads or 1, blocks of queries, 2 + blocks of keys), and `query_blocks` the same the other
way round. Row r holds how many of its blocks are not hidden; which row is the r-th longest; and then those blocks in
order, each as 2 · its number, plus 1 if it is partial.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from tilewright.ops.attention.call import AttentionCall
from tilewright.ops.attention.score import jit
from tilewright.ops.attention.score.block_mask import BLOCK
from tilewright.ops.attention.score.program import Program, of_mask
from tilewright.ops.attention.score.trace import Trace
from tilewright.runtime.prepared import Launcher, Prepared
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel

_BLOCK, _STRIP, _RUN = tl.constexpr(BLOCK), tl.constexpr(32), tl.constexpr(128)
_HIDDEN, _FULL, _PARTIAL = map(tl.constexpr, range(3))
# What each `BlockMask`'s lists were made from, by their memory, and on which stream.
_origins: "weakref.WeakKeyDictionary[Any, tuple[Any, int]]" = weakref.WeakKeyDictionary()


class Lister:
    """Makes the lists of one program, for (batch, heads, queries, keys)."""

    def __init__(self, program: Program, tensors: Sequence[Any], sizes: Sequence[int], like: Tensor) -> None:
        batch, heads, queries, keys = sizes
        batch, heads = batch if "batch" in program.hides_by else 1, heads if "head" in program.hides_by else 1
        rows, columns = triton.cdiv(queries, BLOCK), triton.cdiv(keys, BLOCK)
        self._program, self._kinds_shape = program, (batch, heads, rows, columns)
        self._shapes = (batch, heads, rows, 2 + columns), (batch, heads, columns, 2 + rows)
        self._lengths = queries, keys
        kinds, lists = like.new_empty(0, dtype=torch.int8), [like.new_empty(0, dtype=torch.int32)] * 2
        self._classify = classify_blocks.prepare(
            like.device,
            (batch * heads * rows * columns,),
            kinds,
            jit.captured(program, tensors),
            heads,
            queries,
            keys,
            FUNCTIONS=jit.function(program.code),
            HIDES=program.code.visible is not None,
        )
        grid = (batch * heads * (rows + columns),)
        self._list = list_blocks.prepare(like.device, grid, kinds, *lists, rows, columns, num_warps=1)
        self._rank = rank_rows.prepare(like.device, grid, *lists, rows, columns, num_warps=1)

    def empty(self, like: Tensor) -> list[Tensor]:
        return [like.new_empty(size=shape, dtype=torch.int32) for shape in self._shapes]

    def fill(self, tensors: Sequence[Any], lists: Sequence[Tensor]) -> Sequence[Tensor]:
        kinds = lists[0].new_empty(size=self._kinds_shape, dtype=torch.int8)
        self._classify(kinds, *self._program.tensors(tensors))
        self._list(kinds, *lists)
        self._rank(*lists)
        return lists

    def kept(self, tensors: Sequence[Any], like: Tensor) -> Sequence[Tensor]:
        """New lists, which later calls may use. Those of a CUDA graph are made only when it is replayed."""
        lists = self.empty(like)
        if (stream := _stream(like)) is not None:
            _origins[lists[0].untyped_storage()] = self._origin(tensors), stream
            self.fill(tensors, lists)
        return lists

    def current(self, call: AttentionCall) -> Sequence[Tensor]:
        """The call's own lists, brought up to date; or else lists for this call alone."""
        tensors, lists = call.function_tensors, (call.key_blocks, call.query_blocks)
        if lists[0] is not None and lists[1] is not None and (lists[0].shape, lists[1].shape) == self._shapes:
            memory, origin = lists[0].untyped_storage(), self._origin(tensors)
            made_from, stream = _origins.get(memory, (None, -1))
            if stream == _stream(call.q):
                if origin is None or origin != made_from:
                    self.fill(tensors, lists)  # type: ignore[arg-type]
                    _origins[memory] = origin, stream
                return lists  # type: ignore[return-value]
        return self.fill(tensors, self.empty(call.q))

    def _origin(self, tensors: Sequence[Any]) -> Any:
        """None if it cannot be known whether a tensor was written to."""
        read = self._program.tensors(tensors)
        if any(x.is_inference() for x in read):
            return None
        versions = [(StorageWeakRef(x.untyped_storage()), x.data_ptr(), x._version) for x in read]
        return self._program.code, self._program.numbers, self._kinds_shape, self._lengths, versions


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

    def with_lists(call: AttentionCall, lists: Sequence[Tensor]) -> AttentionCall:
        return call._replace(key_blocks=lists[0], query_blocks=lists[1])

    return with_lists(call, lister.empty(call.q)), lambda call: with_lists(call, lister.current(call))


@triton_kernel(lengths=["heads", "queries", "keys"])
def classify_blocks(
    kinds: tl.tensor,
    captured: tl.tuple,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    FUNCTIONS: tl.constexpr,
    HIDES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one block, a strip at a time, until it knows. Past the ends it repeats the last pairs."""
    follow_previous_kernel(OVERLAP)
    block, rows, columns = tl.program_id(0), tl.cdiv(queries, _BLOCK), tl.cdiv(keys, _BLOCK)
    owner, first = block // columns // rows, block // columns % rows * _BLOCK
    key = tl.minimum(block % columns * _BLOCK + tl.arange(0, _BLOCK), keys - 1)[None, :]
    end, found = first + _BLOCK, 0  # 1 for a pair that is seen, and 2 for one that is hidden
    while (first < end) & (found != (3 if HIDES else 1)):
        query = tl.minimum(first + tl.arange(0, _STRIP), queries - 1)[:, None]
        index = (owner // heads, owner % heads, query, key, keys - queries)
        flags = tl.where(FUNCTIONS("reachable", None, None, index, captured), 1, 0) + tl.zeros([1, 1], tl.int32)
        if HIDES:
            flags += tl.where(FUNCTIONS("visible", None, None, index, captured), 0, 1 << 16)
        counts = tl.sum(flags)
        found |= tl.where(counts & 0xFFFF != 0, 1, 0) | tl.where(counts >> 16 != 0, 2, 0)
        first += _STRIP
    tl.store(kinds + block, tl.where(found == 3, _PARTIAL, tl.where(found == 1, _FULL, _HIDDEN)))


@triton.jit
def _own_row(key_blocks: tl.tensor, query_blocks: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """A program's batch and head as one number, its direction, its row, and all the rows: where, how many, how long."""
    owner, row = (tl.program_id(0) // (rows + columns)).to(tl.int64), tl.program_id(0) % (rows + columns)
    by_key, lists = row >= rows, key_blocks
    if by_key:
        row, rows, columns, lists = row - rows, columns, rows, query_blocks
    return owner, by_key, row, lists + owner * rows * (2 + columns), rows, columns


@triton_kernel(lengths=["rows", "columns"])
def list_blocks(
    kinds: tl.tensor,
    key_blocks: tl.tensor,
    query_blocks: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    owner, by_key, row, lists, height, width = _own_row(key_blocks, query_blocks, rows, columns)
    own, count = lists + row * (2 + width), 0
    for start in steps(0, width, _RUN):
        block = start + tl.arange(0, _RUN)
        place = tl.where(by_key, block * height + row, row * width + block)
        kind = tl.load(kinds + owner * height * width + place, block < width, other=_HIDDEN)
        is_listed = (kind != _HIDDEN).to(tl.int32)
        tl.store(own + 1 + count + tl.cumsum(is_listed), 2 * block + (kind == _PARTIAL), is_listed != 0)
        count += tl.sum(is_listed)
    tl.store(own, count)


@triton_kernel(lengths=["rows", "columns"])
def rank_rows(
    key_blocks: tl.tensor, query_blocks: tl.tensor, rows: tl.tensor, columns: tl.tensor, OVERLAP: tl.constexpr
) -> None:
    follow_previous_kernel(OVERLAP)
    _, _, row, lists, height, width = _own_row(key_blocks, query_blocks, rows, columns)
    count, rank = tl.load(lists + row * (2 + width)), 0
    for start in steps(0, height, _RUN):
        other = start + tl.arange(0, _RUN)
        theirs = tl.load(lists + other * (2 + width), other < height, other=-1)
        rank += tl.sum(((theirs > count) | ((theirs == count) & (other < row))).to(tl.int32))
    tl.store(lists + rank * (2 + width) + 1, row)
