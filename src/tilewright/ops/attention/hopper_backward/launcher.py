import ctypes
import functools
from dataclasses import replace
from pathlib import Path

import torch

from tilewright.hardware.gpus import KB
from tilewright.ops.attention import choice, fitting
from tilewright.ops.attention.arguments import Problem
from tilewright.ops.attention.call import Call
from tilewright.ops.attention.hopper import launcher as forward
from tilewright.ops.attention.hopper_backward import kernel
from tilewright.ops.attention.plan import SORTED_WAVES
from tilewright.ops.attention.variant import Variant
from tilewright.runtime import tensor_map
from tilewright.runtime.compiler import Binary, Source, compile_kernel
from tilewright.runtime.device import gpu_of
from tilewright.runtime.launch import Launch, LoadedKernel
from tilewright.runtime.tensor_view import StridedView
from tilewright.runtime.tiled_view import can_tile, tiled_view
from tilewright.runtime.triton_view import view

_HERE = Path(__file__).parent
SOURCE = Source.from_file("hopper_attention_backward", _HERE / "kernel.cu", include_dir=_HERE.parent)
KEYS, THREADS, SUMS = 128, 384, kernel.SUMS.value  # as in layout.cuh
SHARED_BYTES = {64: 195 * KB, 128: 226 * KB}  # by dim


class Gradients(ctypes.Structure):
    """Mirrors `Gradients` in layout.cuh."""

    _fields_ = (
        ("row_terms", ctypes.c_void_p),
        ("dq", ctypes.c_void_p),
        ("dk", StridedView),
        ("dv", StridedView),
        *((name, ctypes.c_int) for name in ("dim", "v_dim", "group")),
        ("scale", ctypes.c_float),
    )


def refusal(call: Call) -> str | None:
    """Why this kernel cannot take the backward pass of a dense or packed call, if it cannot."""
    if reason := choice.refusal(call) or forward.refusal(call):
        return reason
    if call.dim > max(SHARED_BYTES):
        return f"takes dims up to {max(SHARED_BYTES)}, not {call.dim}"
    if Variant.of(call).changes_scores or call.sinks is not None or call.dropout:
        return "takes no softcap, ALiBi, mask, sinks or dropout"
    if fitting.copies(call).keys() & {"q", "k", "v"}:
        return "takes only tensors made of aligned runs of 16 bytes"
    return None


def build(variant: Variant) -> Binary:
    defines = variant.defines(shared_bytes=SHARED_BYTES[variant.qk_dim])
    return compile_kernel(SOURCE, "sm_90a", defines)


@functools.cache
def _load(variant: Variant, device: int) -> LoadedKernel:
    return LoadedKernel(build(variant), device, SHARED_BYTES[variant.qk_dim])


def run(
    call: Call, out: torch.Tensor, lse: torch.Tensor, d_out: torch.Tensor, d_lse: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """dq, dk and dv. The blocks' sums for dq meet in float32 in any order, so its last bit can vary."""
    q, k, v = call.q, call.k, call.v
    if not (tensor_map.can_describe(d_out) and can_tile(d_out)):
        d_out = d_out.clone(memory_format=torch.contiguous_format)
    if call.packed:
        copies = fitting.copies(call)
        call = call._replace(**{name: copy(getattr(call, name)) for name, copy in copies.items()})  # type: ignore[arg-type]
    dim = min(size for size in SHARED_BYTES if size >= call.dim)
    queries = SUMS // dim
    entries = call.tiles(queries) * call.heads
    row_terms, dq_sums = (q.new_empty((entries, size), dtype=torch.float32) for size in (2 * queries, SUMS))
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))

    rows = (call.query_bounds, call.sequences, q.shape[1], call.heads)
    kernel.prepare.launch(
        q.device,
        (entries,),
        *(view(out), view(d_out), lse.contiguous(), None if d_lse is None else d_lse.contiguous()),
        *(row_terms, dq_sums, *rows),
        V_DIM=v.shape[3],
        QUERIES=queries,
        num_warps=8,
    )
    transposed = Call(
        k,
        q,
        q,
        call.scale,
        left=call.right,
        right=call.left,
        query_bounds=call.key_bounds,
        key_bounds=call.query_bounds,
    )
    gradients = Gradients(
        *(row_terms.data_ptr(), dq_sums.data_ptr(), StridedView.of(dk), StridedView.of(dv)),
        *(q.shape[3], v.shape[3], call.group, call.softmax_scale),
    )
    views = [tiled_view(x, box) for x, box in ((q, queries), (k, KEYS), (v, KEYS), (d_out, queries))]
    problem = _problem(transposed)
    loaded = _load(replace(Variant.of(transposed), qk_dim=dim, v_dim=dim), q.get_device())
    Launch(loaded, problem.tiles, THREADS, [*(each.argument for each in views), problem, gradients])()
    kernel.unshuffle.launch(
        q.device, (entries,), dq_sums, view(dq), call.softmax_scale, *rows, DIM=q.shape[3], QUERIES=queries, num_warps=8
    )
    return dq, dk, dv


def _problem(transposed: Call) -> Problem:
    problem = Problem.of(transposed)
    problem.tiles = transposed.tiles(KEYS) * transposed.heads
    problem.sorted_tiles = SORTED_WAVES * gpu_of(transposed.q.device).sm_count
    if transposed.query_bounds is not None and transposed.key_bounds is not None:
        problem.query_bounds, problem.key_bounds = transposed.query_bounds.data_ptr(), transposed.key_bounds.data_ptr()
    return problem
