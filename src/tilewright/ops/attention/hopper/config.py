import itertools
from dataclasses import dataclass

from tilewright.hardware.gpus import GPUS, KB

CHOICES = {"block_m": (128, 192), "block_n": (64, 128), "stages": (2, 3, 4)}
DIMS = (64, 128)
WARPGROUP_ROWS = 64
WARPGROUP_THREADS = 128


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


def default_config(dim: int, causal: bool, queries: int) -> HopperAttentionConfig:
    if dim > 64:
        return HopperAttentionConfig()
    # Here the softmax outweighs the products, and a third warpgroup keeps the tensor cores fed.
    # On short inputs its taller tiles waste more rows than that gains.
    return HopperAttentionConfig(block_m=192 if queries >= (1024 if causal else 512) else 128, stages=3)


def threads(config: HopperAttentionConfig) -> int:
    return WARPGROUP_THREADS * (1 + config.block_m // WARPGROUP_ROWS)


def shared_bytes(config: HopperAttentionConfig, dim: int) -> int:
    """The size of `SharedMemory` in layout.cuh, which asserts it."""
    q_and_out, k_and_v = 2 * config.block_m, 2 * config.stages * config.block_n
    padded_parts = config.block_m // WARPGROUP_ROWS + 3  # each pipeline's barriers, and the work items
    return (q_and_out + k_and_v) * dim * 2 + padded_parts * KB


def misfit(config: HopperAttentionConfig, dim: int) -> str | None:
    """Why the config cannot run at this dim, if it cannot."""
    if (dim, config.block_m, config.block_n) == (128, 192, 128):
        return "registers: three warpgroups have too few for block_n 128; use block_m 128 or block_n 64"
    needed, limit = shared_bytes(config, dim), GPUS["h100"].sm.shared_bytes_per_block
    if needed > limit:
        return f"shared-memory: it needs {needed:,} bytes and a block can have {limit:,}; use fewer stages"
    return None
