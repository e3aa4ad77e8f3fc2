"""The roofline: the least time that some work can take, at the datasheet's rates."""

import numbers
from dataclasses import dataclass

from tilewright.hardware.gpus import Gpu
from tilewright.planner.cards import find_gpu


@dataclass(frozen=True)
class Roofline:
    seconds: float  # the larger of the next two
    compute_seconds: float
    memory_seconds: float
    limited_by: str  # "compute" or "memory"
    ridge: float  # the FLOPs for each byte at which the two are equal


def roofline(gpu: str | Gpu, *, flops: float, bytes_moved: float) -> Roofline:
    """`flops` are half-precision ones on tensor cores."""
    card = find_gpu(gpu)
    if card.tensor_flops is None:
        raise ValueError(f"the tensor-core rate of {card.name} is not in the table; pass a Gpu that has tensor_flops")
    for name, amount in (("flops", flops), ("bytes_moved", bytes_moved)):
        if not isinstance(amount, numbers.Real):
            raise TypeError(f"{name} is {amount!r}; it must be a number")
        if not 0 <= float(amount) < float("inf"):
            raise ValueError(f"{name} is {amount}; it must be finite and at least 0")
    compute, memory = flops / card.tensor_flops, bytes_moved / card.bytes_per_second
    limited_by = "compute" if compute > memory else "memory"
    return Roofline(max(compute, memory), compute, memory, limited_by, card.tensor_flops / card.bytes_per_second)
