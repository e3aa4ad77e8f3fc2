"""Calls into the CUDA driver, with failures raised."""

import functools
from typing import Any

from tilewright.hardware.gpus import TENSOR_FLOPS, Gpu
from tilewright.hardware.packages import gpu_packages

with gpu_packages():
    from cuda.bindings import driver

_NEWER_DRIVER = "update the NVIDIA driver, or install the PyTorch and cuda-bindings for the CUDA that nvidia-smi shows"
_REMEDIES = {
    "CUDA_ERROR_NO_DEVICE": "check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it",
    "CUDA_ERROR_INVALID_IMAGE": _NEWER_DRIVER,
    "CUDA_ERROR_NO_BINARY_FOR_GPU": _NEWER_DRIVER,
    "CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER": _NEWER_DRIVER,
}


class CudaError(RuntimeError):
    """The driver refused a call."""


def check(result: tuple[Any, ...], doing: str) -> Any:
    """The value in a driver call's (status, value), if it has one."""
    if result[0]:
        _, explanation = driver.cuGetErrorString(result[0])
        message = f"CUDA failed while {doing}: {result[0].name} ({(explanation or b'unknown').decode()})"
        raise CudaError("; ".join(filter(None, (message, _REMEDIES.get(result[0].name)))))
    return result[-1]


@functools.cache
def _device(index: int) -> Any:
    try:
        started = driver.cuInit(0)
    except RuntimeError as error:  # the library itself did not load
        raise CudaError(
            "the NVIDIA driver (libcuda.so.1) was not found; install it, start the container with --gpus, "
            "or use the CPU"
        ) from error
    check(started, "starting")
    return check(driver.cuDeviceGet(index), f"opening GPU {index}")


@functools.cache
def primary_context(index: int) -> Any:
    """The context that PyTorch uses on this GPU."""
    return check(driver.cuDevicePrimaryCtxRetain(_device(index)), f"opening GPU {index}")


def current_gpu() -> Gpu:
    """The GPU that this thread last used, or else the first."""
    _device(0)  # starts the driver
    has_no_context, device = driver.cuCtxGetDevice()
    return installed_gpu(0 if has_no_context else int(device))


@functools.cache
def installed_gpu(index: int) -> Gpu:
    """A GPU of this machine, as its driver describes it."""

    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return check(driver.cuDeviceGetAttribute(which, _device(index)), f"reading {name}")

    name = check(driver.cuDeviceGetName(256, _device(index)), "reading the GPU's name").split(b"\0")[0].decode()
    transfers_per_second = 2 * 1000 * attribute("MEMORY_CLOCK_RATE")  # two a cycle; the clock is in kHz
    return Gpu(
        name=name,
        capability=(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        sm_count=attribute("MULTIPROCESSOR_COUNT"),
        bytes_per_second=transfers_per_second * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8,
        tensor_flops=TENSOR_FLOPS.get(name),
    )
