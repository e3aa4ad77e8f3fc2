"""Captures work in a CUDA graph, whose replay launches all its kernels for the host time of one."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
capturing = threading.RLock()  # also for whatever waits for the whole device, which would break a capture


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for good on each stream that it meets."""
    return torch.cuda.Stream(device)


def _rehearse(work: Callable[[], Result], stream: torch.cuda.Stream) -> Result:
    """So that its kernels are compiled and loaded before the capture."""
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            return work()
    finally:
        torch.cuda.current_stream().wait_stream(stream)


class Recorder:
    """Captures through torch, so the work may draw random numbers, but other threads may not meanwhile.

    The graphs of one recorder share their memory, so a result lasts only until another of them replays.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = _capture_stream(device), torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """The graph, and the result that each replay overwrites. `work` also runs once beforehand."""
        with capturing, torch.cuda.device(self._stream.device):
            _rehearse(work, self._stream)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = work()
        return graph, result


class Graphs:
    """Graphs by key, for work that draws nothing from torch's generator. They share their memory.

    They are captured through the driver. In torch 2.11 a capture marks the default generator for the whole process,
    and another thread's `torch.randn` raises until it ends (pytorch#172390).
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, tuple[_Graph, Any]] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def run(self, key: Hashable, work: Callable[..., Result], *arguments: Any) -> Result:
        """Replays `work(*arguments)` on the current stream. It gives None, or a tensor.

        The tensor lasts until the next replay. The first time for a key, the rehearsal stands in for the replay.
        """
        if key in self._graphs:
            self._graphs[key][0].replay()
        else:
            self._graphs[key] = self._capture(functools.partial(work, *arguments))
        return self._graphs[key][1]

    def clear(self) -> None:
        self._graphs.clear()

    @functools.cached_property
    def _pool(self) -> tuple[int, int]:
        return torch.cuda.graph_pool_handle()

    def _capture(self, work: Callable[[], Any]) -> "tuple[_Graph, Any]":
        from cuda.bindings import driver

        from tilewright.hardware.driver import check

        stream, index = _capture_stream(self._device), self._device.index
        with capturing, torch.cuda.device(self._device):
            rehearsed = _rehearse(work, stream)
            with torch.cuda.stream(stream):
                torch._C._cuda_beginAllocateCurrentStreamToPool(index, self._pool)
                weakref.finalize(self, torch._C._cuda_releasePool, index, self._pool).atexit = False
                try:
                    # In this mode no thread is kept from using the GPU meanwhile, and the allocator may grow.
                    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
                    check(driver.cuStreamBeginCapture(stream.cuda_stream, relaxed), "starting a capture")
                    result = work()
                finally:
                    ended = driver.cuStreamEndCapture(stream.cuda_stream)
                    torch._C._cuda_endAllocateToPool(index, self._pool)
            graph = _Graph(check(ended, "capturing a graph"), index)
            return graph, None if result is None else _borrowed(result).copy_(rehearsed)


class _Graph:
    def __init__(self, captured: Any, device_index: int) -> None:
        from cuda.bindings import driver

        from tilewright.hardware.driver import check

        flags = driver.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH  # for cudaMallocAsync
        instantiated = driver.cuGraphInstantiate(captured, int(flags))
        driver.cuGraphDestroy(captured)
        self._executable = check(instantiated, "preparing a graph")
        self._device_index, self._launch, self._check = device_index, driver.cuGraphLaunch, check
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def replay(self) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self._device_index)
        self._check(self._launch(self._executable, stream), "replaying a graph")


def _borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory without a hold on it, so that later graphs reuse it. The pool keeps it mapped."""
    held = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), tensor.device, held.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
