"""Launches step.cu, which decodes: all that a DeltaNet layer does between its projections."""

import ctypes
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewright.hardware.gpus import WARP_SIZE
from tilewright.ops.delta.reference import UNIT_EPS, MixCall
from tilewright.runtime.device import gpu_of
from tilewright.runtime.faults import Fault
from tilewright.runtime.kernel import shipped_kernel
from tilewright.runtime.launch import Launch
from tilewright.runtime.prepared import ALIGNMENT, Launcher, Prepared, PreparedLaunch

NO_SUCH_SLOT = Fault("gated_delta_step: state_indices named a slot that does not exist")
STRIDED = MixCall._fields.index("eps")  # so many of a call's fields are tensors of any strides
RUN = 4  # columns of the state that a lane holds
COLUMN_LANES = 4  # of a warp, that lie side by side; the rest share the rows out
_TYPES = {
    torch.float16: "Float16",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float32",
    torch.int32: "int",
    torch.int64: "i64",
}


def launch(*arguments: Any) -> Tensor:
    call = MixCall(*arguments)
    indices = None if call.sources is None else call.sources.contiguous()
    out, (slots, heads, _, _) = call.z.new_empty(call.z.shape), call.state.shape
    tickets = out.new_zeros((slots, call.key_heads), dtype=torch.int32) if call.key_heads < heads else None
    decode(out, *call._replace(sources=indices, targets=indices, tickets=tickets))
    return out


def _prepare(out: Tensor, *fields: Any) -> Launcher:
    call, strided = MixCall(*fields), dict(zip(MixCall._fields[:STRIDED], fields, strict=False))
    (slots, heads, dim, v_dim), state = call.state.shape, call.state
    is_aligned = state.data_ptr() % ALIGNMENT == 0 and all(size % RUN == 0 for size in (v_dim, *state.stride()[:2]))
    blocks, threads = len(out) // call.depth * heads, max(4, -(-v_dim // (COLUMN_LANES * RUN))) * WARP_SIZE
    kernel = shipped_kernel(
        Path(__file__).with_suffix(".cu"),
        **{name: _TYPES[tensor.dtype] for name, tensor in strided.items()},
        index="int" if call.sources is None else _TYPES[call.sources.dtype],
        key_heads=call.key_heads,
        group=heads // call.key_heads,
        dim=dim,
        v_dim=v_dim,
        width=call.conv_weight.shape[1],
        threads=threads,
        column_lanes=COLUMN_LANES,
        blocks=2 if max(dim, v_dim) <= 128 else 1,
        is_dense=int(is_aligned and state.stride()[2:] == (v_dim, 1)),
        in_model=int(call.bounds is not None),
        unit_eps=UNIT_EPS,
    )
    strides = [stride for tensor in strided.values() for stride in tensor.stride()]
    fault, overlap = np.int64(NO_SUCH_SLOT.flag(out.device).data_ptr()), gpu_of(out.device).capability >= (9, 0)
    constants = fault, (ctypes.c_int64 * len(strides))(*strides), call.depth, slots, call.eps
    is_given = [True] * (1 + STRIDED) + [each is not None for each in (call.sources, call.targets, call.tickets)]

    def launch_in_full(*tensors: Tensor) -> Launch | None:
        remaining = iter(tensors)
        first = kernel.launch(
            blocks, threads, *(next(remaining) if given else np.int64(0) for given in is_given), *constants
        )
        return first and Launch(first.kernel, blocks, threads, first.arguments, shared_bytes=0, overlap=overlap)

    step = PreparedLaunch(launch_in_full)

    def run(out: Tensor, *fields: Any) -> None:
        call = MixCall(*fields)
        step(out, *fields[:STRIDED], call.sources, call.targets, call.tickets)

    return run


decode = Prepared(_prepare)
