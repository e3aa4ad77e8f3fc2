"""Captures work in a CUDA graph, whose replay launches all its kernels for the host time of one."""

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


def capture(work: Callable[[], Result], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Result]:
    """The graph, and the result that each replay overwrites. `work` also runs once beforehand, to compile."""
    with torch.cuda.device(device):
        work()
        graph = torch.cuda.CUDAGraph()
        # Other threads may go on using the GPU meanwhile.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            result = work()
    return graph, result
