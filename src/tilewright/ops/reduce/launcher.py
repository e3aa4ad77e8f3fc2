"""Cuts rows into tiles and chunks, and launches the stages of a reduction or a scan."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton

from tilewright import planner
from tilewright.hardware.gpus import WARP_SIZE
from tilewright.ops.reduce import kernel, monoids
from tilewright.ops.reduce.api import new_prefixes, new_totals
from tilewright.ops.reduce.monoids import Instance
from tilewright.ops.sort.keys import key_dtype
from tilewright.runtime.device import gpu_of, reserved_sms
from tilewright.runtime.triton_view import Rows, rows
from tilewright.runtime.tuning.tunable import Blocking, Bucket, RowTunable, rounded

PROGRAMS_PER_SM = 16
TOTALS_AT_A_TIME = 512
SHORT_WIDTHS = (4, 16, 64, 256, 1024)  # of the tiles that several rows share
ADJACENT_ROWS = 32  # to a tile, where it is the rows that lie side by side in memory
ONE_PASS_LENGTH, ONE_PASS_ELEMENTS = 2**15, 2**20  # of a row, and in all; a scan of fewer is faster in two passes
HELD_BYTES = 256  # by a thread, while a scan in one pass waits for the tiles before its own

Tensors = Sequence[torch.Tensor]


class Tiling(NamedTuple):
    grid: tuple[int, int]  # groups of rows, chunks of each
    row_count: int
    keywords: dict[str, Any]  # that the kernels which walk the inputs have in common


def reduce_rows(inputs: Tensors, monoid: Instance, outputs: Tensors, blocking: Blocking) -> None:
    """Along the inputs' last axis."""
    if outputs[0].numel() == 0:
        return
    device, tiling = inputs[0].device, _tiling(inputs, monoid, blocking)
    results, chunks = _rows([output.unsqueeze(-1) for output in outputs]), tiling.grid[1]
    if chunks == 1:
        kernel.reduce_chunks.launch(device, tiling.grid, outputs=results, FINISH=True, **tiling.keywords)
        return
    kernel.reduce_totals.launch(
        device,
        (tiling.row_count,),
        totals=_chunk_totals(inputs[0], monoid, tiling),
        outputs=results,
        count=tiling.row_count,
        chunks=chunks,
        monoid=monoid.reduction,
        CHUNKS=TOTALS_AT_A_TIME,
    )


def scan_rows(inputs: Tensors, monoid: Instance, outputs: Tensors, blocking: Blocking) -> None:
    if outputs[0].numel() == 0:
        return
    tiling = _tiling(inputs, monoid, blocking)
    is_large = inputs[0].shape[-1] >= ONE_PASS_LENGTH and inputs[0].numel() >= ONE_PASS_ELEMENTS
    if is_large and tiling.grid[1] > 1 and tiling.keywords["ROWS"] == 1:
        _scan_in_one_pass(inputs, monoid, outputs, blocking.warps)
        return
    totals = _chunk_totals(inputs[0], monoid, tiling) if tiling.grid[1] > 1 else None
    kernel.scan_chunks.launch(inputs[0].device, tiling.grid, totals=totals, outputs=_rows(outputs), **tiling.keywords)


def _scan_in_one_pass(inputs: Tensors, monoid: Instance, outputs: Tensors, warps: int) -> None:
    x, threads = inputs[0], warps * WARP_SIZE
    width = threads * max(HELD_BYTES // rounded(sum(max(dtype.itemsize, 4) for dtype in monoid.dtypes)), 1)
    count, tiles = x.shape[:-1].numel(), triton.cdiv(x.shape[-1], width)
    kernel.scan_tiles.launch(
        x.device,
        (count * tiles,),
        inputs=_rows(inputs),
        totals=_new_totals(x, monoid, count, tiles),
        outputs=_rows(outputs),
        flags=x.new_zeros(count * tiles + 1, dtype=torch.int32),
        tiles=tiles,
        length=x.shape[-1],
        monoid=monoid.reduction,
        BLOCK=width,
        WINDOW=threads,  # with another number, Triton may have every thread load all the totals
        num_warps=warps,
    )


def default_blocking(monoid: Instance) -> Blocking:
    """A thread holds every part of its elements in registers."""
    return Blocking(1024 if len(monoid.dtypes) <= 2 else 512, 4)


def _new_totals(x: torch.Tensor, monoid: Instance, count: int, chunks: int) -> tuple[Rows, ...]:
    # A stride that always divides by 16, so that the number of chunks costs no recompile.
    return _rows([x.new_empty((count, triton.cdiv(chunks, 16) * 16), dtype=dtype) for dtype in monoid.dtypes])


def _chunk_totals(x: torch.Tensor, monoid: Instance, tiling: Tiling) -> tuple[Rows, ...]:
    totals = _new_totals(x, monoid, tiling.row_count, tiling.grid[1])
    kernel.reduce_chunks.launch(x.device, tiling.grid, outputs=totals, FINISH=False, **tiling.keywords)
    return totals


def _tiling(inputs: Tensors, monoid: Instance, blocking: Blocking) -> Tiling:
    x = inputs[0]
    count, length = x.shape[:-1].numel(), x.shape[-1]
    widest = max(blocking.elements // ADJACENT_ROWS, SHORT_WIDTHS[0]) if _rows_are_adjacent(x) else blocking.elements
    width = min([widest, *(width for width in SHORT_WIDTHS if length <= 2 * width)])
    height = blocking.elements // width
    groups, tiles = triton.cdiv(count, height), triton.cdiv(length, width)
    chunks = planner.split_count(
        gpu_of(x.device),
        blocks=groups,
        blocks_per_sm=PROGRAMS_PER_SM,
        most=tiles if tiles > 2 else 1,  # a second launch costs more than a second tile
        reserved_sms=reserved_sms(),
    )
    operands = {"inputs": _rows(inputs), "count": count, "length": length, "monoid": monoid.reduction}
    return Tiling((groups, chunks), count, operands | {"ROWS": height, "BLOCK": width, "num_warps": blocking.warps})


def _rows_are_adjacent(x: torch.Tensor) -> bool:
    return x.dim() > 1 and x.stride(-1) > 1 and x.stride(-2) == 1 and x.shape[-2] > 1


def _rows(tensors: Tensors) -> tuple[Rows, ...]:
    return tuple(rows(tensor) for tensor in tensors)


class MonoidCall(NamedTuple):
    x: torch.Tensor  # with the combined axis last, as the others have it
    op: str
    dim: int  # where that axis was
    others: tuple[torch.Tensor, ...]

    @property
    def monoid(self) -> Instance:
        return monoids.named(self.op, tuple(part.dtype for part in (self.x, *self.others)))


class MonoidTunable(RowTunable):
    def bucket(self, call: MonoidCall) -> Bucket:
        op = call.op.partition(" at ")[0]  # a Monoid's address differs between processes
        return super().bucket(call) | {"op": op, "adjacent_rows": _rows_are_adjacent(call.x)}


def _describe(x: torch.Tensor, op: str, dim: int, *others: torch.Tensor) -> MonoidCall:
    return MonoidCall(x.movedim(dim, -1), op, dim, tuple(part.movedim(dim, -1) for part in others))


def _reduce(call: MonoidCall, blocking: Blocking) -> list[torch.Tensor]:
    outputs = new_totals(call.x, call.op, call.x.dim() - 1, *call.others)
    reduce_rows((call.x, *call.others), call.monoid, outputs, blocking)
    return outputs


def _scan(call: MonoidCall, blocking: Blocking) -> list[torch.Tensor]:
    outputs = new_prefixes(call.x.movedim(-1, call.dim), call.op, call.dim, *call.others)
    scan_rows((call.x, *call.others), call.monoid, [output.movedim(call.dim, -1) for output in outputs], blocking)
    return outputs


class ArgmaxCall(NamedTuple):
    x: torch.Tensor

    @property
    def monoid(self) -> Instance:
        return monoids.first_maximum(key_dtype(self.x), torch.int32 if self.x.shape[-1] < 2**31 else torch.int64)


def _argmax(call: ArgmaxCall, blocking: Blocking) -> torch.Tensor:
    out = call.x.new_empty(call.x.shape[:-1], dtype=torch.int64)
    reduce_rows([call.x], call.monoid, [out], blocking)
    return out


reduce = MonoidTunable("reduce", _describe, _reduce, lambda call: default_blocking(call.monoid))
scan = MonoidTunable("scan", _describe, _scan, lambda call: default_blocking(call.monoid))
argmax = RowTunable("argmax", ArgmaxCall, _argmax, lambda call: default_blocking(call.monoid))
