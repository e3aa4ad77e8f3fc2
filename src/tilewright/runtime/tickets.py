"""Counters from which the blocks of a persistent grid draw their work. A kernel finds one at 0, and leaves it so."""

import functools
from typing import NamedTuple

import torch
from cuda.bindings import driver

from tilewright.hardware.driver import check
from tilewright.runtime.launch import DeviceContext


class Counter(NamedTuple):
    address: int
    memory: torch.Tensor | None = None  # to hold until the launch


def counter(device: torch.device) -> Counter:
    """For a launch on the current stream, whose kernels run one after another and so can share it."""
    if torch._C._cuda_getDevice() != device.index:  # switching takes longer than all the rest
        with torch.cuda.device(device):
            return counter(device)
    if torch.cuda.is_current_stream_capturing():  # a graph may be replayed on any stream, beside any other
        memory = torch.zeros(1, dtype=torch.int32, device=device)
        return Counter(memory.data_ptr(), memory)
    return _of_stream(device.index, torch._C._cuda_getCurrentRawStream(device.index))


@functools.cache
def _of_stream(device: int, stream: int) -> Counter:
    """Not torch's memory: while `torch.compile` warms up, that comes from a pool in which nothing may stay."""
    with DeviceContext(device):
        address = check(driver.cuMemAlloc(4), "allocating a counter")
        check(driver.cuMemsetD32Async(address, 0, 1, stream), "clearing a counter")
    return Counter(int(address))
