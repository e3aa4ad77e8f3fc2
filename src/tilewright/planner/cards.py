"""The planner's arguments: a GPU by name, and counts."""

import numbers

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


def gpu_for_target(target: str) -> Gpu:
    """A card for a compiler's target, such as "sm_86": the table's first of that kind, or the nearest before it."""
    capability = divmod(int("".join(filter(str.isdigit, target)) or 0), 10)
    known = [gpu for gpu in GPUS.values() if gpu.capability <= capability]
    if not known:
        raise ValueError(f"{target} is older than any card in the table; name one of {', '.join(GPUS)}")
    return max(known, key=lambda gpu: gpu.capability)
