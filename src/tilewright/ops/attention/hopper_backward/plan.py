"""Compiles the CUDA kernel, and prepares all of its launch that depends only on shapes and strides."""

import ctypes
import functools
import threading
from dataclasses import replace
from pathlib import Path

import torch

from tilewright.hardware.gpus import KB
from tilewright.ops.attention.arguments import Problem
from tilewright.ops.attention.call import Call
from tilewright.ops.attention.plan import SORTED_WAVES
from tilewright.ops.attention.variant import Variant
from tilewright.runtime.compiler import Binary, Source, compile_kernel
from tilewright.runtime.device import gpu_of
from tilewright.runtime.launch import Launch, LoadedKernel
from tilewright.runtime.tensor_view import StridedView
from tilewright.runtime.tiled_view import tiled_view

_HERE = Path(__file__).parent
SOURCE = Source.from_file("hopper_attention_backward", _HERE / "kernel.cu", include_dir=_HERE.parent)
KEYS, THREADS = 128, 384  # these three as in layout.cuh
QUERIES = {64: 128, 128: 64}  # by dim
SHARED_BYTES = {64: 195 * KB, 128: 226 * KB}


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


def padded_dim(call: Call) -> int:
    return min(dim for dim in QUERIES if dim >= call.dim)


def build(variant: Variant) -> Binary:
    return compile_kernel(SOURCE, "sm_90a", variant.defines(shared_bytes=SHARED_BYTES[variant.qk_dim]))


@functools.cache
def _load(variant: Variant, device: int) -> LoadedKernel:
    return LoadedKernel(build(variant), device, SHARED_BYTES[variant.qk_dim])


class Plan:
    def __init__(self, call: Call, d_out: torch.Tensor, dk: torch.Tensor, dv: torch.Tensor) -> None:
        q, k, v, dim = call.q, call.k, call.v, padded_dim(call)
        transposed = Call(k, q, q, call.scale, left=call.right, right=call.left)
        transposed = transposed._replace(query_bounds=call.key_bounds, key_bounds=call.query_bounds)
        self._problem = problem = Problem.of(transposed)
        problem.tiles = transposed.tiles(KEYS) * transposed.heads
        problem.sorted_tiles = SORTED_WAVES * gpu_of(q.device).sm_count
        self._gradients = Gradients(
            None, None, StridedView.of(dk), StridedView.of(dv), q.shape[3], v.shape[3], call.group, call.softmax_scale
        )
        self._views = list(map(tiled_view, (q, k, v, d_out), (QUERIES[dim], KEYS, KEYS, QUERIES[dim])))
        self._lock = threading.Lock()  # the arguments are ours until the driver has copied them
        kernel = _load(replace(Variant.of(transposed), qk_dim=dim, v_dim=dim), q.get_device())
        arguments = [*(view.argument for view in self._views), problem, self._gradients]
        self._launch = Launch(kernel, problem.tiles, THREADS, arguments)

    def __call__(
        self,
        call: Call,
        d_out: torch.Tensor,
        dk: torch.Tensor,
        dv: torch.Tensor,
        row_terms: torch.Tensor,
        dq_sums: torch.Tensor,
    ) -> None:
        problem, gradients = self._problem, self._gradients
        with self._lock:
            views = (*self._views, gradients.dk, gradients.dv)
            for view, tensor in zip(views, (call.q, call.k, call.v, d_out, dk, dv), strict=True):
                view.point_at(tensor.data_ptr())
            gradients.row_terms, gradients.dq = row_terms.data_ptr(), dq_sums.data_ptr()
            if call.query_bounds is not None and call.key_bounds is not None:
                problem.query_bounds, problem.key_bounds = call.key_bounds.data_ptr(), call.query_bounds.data_ptr()
            self._launch()
