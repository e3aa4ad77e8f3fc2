"""A call, as the CUDA kernels take it. See sampling.cuh."""

import ctypes
from typing import Any

import torch

from tilewright.ops.deformable.call import Call

ELEMENTS = {torch.float16: "Float16", torch.bfloat16: "BFloat16", torch.float32: "Float32"}


def defines(call: Call) -> dict[str, object]:
    types = {name: ELEMENTS[x.dtype] for name, x in zip(("value", "location", "weight"), call[:3], strict=True)}
    return {**types, "channels": call.value.shape[3], "levels": call.weights.shape[3], "points": call.weights.shape[4]}


def host_shapes(call: Call) -> Any:
    return (ctypes.c_int * (2 * call.weights.shape[3]))(*call.sides)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, and fit for wide loads."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def aligned_points(call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    return aligned(call.locations), call.weights.contiguous()
