"""How a grid falls on the card's SMs, some of which may be reserved for other work."""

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
