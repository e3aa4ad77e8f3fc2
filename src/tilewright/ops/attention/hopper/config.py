import itertools
from dataclasses import dataclass

CHOICES = {"block_m": (64, 128, 192), "block_n": (64, 80, 96, 128), "stages": (2, 3, 4)}


@dataclass(frozen=True, kw_only=True)
class HopperAttentionConfig:
    """Pins the Hopper kernel, with tiles of `block_m` queries and a ring of `stages` blocks of `block_n` keys."""

    block_m: int = 128
    block_n: int = 128
    stages: int = 2

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            value = getattr(self, name)
            if not isinstance(value, int) or value not in allowed:
                raise ValueError(f"{name} is {value!r}; it must be {' or '.join(map(str, allowed))}")


ALL = [
    HopperAttentionConfig(block_m=block_m, block_n=block_n, stages=stages)
    for block_m, block_n, stages in itertools.product(*CHOICES.values())
]
