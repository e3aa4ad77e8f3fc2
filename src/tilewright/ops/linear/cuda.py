"""What the two CUDA GEMMs share on the host: their clusters, their epilogue's part of a `Problem`, and the launch."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.linear.epilogue import SwiGlu
from tilewright.ops.linear.rotation_kernel import OUT_OF_RANGE
from tilewright.runtime.compiler import Source, compile_kernel
from tilewright.runtime.device import gpu_of, reserved_sms
from tilewright.runtime.encoded_map import EncodedMap
from tilewright.runtime.launch import Launch, LoadedKernel, resident_clusters
from tilewright.runtime.tensor_map import TensorMap

STEP_BYTES = 128  # of a row, that one stage of the ring holds
ELEMENTS = {
    torch.float16: "Float16",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float32",
    torch.float8_e4m3fn: "Float8",
    torch.uint8: "Exponent",
}
Call = Any  # a `GemmCall` or a `WideCall`, whose fields have the same names


def most_clusters(x: Tensor, size: int) -> int:
    unreserved = (gpu_of(x.device).sm_count - reserved_sms()) // size
    if size > 2 and x.is_cuda:  # SMs come in pairs
        unreserved = min(unreserved, resident_clusters(x.get_device(), size))
    return max(unreserved, 1)


def elements(call: Call) -> dict[str, str]:
    cached = call.x if call.k_cache is None else call.k_cache
    return {"element": ELEMENTS[call.x.dtype], "cache_element": ELEMENTS[cached.dtype]}


def load(source: Source, defines: dict[str, Any], device: int) -> LoadedKernel:
    return _load(source, tuple(defines.items()), device)


@functools.cache
def _load(source: Source, defines: tuple[tuple[str, Any], ...], device: int) -> LoadedKernel:
    named = dict(defines)
    return LoadedKernel(compile_kernel(source, "sm_90a", named), device, named["CONFIG_SHARED_BYTES"])


def describe_epilogue(problem: ctypes.Structure, call: Call) -> None:
    """Given the problem's `features`."""
    problem.out_width = call.span if call.then == "SWIGLU" else problem.features
    problem.eps, problem.k_scale, problem.v_scale = call.eps, call.k_scale, call.v_scale
    problem.terms = SwiGlu(call.gelu, call.limit).terms
    if call.k_cache is not None:
        problem.capacity, problem.kv_width = call.k_cache.shape[:2].numel(), call.k_cache.shape[2:].numel()
        problem.out_width, problem.table_length = problem.features - 2 * problem.kv_width, len(call.cos)
        problem.fault = OUT_OF_RANGE.flag(call.x.device).data_ptr()


class Launcher:
    """All of a launch that depends only on shapes and strides. It takes a call's fields, and fills in the addresses.

    The kernel's arguments are `maps`, each named by the field that it describes, and then `problem`. That points at
    every tensor of the call that it has a field for.
    """

    def __init__(
        self,
        call: Call,
        maps: Sequence[tuple[str, TensorMap]],
        problem: ctypes.Structure,
        rows: Sequence[int],
        launch: Callable[[list[Any]], Launch],
    ) -> None:
        places = {name: place for place, name in enumerate(call._fields) if isinstance(call[place], Tensor)}
        self._maps = [(EncodedMap.of(described), places[name]) for name, described in maps]
        self._pointers = [(name, place) for name, place in places.items() if hasattr(problem, name)]
        self._problem, self._out_shape = problem, (*rows, problem.out_width)
        self._lock = threading.Lock()  # the arguments are ours until the driver has copied them
        self._launch = launch([*(encoded.argument for encoded, _ in self._maps), problem])

    def __call__(self, *fields: Any) -> Tensor:
        out, problem = fields[0].new_empty(size=self._out_shape), self._problem
        with self._lock:
            for encoded, place in self._maps:
                encoded.point_at(fields[place].data_ptr())
            for name, place in self._pointers:
                setattr(problem, name, fields[place].data_ptr())
            problem.out = out.data_ptr()
            self._launch()
        return out
