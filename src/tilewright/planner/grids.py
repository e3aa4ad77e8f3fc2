"""A whole launch on a card: its waves over the SMs, some of which may be reserved, and its roofline."""

import numbers
from dataclasses import dataclass

from tilewright.hardware.gpus import Gpu
from tilewright.planner.cards import find_gpu, require_at_least


@dataclass(frozen=True)
class Waves:
    count: int
    efficiency: float  # blocks over the slots of all waves
    slots: int  # blocks that run at once
    last_wave: int  # blocks in it


def waves(gpu: str | Gpu, *, blocks: int, blocks_per_sm: int, reserved_sms: int = 0) -> Waves:
    require_at_least(0, blocks=blocks)
    slots = _slots(gpu, blocks_per_sm, reserved_sms)
    count = -(-blocks // slots)
    if count == 0:
        return Waves(0, 1.0, slots, 0)
    return Waves(count, blocks / (count * slots), slots, blocks - (count - 1) * slots)


def persistent_grid(gpu: str | Gpu, *, tiles: int, blocks_per_sm: int, reserved_sms: int = 0) -> int:
    """The blocks to launch when each loops over tiles: one wave, or fewer if there is not that much work."""
    require_at_least(0, tiles=tiles)
    return min(tiles, _slots(gpu, blocks_per_sm, reserved_sms))


def split_count(gpu: str | Gpu, *, blocks: int, blocks_per_sm: int, most: int, reserved_sms: int = 0) -> int:
    """Into how many parts, from 1 to `most`, to cut each block's work so as to fill one wave and start no second."""
    require_at_least(1, blocks=blocks)
    require_at_least(0, most=most)
    return max(1, min(_slots(gpu, blocks_per_sm, reserved_sms) // blocks, most))


def _slots(gpu: str | Gpu, blocks_per_sm: int, reserved_sms: int) -> int:
    card = find_gpu(gpu)
    require_at_least(1, blocks_per_sm=blocks_per_sm)
    require_at_least(0, reserved_sms=reserved_sms)
    if reserved_sms >= card.sm_count:
        raise ValueError(f"reserved_sms is {reserved_sms}; it must be less than the {card.sm_count} of {card.name}")
    return (card.sm_count - reserved_sms) * blocks_per_sm


@dataclass(frozen=True)
class Roofline:
    seconds: float  # the larger of the next two
    compute_seconds: float
    memory_seconds: float
    limited_by: str  # "compute" or "memory"
    ridge: float  # the FLOPs for each byte at which the two are equal


def roofline(gpu: str | Gpu, *, flops: float, bytes_moved: float) -> Roofline:
    """The least time for the work, at the datasheet's rates. `flops` are half-precision ones on tensor cores."""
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
