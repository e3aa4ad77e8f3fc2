"""Which implementation serves a tensor, on what card, and how many of its SMs a launch may use."""

import functools
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from tilewright.hardware.gpus import GPUS, Gpu
from tilewright.planner.cards import require_at_least

OLDEST_CAPABILITY = (8, 0)
_reserved = ContextVar("reserved_sms", default=0)
reserved_sms = _reserved.get


def uses_kernels(tensor: torch.Tensor) -> bool:
    """GPU tensors take the kernels, always. CPU tensors take the reference, except under Triton's interpreter."""
    return tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """The card that a tensor's kernels are fitted to. The interpreter stands in for the oldest one supported."""
    if device.type != "cuda":
        return GPUS["a100"]
    if torch.version.hip:  # which also calls its devices "cuda"
        raise ValueError("this PyTorch is for ROCm and tilewright's kernels need an NVIDIA GPU; use the CPU")
    from tilewright.hardware.driver import installed_gpu

    gpu = installed_gpu(device.index)
    if gpu.capability < OLDEST_CAPABILITY:
        raise ValueError(
            f"{gpu.name} has compute capability {'.'.join(map(str, gpu.capability))} and tilewright's kernels "
            "need 8.0 (Ampere) or later; use the CPU on this machine"
        )
    return gpu


@contextmanager
def reserve_sms(count: int) -> Iterator[None]:
    """Inside, this thread's persistent grids and split counts are sized for `count` fewer SMs than the card has."""
    require_at_least(0, count=count)
    token = _reserved.set(int(count))
    try:
        yield
    finally:
        _reserved.reset(token)


@functools.cache
def start_triton(device: torch.device) -> None:
    """On a GPU, Triton begins by compiling a C module against Python's headers and the driver."""
    if device.type != "cuda":
        return
    import triton

    try:
        triton.runtime.driver.active.get_current_device()
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        raise RuntimeError(
            "Triton could not build its launcher, which takes a C compiler and Python's headers; install them "
            f"(`apt install gcc python3-dev`), or name the compiler in CC. Triton said: {error}"
        ) from error
    except AssertionError as error:  # how it reports a driver that the linker does not know
        raise RuntimeError(
            "Triton did not find libcuda.so.1; run ldconfig, or name its folder in TRITON_LIBCUDA_PATH"
        ) from error
