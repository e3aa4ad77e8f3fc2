"""Captures work in a CUDA graph, whose replay launches all its kernels for the host time of one."""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")
capturing = threading.RLock()  # also for whatever waits for the whole device, which would break a capture


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all recorders, since cuBLAS keeps a workspace for good on each stream that it meets."""
    return torch.cuda.Stream(device)


class Recorder:
    """The graphs of one recorder share their memory, so a result lasts only until another of them replays."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = _capture_stream(device), torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """The graph, and the result that each replay overwrites. `work` also runs once beforehand, to compile."""
        with capturing, torch.cuda.device(self._stream.device):
            self._stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(self._stream):
                    work()
            finally:
                torch.cuda.current_stream().wait_stream(self._stream)
            graph = torch.cuda.CUDAGraph()
            # Other threads may go on using the GPU meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = work()
        return graph, result
