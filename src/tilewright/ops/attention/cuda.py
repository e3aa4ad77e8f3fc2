"""What the CUDA attention kernels share on the host: which calls they take, their `Problem`, and the forward launch."""

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import planner
from tilewright.ops.attention.call import (
    BAD_INDEX,
    DRAW_BITS,
    FEW_QUERIES,
    LARGEST_DIM,
    AttentionCall,
    Variant,
    by_rows,
    dropout_gain,
    dropout_threshold,
)
from tilewright.ops.attention.general import merge
from tilewright.ops.attention.score import cuda as score_cuda
from tilewright.runtime import tensor_map, tickets
from tilewright.runtime.compiler import Binary, Source, compile_kernel
from tilewright.runtime.device import gpu_of, reserved_sms
from tilewright.runtime.launch import Launch, LoadedKernel
from tilewright.runtime.prepared import allocator
from tilewright.runtime.tensor_view import StridedView
from tilewright.runtime.tuning.tunable import report_spills

Copies = dict[str, Callable[[Tensor], Tensor]]  # by the name of the field that needs it
INDICES = ("query_bounds", "key_bounds", "lengths", "starts", "block_table")
ELEMENTS = {torch.float16: "Float16", torch.bfloat16: "BFloat16"}  # as the device code names them
DIM_MULTIPLE = 8  # the kernels read 16 bytes at a time
MANY_KEYS = 512
MOST_SPLITS = 16
FEWEST_KEYS_TO_SPLIT = 2048  # or the merge would take as long as it saves
FEWEST_KEYS_PER_SPLIT = 512
MOST_WORDS = 256  # that score and mask functions capture
SORTED_WAVES = 2  # see scheduler.cuh; more would balance no better, and crowd L2


def source(kernel: str, file: str) -> Source:
    here = Path(__file__).parent
    return Source.from_file(kernel, here / file, include_dir=here)


def build(kernel: Source, target: str, variant: Variant, **config: object) -> Binary:
    """With the variant's score and mask functions ahead of the kernel's own text."""
    if variant.code is not None:
        functions = score_cuda.source(variant.code)
        kernel = replace(kernel, text=f"#define FUNCTIONS_GIVEN\n{functions}\n#line 1\n{kernel.text}")
    fields = {name: value for name, value in vars(variant).items() if name not in ("dtype", "code")}
    fields |= {"element": ELEMENTS[variant.dtype], **config}
    return compile_kernel(kernel, target, {f"CONFIG_{name.upper()}": value for name, value in fields.items()})


def refusal(call: AttentionCall) -> str | None:
    if not call.q.is_cuda or call.is_empty:
        return "needs a GPU, and tensors that are not empty"
    if call.q.dtype not in ELEMENTS:
        return f"takes float16 and bfloat16, not {call.q.dtype}"
    if call.dim > LARGEST_DIM:
        return f"takes dims up to {LARGEST_DIM}, not {call.dim}"
    if call.softmax_scale < 1e-30:  # it scales a row's maximum, and masks with minus infinity
        return f"takes a positive scale, not {call.scale}"
    code = Variant.of(call).code
    if code and score_cuda.word_count(code) + len(code.dtypes) > MOST_WORDS:  # with their gradients
        return f"takes functions with up to {MOST_WORDS} numbers, sizes and addresses"
    return None


def drawback(call: AttentionCall) -> str | None:
    """Why a CUDA kernel would be slower than the general one."""
    if call.most_queries <= FEW_QUERIES and (call.ragged or call.likely_keys > MANY_KEYS):
        return f"would read K and V once for each head of q, to fill {call.most_queries} rows of a tile"
    for name, tensor in (("q", call.q), ("k", call.k), ("v", call.v)):
        if tensor.shape[3] % DIM_MULTIPLE:  # worth a padded copy, unless that is of a whole cache
            if call.cached:
                return f"would need a copy of the cache, since {name}'s dim is no multiple of {DIM_MULTIPLE}"
        elif not tensor_map.can_describe(tensor):
            return f"would need a copy of {name}, which is not made of aligned runs of 16 bytes"
    return None


def copies(call: AttentionCall) -> Copies:
    """Usually there are none."""
    needed = option_copies(call)
    for name in ("q", "k", "v"):
        tensor = getattr(call, name)
        if tensor.shape[3] % DIM_MULTIPLE or not tensor_map.can_describe(tensor):
            needed[name] = lambda x: F.pad(x, (0, -x.shape[3] % DIM_MULTIPLE)).contiguous()
    return needed


def option_copies(call: AttentionCall) -> Copies:
    needed: Copies = {}
    for name in INDICES:
        if not _is_plain(getattr(call, name), torch.int32):
            needed[name] = lambda indices: indices.clamp(-1, 2**31 - 1).int().contiguous()
    if not _is_plain(call.sinks, torch.float32):
        needed["sinks"] = lambda sinks: sinks.float().contiguous()
    return needed


def copied(call: Any, needed: Copies) -> Any:
    return call._replace(**{name: copy(getattr(call, name)) for name, copy in needed.items()})


def _is_plain(tensor: Tensor | None, dtype: torch.dtype) -> bool:
    return tensor is None or (tensor.dtype == dtype and (tensor.shape[-1] <= 1 or tensor.stride(-1) == 1))


def split_count(call: AttentionCall, rows: int, blocks_per_sm: int) -> int:
    """Into how many parts the keys are cut, when tiles of so many rows would leave the card half empty."""
    most = call.likely_keys // FEWEST_KEYS_PER_SPLIT if call.likely_keys >= FEWEST_KEYS_TO_SPLIT else 1
    return planner.split_count(
        gpu_of(call.q.device),
        blocks=call.heads * call.likely_tiles(rows),
        blocks_per_sm=blocks_per_sm,
        most=min(most, MOST_SPLITS),
        reserved_sms=reserved_sms(),
    )


_INPUTS = (*INDICES, "sinks", "seed")
_COUNTS = ("sequences", "heads", "group", "queries", "keys", "v_dim", "pages", "table_stride")


class Problem(ctypes.Structure):
    """Mirrors `Problem` in device/problem.cuh."""

    _fields_ = (
        ("out", StridedView),
        ("blocks", StridedView),
        *((name, ctypes.c_void_p) for name in ("lse", "parts", "statistics", "tickets", "fault", *_INPUTS)),
        *((name, ctypes.c_int) for name in (*_COUNTS, "left", "right", "splits", "tiles", "sorted_tiles")),
        ("dropout_threshold", ctypes.c_uint32),
        *((name, ctypes.c_float) for name in ("dropout_gain", "scale")),
        ("captures", ctypes.c_int64 * MOST_WORDS),  # of which a kernel takes as many as its functions have
    )

    @classmethod
    def of(cls, call: AttentionCall) -> "Problem":
        """With the addresses, and how the work is cut up, left to fill in."""
        left, right = call.window
        return cls(
            fault=BAD_INDEX.flag(call.q.device).data_ptr() if call.ragged else None,
            sequences=call.sequences,
            heads=call.heads,
            group=call.group,
            queries=call.queries,
            keys=call.capacity,
            v_dim=call.v.shape[3],
            pages=call.k.shape[0],
            table_stride=0 if call.block_table is None else call.block_table.stride(0),
            left=left,
            right=right,
            dropout_threshold=dropout_threshold(call.dropout) << (32 - DRAW_BITS),
            dropout_gain=dropout_gain(call.dropout),
            scale=call.softmax_scale * (1 if Variant.of(call).changes_scores else math.log2(math.e)),
        )

    def deal(self, tiles: int, kernel: LoadedKernel, threads: int) -> int:
        """Returns how many of the tiles run at once."""
        at_once = planner.persistent_grid(
            gpu_of(torch.device("cuda", kernel.device)),
            tiles=tiles,
            blocks_per_sm=kernel.occupancy(threads).blocks_per_sm,
            reserved_sms=reserved_sms(),
        )
        self.tiles, self.sorted_tiles = tiles, SORTED_WAVES * at_once
        return at_once


class Functions:
    """Tells a `Problem` where the tensors lie that a call's functions capture, and its block mask's lists.

    The compiler may move a load from those ahead of the wait for the previous kernel, so a kernel that has any must not
    start early. It cannot move one from a mask tensor or ALiBi's slopes, whose address needs the tile's head.
    """

    def __init__(self, problem: Problem, call: AttentionCall, lists: str, learned: int = 0) -> None:
        self._blocks, self._words = problem.blocks, score_cuda.Words(problem.captures, call, learned)
        self._lists_place = None
        if (blocks := getattr(call, lists)) is not None:
            problem.blocks, self._lists_place = StridedView.of(blocks.transpose(1, 2)), call._fields.index(lists)

    def point_at(self, call: Any, gradients: Sequence[Tensor] = ()) -> None:
        self._words.point_at(call, gradients)
        if self._lists_place:
            self._blocks.point_at(call[self._lists_place].data_ptr())


def inputs_of(call: AttentionCall) -> list[tuple[str, int]]:
    """The optional tensors that a `Problem` points at, each with its place among the call's fields."""
    return [(name, call._fields.index(name)) for name in _INPUTS if getattr(call, name) is not None]


class Grid(NamedTuple):
    threads: int
    rows: int  # of a tile
    splits: int
    persistent: bool  # a block then loops over tiles, and may start before the previous kernel ends


class ForwardLauncher:
    """All of a launch that depends only on shapes and strides. A call fills in the addresses.

    `views` describes q, k, v and perhaps the output to the kernel, as objects with an `argument` and a `point_at`.
    """

    def __init__(self, call: AttentionCall, kernel: LoadedKernel, grid: Grid, views: Callable[..., list[Any]]) -> None:
        report_spills(kernel.resources.spill_bytes)
        outputs = call.empty_outputs()
        out = by_rows(outputs[0], call.heads_first_out)
        self._new_out, self._new_lse = allocator(outputs[0]), allocator(outputs[1]) if call.return_lse else None

        self._problem = problem = Problem.of(call)
        problem.out, problem.splits = StridedView.of(out), grid.splits
        at_once = problem.deal(call.tiles(grid.rows) * call.heads * grid.splits, kernel, grid.threads)
        uneven = call.ragged or any(
            x is not None for x in (call.left, call.right, call.key_blocks)
        )  # or else dealt in turn
        self._draws_tickets = grid.persistent and problem.tiles > at_once and uneven
        self._merge = merge.Merge(call, outputs, grid.splits, MOST_SPLITS) if grid.splits > 1 else None

        self._views = views(call.q, call.k, call.v, out)
        self._out_view = self._views[3] if len(self._views) > 3 else problem.out
        self._inputs = inputs_of(call)
        self._functions = Functions(problem, call, "key_blocks") if call.has_functions else None
        self._lock = threading.Lock()  # the arguments are ours until the driver has copied them
        arguments = [*(view.argument for view in self._views), problem]
        blocks = at_once if grid.persistent else problem.tiles
        overlap = grid.persistent and call.key_blocks is None and not call.captured  # see `Functions`
        self.launch = Launch(kernel, blocks, grid.threads, arguments, overlap=overlap)

    def __call__(self, *fields: Any) -> list[Tensor]:
        q, problem, views = fields[0], self._problem, self._views
        outputs = [self._new_out()]
        with self._lock:
            views[0].point_at(q.data_ptr())
            views[1].point_at(fields[1].data_ptr())
            views[2].point_at(fields[2].data_ptr())
            self._out_view.point_at(outputs[0].data_ptr())
            for name, place in self._inputs:
                setattr(problem, name, fields[place].data_ptr())
            if self._functions:
                self._functions.point_at(AttentionCall(*fields))
            if self._new_lse:
                outputs.append(self._new_lse())
                problem.lse = outputs[1].data_ptr()
            if self._draws_tickets:
                counter = tickets.counter(q.device)
                problem.tickets = counter.address
            if self._merge:
                parts, statistics = self._merge.workspace(q)
                problem.parts, problem.statistics = parts.data_ptr(), statistics.data_ptr()
            self.launch()
        if self._merge:
            self._merge.launch(parts, statistics, *outputs)
        return outputs
