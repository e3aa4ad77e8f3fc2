"""The shared memory of the deformable-attention kernel that stages each sampling point's 2 x 2 pixels through TMA."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.hardware.gpus import WARP_SIZE, Gpu
from tilewright.planner.budget import Footprint, Knob, Remedy, remedies
from tilewright.planner.cards import require_at_least

BARRIER_BYTES = 8
TILE_ALIGNMENT = 128  # bytes; TMA writes to no other address in shared memory
COMMON_SHAPES = [(1, 16, 8), (2, 16, 8), (2, 8, 8), (2, 16, 4), (2, 8, 4), (3, 16, 8), (4, 16, 8)]


@dataclass(frozen=True)
class DeformableTmaConfig:
    """Pins the TMA kernel. Each of a block's `warps` has `stages` loads in flight, each for `queries_per_warp`."""

    stages: int
    warps: int
    queries_per_warp: int

    def __post_init__(self) -> None:
        require_at_least(1, stages=self.stages, warps=self.warps, queries_per_warp=self.queries_per_warp)
        for name, count in (("warps", self.warps), ("queries_per_warp", self.queries_per_warp)):
            if count > WARP_SIZE:
                raise ValueError(f"{name} is {count}; it must be at most {WARP_SIZE}")


@dataclass(frozen=True)
class Staging:
    stages: int
    warps: int
    queries_per_warp: int
    channels: int
    element_bytes: int
    registers: int

    def __post_init__(self) -> None:
        require_at_least(1, **vars(self))
        if self.tile_bytes % TILE_ALIGNMENT:
            raise ValueError(
                f"channels is {self.channels}; a 2 x 2 tile must be a multiple of {TILE_ALIGNMENT} bytes, "
                f"so it must be a multiple of {TILE_ALIGNMENT // math.gcd(TILE_ALIGNMENT, 4 * self.element_bytes)}"
            )

    @property
    def tile_bytes(self) -> int:
        return 2 * 2 * self.channels * self.element_bytes

    @property
    def footprint(self) -> Footprint:
        """Each warp has its own tiles and its own barrier in each stage."""
        shared_bytes = self.stages * self.warps * (self.queries_per_warp * self.tile_bytes + BARRIER_BYTES)
        return Footprint(self.warps * WARP_SIZE, self.registers, shared_bytes)

    def remedies(self, gpu: Gpu) -> list[Remedy]:
        knobs = (
            Knob("warps", _halves(self.warps), "fewer threads a block, so more blocks for the same queries"),
            Knob("queries_per_warp", _halves(self.queries_per_warp), "less work for each wait on a barrier"),
            Knob("stages", range(min(self.stages - 1, 256), 0, -1), "fewer loads in flight; one stage overlaps none"),
        )
        return remedies(gpu, lambda changes: replace(self, **changes).footprint, knobs)


def _halves(count: int) -> Iterator[int]:
    while count := count // 2:
        yield count
