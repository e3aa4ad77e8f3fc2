"""Launches shortlist.cu, which draws for the rows with a small top-k in one pass."""

import ctypes
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilewright.ops.sample import reference
from tilewright.ops.sample.reference import SampleCall
from tilewright.runtime.kernel import Kernel, shipped_kernel
from tilewright.runtime.launch import Launch
from tilewright.runtime.prepared import Launcher, Prepared, PreparedLaunch

THREADS = 1024
LARGEST_K = 240
_TYPES = {torch.float16: "Float16", torch.bfloat16: "BFloat16", torch.float32: "Float32"}
_TYPES |= {torch.int32: "int", torch.int64: "i64"}


class Problem(ctypes.Structure):
    """Mirrors `Problem` in shortlist.cu."""

    _fields_ = (
        ("row_stride", ctypes.c_int64),
        *((name, ctypes.c_int) for name in ("length", "top_k")),
        *((name, ctypes.c_float) for name in ("temperature", "top_p", "min_p")),
    )


def may_serve(call: SampleCall) -> bool:
    logits = call.logits
    small_k = call.top_ks is not None or 0 < call.top_k <= LARGEST_K
    return small_k and logits.is_cuda and logits.shape[-1] > reference.LANES and logits.stride(-1) == 1


def draw(call: SampleCall, out: torch.Tensor) -> None:
    """Fills `out`, with -1 for the rows that it leaves."""
    temperatures, top_ps, min_ps = (
        x if x is None else x.float() for x in (call.temperatures, call.top_ps, call.min_ps)
    )
    logits = call.logits.reshape(-1, call.logits.shape[-1])
    _launch(logits, out, call.seeds, call.offsets, temperatures, call.top_ks, top_ps, min_ps, *call[7:])


def kernel(logits: torch.Tensor, **integers: torch.Tensor | None) -> Kernel:
    types = {name: "i64" if values is None else _TYPES[values.dtype] for name, values in integers.items()}
    method = {"lanes": reference.LANES, "coldest": reference.COLDEST, "hottest": reference.HOTTEST}
    path = Path(__file__).with_suffix(".cu")
    return shipped_kernel(path, logit=_TYPES[logits.dtype], threads=THREADS, largest_k=LARGEST_K, **types, **method)


@Prepared
def _launch(logits: torch.Tensor, _: torch.Tensor, *settings: Any) -> Launcher:
    call, rows = SampleCall(logits, *settings), len(logits)
    built = kernel(logits, seeds=call.seeds, offsets=call.offsets, top_ks=call.top_ks)
    problem = Problem(logits.stride(0), logits.shape[1], int(call.top_k), call.temperature, call.top_p, call.min_p)
    given = [True, True, *(values is not None for values in settings[:6])]

    def launch_in_full(*tensors: torch.Tensor) -> Launch | None:
        remaining = iter(tensors)
        return built.launch(rows, THREADS, *(next(remaining) if each else np.int64(0) for each in given), problem)

    launch = PreparedLaunch(launch_in_full)
    return lambda *arguments: launch(*arguments[:8])
