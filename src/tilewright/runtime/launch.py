"""Loads a compiled CUDA kernel and launches it on PyTorch's current stream, from any thread."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver

from tilewright import planner
from tilewright.hardware.driver import check, installed_gpu, primary_context
from tilewright.runtime.compiler import Binary, Source, compile_kernel


class DeviceContext:
    """Driver calls go inside `with DeviceContext(index)`: a new thread has no context, and others may have any."""

    def __init__(self, device: int) -> None:
        self._context = primary_context(device)

    def __enter__(self) -> None:
        check(driver.cuCtxPushCurrent(self._context), "entering the GPU's context")

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()


class LoadedKernel:
    """A kernel on one GPU, opted in to the dynamic shared memory that it is launched with."""

    def __init__(self, binary: Binary, device: int, shared_bytes: int) -> None:
        self.name, self.device, self.shared_bytes = binary.kernel, device, shared_bytes
        self.resources = binary.resources
        doing = f"loading {self.name} with {shared_bytes:,} bytes of dynamic shared memory"
        with DeviceContext(device):
            module = check(driver.cuModuleLoadData(binary.cubin), doing)
            self.function = check(driver.cuModuleGetFunction(module, self.name.encode()), doing)
            opt_in = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(driver.cuFuncSetAttribute(self.function, opt_in, shared_bytes), doing)

    def occupancy(self, threads: int) -> planner.Occupancy:
        return planner.occupancy(
            installed_gpu(self.device),
            threads=threads,
            registers=self.resources.registers,
            shared_bytes=self.resources.shared_bytes + self.shared_bytes,
            barriers=self.resources.barriers,
        )


class Launch:
    """A launch prepared once and fired many times.

    `arguments` are ctypes objects, read anew at each call, so their owner may change them in between.
    With `overlap` the kernel may start before the one ahead of it ends, and must call `wait_for_previous_kernel`.
    """

    def __init__(
        self,
        kernel: LoadedKernel,
        blocks: int | tuple[int, ...],
        threads: int | tuple[int, ...],
        arguments: Sequence[Any],
        *,
        shared_bytes: int | None = None,  # by default, all that the kernel opted in to
        cluster: tuple[int, ...] | None = None,
        overlap: bool = False,
    ) -> None:
        self.kernel, self.blocks, self.threads = kernel, blocks, threads
        self._device = kernel.device
        self._doing = f"launching {kernel.name} with {blocks} blocks of {threads} threads"
        self.arguments = arguments  # kept alive for the pointers below
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self._stream = 0
        self._config = config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (blocks, 1, 1) if isinstance(blocks, int) else blocks
        config.blockDimX, config.blockDimY, config.blockDimZ = (threads, 1, 1) if isinstance(threads, int) else threads
        config.sharedMemBytes = kernel.shared_bytes if shared_bytes is None else shared_bytes
        attributes = []
        if overlap:
            attributes.append(_attribute("PROGRAMMATIC_STREAM_SERIALIZATION"))
            attributes[-1].value.programmaticStreamSerializationAllowed = 1
        if cluster:
            attributes.append(_attribute("CLUSTER_DIMENSION"))
            sides = attributes[-1].value.clusterDim
            sides.x, sides.y, sides.z = cluster
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)
        self._call = (config, kernel.function, ctypes.addressof(self._pointers), 0)

    def __call__(self) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        if stream != self._stream:
            self._stream = self._config.hStream = stream
        # Entering the context costs a microsecond, and the thread is nearly always in it. If not, the launch fails.
        if torch._C._cuda_getDevice() != self._device or driver.cuLaunchKernelEx(*self._call)[0]:
            with DeviceContext(self._device):
                check(driver.cuLaunchKernelEx(*self._call), self._doing)


@functools.cache
def resident_clusters(device: int, size: int) -> int:
    """Of blocks that each take a whole SM. A cluster lies in one group of SMs, in which cards of one model differ."""
    gpu = installed_gpu(device)
    empty = compile_kernel(Source("empty", 'extern "C" __global__ void empty() {}', "empty.cu"), gpu.target, {})
    kernel = LoadedKernel(empty, device, gpu.sm.shared_bytes_per_block)
    launch = Launch(kernel, size, 32, [], cluster=(size, 1, 1))
    with DeviceContext(device):
        return check(driver.cuOccupancyMaxActiveClusters(kernel.function, launch._config), "counting clusters")


def _attribute(name: str) -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
    return attribute
