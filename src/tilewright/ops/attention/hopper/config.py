"""The Hopper forward kernel's config, and where it keeps things for one config and variant."""

import itertools
import math
from dataclasses import dataclass, replace

from tilewright.hardware.gpus import GPUS, KB
from tilewright.ops.attention.call import Variant

CHOICES = {"block_m": (64, 128, 192), "block_n": (64, 80, 96, 128), "stages": (2, 3, 4)}
DIMS = (64, 80, 96, 128, 192, 256)
WARPGROUP_ROWS, WARPGROUP_THREADS, WARP_ROWS = 64, 128, 16
PANEL_COLUMNS, PANEL_ROW_BYTES = 64, 128
MOST_SHARED_BYTES = GPUS["h100"].sm.shared_bytes_per_block
# What a consumer's thread has for fragments, once addresses and the softmax's state are seen to; by block_m.
FRAGMENT_REGISTERS = {64: 200, 128: 200, 192: 128}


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


def padded(variant: Variant) -> Variant:
    """TMA pads smaller dims with zeros on the way in, and they are trimmed on the way out."""
    qk_dim, v_dim = (min(size for size in DIMS if size >= dim) for dim in (variant.qk_dim, variant.v_dim))
    return replace(variant, qk_dim=qk_dim, v_dim=v_dim)


@dataclass(frozen=True)
class Layout:
    """forward_layout.cuh asserts the size."""

    config: HopperAttentionConfig
    variant: Variant  # padded

    @property
    def threads(self) -> int:
        return WARPGROUP_THREADS * (1 + self.config.block_m // WARPGROUP_ROWS)

    @property
    def box_keys(self) -> int:
        return math.gcd(self.config.block_n, self.variant.page_size)

    @property
    def staged_output(self) -> bool:
        """Whether the output leaves by TMA, through a buffer of its own; else straight from the registers."""
        return not self.variant.split and self._input_bytes + self._output_bytes <= MOST_SHARED_BYTES

    @property
    def shared_bytes(self) -> int:
        return self._input_bytes + self._output_bytes * self.staged_output

    def misfit(self) -> str | None:
        """Why the config cannot run, if it cannot."""
        if self._spare_registers < 0:
            return "registers: its accumulators need more than a thread has; use a smaller block_m or block_n"
        if self.shared_bytes > MOST_SHARED_BYTES:
            return (
                f"shared-memory: it needs {self.shared_bytes:,} bytes and a block can have {MOST_SHARED_BYTES:,}; "
                "use fewer stages or a smaller block_n"
            )
        return None

    def constants(self) -> dict[str, object]:
        derived = {name: getattr(self, name) for name in ("box_keys", "staged_output", "shared_bytes")}
        return vars(self.config) | derived

    @property
    def _spare_registers(self) -> int:
        output, scores, weights = self.variant.v_dim // 2, self.config.block_n // 2, self.config.block_n // 4
        return FRAGMENT_REGISTERS[self.config.block_m] - output - scores - weights

    @property
    def _input_bytes(self) -> int:
        keys, bookkeeping = self.config.stages * self.config.block_n, KB
        q_and_k = (self.config.block_m + keys) * row_bytes(self.variant.qk_dim)
        return q_and_k + keys * row_bytes(self.variant.v_dim) + bookkeeping

    @property
    def _output_bytes(self) -> int:
        return self.config.block_m * row_bytes(self.variant.v_dim)


def row_bytes(dim: int) -> int:
    return -(-dim // PANEL_COLUMNS) * PANEL_ROW_BYTES
