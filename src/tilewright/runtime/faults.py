"""How a kernel reports a bad index without making the host wait for the GPU.

The kernel contains the fault, and sets a flag in pinned host memory. Every op looks at the flags before it launches,
so the error comes from the first call after the kernel has run.
"""

import ctypes
import functools
import os
from typing import Any

import torch

_SPACING = 16  # bytes; Triton compiles anew for a pointer that is aligned otherwise
_SIZE = 32 * _SPACING
_CLEAR = bytes(_SIZE)
_faults: list["Fault"] = []
_flags: list[Any] = []  # a buffer for the GPUs and one for the interpreter, once each is in use
os.register_at_fork(after_in_child=_flags.clear)  # a child does not inherit pinned memory


class Fault:
    """One kind of bad input. Make it once, at the top of a module: `Fault("rope: a position lay past the tables")`."""

    def __init__(self, message: str) -> None:
        self.message, self._offset = message, len(_faults) * _SPACING
        self._tensors: dict[str, torch.Tensor] = {}
        _faults.append(self)

    def flag(self, device: torch.device) -> torch.Tensor:
        """One int32, to which a kernel on this device writes 1. Its address never changes."""
        if device.type not in self._tensors:
            memory = _buffer(device.type == "cuda")
            self._tensors[device.type] = torch.frombuffer(memory, dtype=torch.int32, count=1, offset=self._offset)
        return self._tensors[device.type]


def raise_reported() -> None:
    """Raises once for all that kernels have reported since the last time."""
    for flags in _flags:
        if (seen := flags.raw) != _CLEAR:
            ctypes.memset(flags, 0, _SIZE)
            messages = "; ".join(fault.message for fault in _faults if seen[fault._offset])
            raise ValueError(f"an earlier call gave a wrong result, which its kernel could report only now: {messages}")


@functools.cache
def _buffer(pinned: bool) -> Any:
    if pinned:
        flags = (ctypes.c_char * _SIZE).from_address(_allocate_pinned())
        ctypes.memset(flags, 0, _SIZE)
    else:
        flags = ctypes.create_string_buffer(_SIZE)
    _flags.append(flags)
    return flags


def _allocate_pinned() -> int:
    """Every GPU reaches it at the host's own address."""
    from cuda.bindings import driver

    from tilewright.hardware.driver import check
    from tilewright.runtime.launch import DeviceContext

    doing = "allocating the kernels' fault flags"
    with DeviceContext(torch.cuda.current_device()):
        # The first call may come while a graph is being captured, which forbids allocation unless it is relaxed.
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = check(driver.cuThreadExchangeStreamCaptureMode(relaxed), doing)
        try:
            shared = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
            return int(check(driver.cuMemHostAlloc(_SIZE, shared), doing))
        finally:
            driver.cuThreadExchangeStreamCaptureMode(mode)
