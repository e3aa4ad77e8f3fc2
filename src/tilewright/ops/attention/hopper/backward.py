"""Shapes, compiles and launches the three kernels of the Hopper backward pass. backward_layout.cuh describes them."""

import ctypes
import functools
import threading
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tilewright.hardware.gpus import KB
from tilewright.ops.attention import cuda
from tilewright.ops.attention.call import AttentionCall, BackwardCall, Variant, by_rows, dropout_gain
from tilewright.ops.attention.hopper import forward
from tilewright.ops.attention.hopper.config import MOST_SHARED_BYTES, padded, row_bytes
from tilewright.runtime.compiler import Binary
from tilewright.runtime.device import gpu_of
from tilewright.runtime.launch import Launch, LoadedKernel
from tilewright.runtime.prepared import allocator
from tilewright.runtime.tensor_view import StridedView
from tilewright.runtime.tiled_view import tiled_view

PREPARE = cuda.source("hopper_backward_prepare", "hopper/backward_prepare.cu")
MAIN = cuda.source("hopper_attention_backward", "hopper/backward.cu")
FINISH = cuda.source("hopper_backward_finish", "hopper/backward_finish.cu")
THREADS = 384
FEWEST_WAVES = 2  # of tiles; with fewer, the SMs would end far apart
FEW_KEYS = 256  # up to here, adding in turn is the faster way, since it spares clearing the sums
WAVES_IN_TURN = 4  # of tiles dealt together, to keep those of a head apart; from dim 128 on, more than one crowds L2


def refusal(call: AttentionCall) -> str | None:
    if reason := forward.refusal(call):
        return reason
    if call.dropout == 1:
        return "takes no dropout of every weight"
    if call.deterministic and call.sparse:
        return "cannot add to dq in a fixed order under a block mask"
    if cuda.copies(call).keys() & {"q", "k", "v"}:
        return "takes only tensors made of aligned runs of 16 bytes"
    return None


@dataclass(frozen=True)
class Layout:
    """The constants of backward_layout.cuh."""

    variant: Variant  # padded
    keys: int
    queries: int
    stages: int
    key_stages: int
    in_turn: bool
    tight: bool

    @classmethod
    def of(cls, variant: Variant, in_turn: bool) -> "Layout":
        variant = padded(variant)
        dim = max(variant.qk_dim, variant.v_dim)
        variant = replace(variant, qk_dim=dim, v_dim=128 if dim == 192 and variant.v_dim <= 128 else dim)
        keeps_scores = variant.changes_slope or variant.learns  # until their gradients are known
        tight = dim + variant.v_dim > (192 if keeps_scores else 256)
        both_fit = not tight or (not variant.dropout and dim + variant.v_dim <= (256 if keeps_scores else 320))
        layout = cls(
            variant,
            keys=128 if both_fit else 64,  # both dK and dV, in a consumer's registers
            queries=128 if dim == 64 and not keeps_scores else 64,
            stages=3,
            key_stages=2 if dim == 64 else 1,
            in_turn=in_turn,
            tight=tight and both_fit,
        )
        return layout if layout.shared_bytes <= MOST_SHARED_BYTES else replace(layout, stages=2)

    @property
    def staged(self) -> bool:
        """Whether dQ leaves by TMA, through a buffer. That gains 2% at this dim, more in turn, and nothing at 64."""
        return self.variant.qk_dim == 128

    @property
    def piece_columns(self) -> int:
        return {80: 80, 96: 96, 256: 128}.get(self.variant.qk_dim, 64)

    @property
    def entry_bytes(self) -> int:
        header = self._terms_bytes + 4 * self.queries + 8
        return header + -header % 128 + 4 * self.queries * self.variant.qk_dim

    @property
    def shared_bytes(self) -> int:
        rows = self.key_stages * self.keys + self.stages * self.queries
        operands = rows * (row_bytes(self.variant.qk_dim) + row_bytes(self.variant.v_dim))
        d_scores, staging = 2 * self.keys * row_bytes(self.queries), self.staged * 128 * self.piece_columns * 4
        bookkeeping = self.stages * self._terms_bytes + 600
        return operands + d_scores + staging + bookkeeping + -bookkeeping % KB

    @property
    def _terms_bytes(self) -> int:
        return 4 * self.queries * (2 + self.variant.dropout) + 16

    def build(self) -> list[Binary]:
        """The three kernels, in the order in which they run."""
        names = ("staged", "piece_columns", "entry_bytes", "shared_bytes")
        constants = {name: getattr(self, name) for name in (*vars(self), *names) if name != "variant"}
        own = self.variant
        transposed = replace(own, causal=own.windowed, windowed=own.causal, sinks=False)
        plain = Variant(own.dtype, own.qk_dim, own.v_dim, own.causal, ragged=own.ragged, dropout=own.dropout)
        kernels = (PREPARE, own), (MAIN, transposed), (FINISH, plain)
        return [cuda.build(source, "sm_90a", variant, **constants) for source, variant in kernels]


@functools.cache
def _load(layout: Layout, device: int) -> list[LoadedKernel]:
    sizes = (0, layout.shared_bytes, 0)
    return [LoadedKernel(binary, device, size) for binary, size in zip(layout.build(), sizes, strict=True)]


class Gradients(ctypes.Structure):
    """Mirrors `Gradients` in backward_layout.cuh."""

    _fields_ = (
        *((name, StridedView) for name in ("q", "k", "d_out", "dq", "dk", "dv")),
        *((name, ctypes.c_void_p) for name in ("entries", "d_lse", "d_sinks")),
        *((name, ctypes.c_int) for name in ("dim", "v_dim", "group", "parts")),
        ("scale", ctypes.c_float),
    )


def head_parts(call: AttentionCall, tiles: int) -> int:
    """How many tiles share out a group's heads. Usually one, unless the keys alone would not fill the card."""
    if call.query_blocks is not None and call.query_blocks.shape[1] > 1:
        return call.group  # a tile follows one list
    wanted = FEWEST_WAVES * gpu_of(call.q.device).sm_count
    divisors = (parts for parts in range(1, call.group) if call.group % parts == 0)
    return next((parts for parts in divisors if parts * tiles >= wanted), call.group)


class Backward:
    """What backward.py calls a `Backend`, with all that depends only on shapes and strides worked out."""

    def __init__(self, backward: BackwardCall, call: AttentionCall, gradients: list[Tensor]) -> None:
        q, k, v = call.q, call.k, call.v
        variant = Variant.of(call, learned=backward.learned)
        layout = Layout.of(variant, in_turn=call.deterministic or (call.likely_keys <= FEW_KEYS and not variant.sparse))
        prepare, main, finish = _load(layout, q.get_device())

        swapped = call._replace(q=k, k=q, left=call.right, right=call.left, scale=call.softmax_scale)
        swapped = swapped._replace(query_bounds=call.key_bounds, key_bounds=call.query_bounds)
        self._parts = parts = head_parts(call, swapped.likely_tiles(layout.keys) * call.kv_heads)
        self._part_shapes = [(*x.shape[:2], call.kv_heads * parts, x.shape[3]) for x in (k, v)]
        self._transposed = transposed = cuda.Problem.of(swapped)
        transposed.heads = call.kv_heads * parts
        blocks = transposed.deal(swapped.tiles(layout.keys) * transposed.heads, main, THREADS)
        transposed.sorted_tiles = blocks * (WAVES_IN_TURN if layout.in_turn and layout.variant.qk_dim < 128 else 1)

        self._problem = problem = cuda.Problem.of(call)
        problem.out = StridedView.of(backward.out)
        entries = call.tiles(layout.queries) * call.heads
        self._entries_bytes = entries * layout.entry_bytes  # the counter of tickets comes after them
        self._new_workspace = allocator(backward.lse.new_empty(self._entries_bytes // 4 + 1))

        dq, dk, dv = gradients[:3] if parts == 1 else (gradients[0], *map(k.new_empty, self._part_shapes))
        self._gradients = described = Gradients(
            *map(StridedView.of, (q, k, backward.d_out, dq, dk, dv)),
            dim=q.shape[3],
            v_dim=v.shape[3],
            group=call.group // parts,
            parts=parts,
            scale=call.softmax_scale * dropout_gain(call.dropout),
        )
        self._strided = [getattr(described, name) for name in ("q", "k", "d_out", "dq", "dk", "dv")] + [problem.out]
        rows = (layout.queries, layout.keys, layout.keys, layout.queries)
        self._tiled = list(map(tiled_view, (q, k, v, backward.d_out), rows))
        self._inputs = cuda.inputs_of(call)
        lists = {"key_blocks": problem, "query_blocks": transposed} if call.has_functions else {}
        self._functions = [cuda.Functions(owner, call, name, backward.learned) for name, owner in lists.items()]
        self._lock = threading.Lock()  # the arguments are ours until the driver has copied them

        tiled = [view.argument for view in self._tiled]
        self.launches = (
            Launch(prepare, entries, 2 * layout.queries, [problem, described], overlap=not self._functions),
            Launch(main, blocks, THREADS, [*tiled, transposed, described], overlap=True),
            Launch(finish, entries, 2 * layout.queries, [problem, described], overlap=True),
        )

    def __call__(self, backward: BackwardCall, call: AttentionCall, gradients: list[Tensor]) -> list[Tensor]:
        problem, transposed, described = self._problem, self._transposed, self._gradients
        dq, dk, dv, *learned = gradients
        if self._parts > 1:
            dk, dv = (dq.new_empty(size=shape) for shape in self._part_shapes)
        if call.lengths is not None:  # no tile has the keys that are not in use
            dk.zero_()
            dv.zero_()
        workspace = self._new_workspace()
        d_sinks = backward.lse.new_empty(size=backward.lse.shape) if backward.wants_sinks else None

        with self._lock:
            for tiled, tensor in zip(self._tiled, (call.q, call.k, call.v, backward.d_out), strict=True):
                tiled.point_at(tensor.data_ptr())
            tensors = call.q, call.k, backward.d_out, dq, dk, dv, backward.out
            for strided, tensor in zip(self._strided, tensors, strict=True):
                strided.data = tensor.data_ptr()
            for name, place in self._inputs:
                setattr(problem, name, call[place].data_ptr())  # type: ignore[union-attr]
            for functions in self._functions:
                functions.point_at(call, learned)
            if call.packed:
                transposed.query_bounds, transposed.key_bounds = problem.key_bounds, problem.query_bounds
                transposed.lengths = problem.lengths
            problem.lse, described.entries = backward.lse.data_ptr(), workspace.data_ptr()
            problem.tickets = transposed.tickets = described.entries + self._entries_bytes
            described.d_lse = None if backward.d_lse is None else backward.d_lse.data_ptr()
            described.d_sinks = None if d_sinks is None else d_sinks.data_ptr()
            for launch in self.launches:
                launch()

        if self._parts > 1:
            for parts, total in zip((dk, dv), gradients[1:3], strict=True):
                torch.sum(parts.unflatten(2, (-1, self._parts)), 3, out=by_rows(total, call.heads_first))
        return [] if d_sinks is None else [d_sinks.sum(-1).view(-1, call.heads).sum(0)]
