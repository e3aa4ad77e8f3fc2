"""Captures work in a CUDA graph, whose replay launches all its kernels for the host time of one."""

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


class Recorder:
    """The graphs of one recorder share their memory, so a result lasts only until another of them replays."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def capture(self, work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """The graph, and the result that each replay overwrites. `work` also runs once beforehand, to compile."""
        with torch.cuda.device(self._stream.device):
            work()
            graph = torch.cuda.CUDAGraph()
            # Other threads may go on using the GPU meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = work()
        return graph, result
