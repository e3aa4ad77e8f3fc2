"""The planner's arguments: a GPU by name, and counts."""

import numbers
from dataclasses import replace

from tilewright.hardware.gpus import GPUS, Gpu


def find_gpu(gpu: str | Gpu) -> Gpu:
    """Case, spaces and hyphens do not matter, so "RTX 4090" is "rtx4090"."""
    if isinstance(gpu, Gpu):
        return gpu
    for card in GPUS.values():
        if card.name == gpu:
            return card
    name = "".join(filter(str.isalnum, str(gpu).lower()))
    if name == "current":
        try:
            from tilewright.hardware.driver import current_gpu

            return current_gpu()
        except (ImportError, RuntimeError):
            raise ValueError(f"gpu is 'current', but none was found; name one of {', '.join(GPUS)}") from None
    if name not in GPUS:
        raise ValueError(f"gpu is {gpu!r}; it must be one of {', '.join(GPUS)}, or current")
    return GPUS[name]


def require_at_least(lowest: int, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral):
            raise TypeError(f"{name} is {count!r}; it must be an integer")
        if count < lowest:
            raise ValueError(f"{name} is {count}; it must be at least {lowest}")


def capability_of(target: str) -> tuple[int, int]:
    """(8, 6) for a compiler's target "sm_86"."""
    return divmod(int("".join(filter(str.isdecimal, target)) or 0), 10)


def runs_on(target: str, gpu: Gpu) -> bool:
    """Machine code runs on later cards of its major version too, unless it is for one alone, as "sm_90a" is."""
    built = capability_of(target)
    return gpu.capability == built if target.endswith("a") else built <= gpu.capability < (built[0] + 1, 0)


def gpu_for_target(target: str) -> Gpu | None:
    """The table's first card of that kind, or else one with that kind's SM. None if it is older than the table."""
    capability = capability_of(target)
    known = [gpu for gpu in GPUS.values() if gpu.capability <= capability]
    nearest = max(known, key=lambda gpu: gpu.capability, default=None)
    if nearest is None or nearest.capability == capability:
        return nearest
    return replace(nearest, name="a card of compute capability {}.{}".format(*capability), capability=capability)
