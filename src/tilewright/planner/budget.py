"""Whether a block's shared memory fits, and what to change when it does not."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.hardware.gpus import STATIC_SHARED_BYTES, Gpu
from tilewright.planner.cards import find_gpu, require_at_least
from tilewright.planner.residency import Occupancy, occupancy

OPT_IN = "opt in with cudaFuncAttributeMaxDynamicSharedMemorySize"
GO_DYNAMIC = (
    f"declare the buffers `extern __shared__`, pass their size at launch, and {OPT_IN} "
    "(the opt-in alone does not lift the static limit)"
)


@dataclass(frozen=True)
class SharedMemoryFit:
    shared_bytes: int
    static_limit: int
    dynamic_limit: int
    fits_static: bool
    fits: bool  # as dynamic shared memory, opted in to

    def __str__(self) -> str:
        if self.fits_static:
            return f"{self.shared_bytes:,} bytes fit the static limit of {self.static_limit:,}"
        over = self.shared_bytes - self.static_limit
        text = f"{self.shared_bytes:,} bytes are {over:,} ({over / self.static_limit:.1%}) over the static limit"
        if self.fits:
            return f"{text} of {self.static_limit:,}, but fit the dynamic limit of {self.dynamic_limit:,}"
        return f"{text}, and {self.shared_bytes - self.dynamic_limit:,} over the dynamic one of {self.dynamic_limit:,}"


def shared_memory(gpu: str | Gpu, *, shared_bytes: int) -> SharedMemoryFit:
    require_at_least(0, shared_bytes=shared_bytes)
    limit = find_gpu(gpu).sm.shared_bytes_per_block
    fits_static = shared_bytes <= STATIC_SHARED_BYTES
    return SharedMemoryFit(shared_bytes, STATIC_SHARED_BYTES, limit, fits_static, shared_bytes <= limit)


class Footprint(NamedTuple):
    threads: int
    registers: int
    shared_bytes: int


@dataclass(frozen=True)
class Knob:
    """A setting that can be lowered to save shared memory."""

    name: str
    lower_values: Iterable[int]  # the mildest first
    cost: str


@dataclass(frozen=True)
class Remedy:
    change: str
    cost: str
    shared_bytes: int
    threads: int
    needs_opt_in: bool
    blocks_per_sm: int
    occupancy: float


def remedies(
    gpu: Gpu, footprint_with: Callable[[Mapping[str, int]], Footprint], knobs: Iterable[Knob] = ()
) -> list[Remedy]:
    """Single changes that bring a kernel under the static limit or, failing that, let it launch at all.

    Ranked by the warps that stay resident, then by the data that stays staged on an SM.
    """

    def resident(footprint: Footprint) -> Occupancy:
        return occupancy(gpu, **footprint._asdict())

    def remedy(change: str, cost: str, footprint: Footprint) -> Remedy:
        found, dynamic = resident(footprint), footprint.shared_bytes > STATIC_SHARED_BYTES
        return Remedy(
            change, cost, footprint.shared_bytes, footprint.threads, dynamic, found.blocks_per_sm, found.fraction
        )

    present = footprint_with({})
    launches = resident(present).blocks_per_sm > 0
    if launches and present.shared_bytes <= STATIC_SHARED_BYTES:
        return []
    found = [remedy("dynamic shared memory", GO_DYNAMIC, present)] if launches else []
    for knob in knobs:
        options = [
            remedy(f"{knob.name} = {value}", knob.cost, footprint_with({knob.name: value}))
            for value in knob.lower_values
        ]
        working = [option for option in options if option.blocks_per_sm]
        static = [option for option in working if not option.needs_opt_in]
        found += static[:1] or ([] if launches else working[:1])
    return sorted(found, key=lambda remedy: (-remedy.occupancy, -remedy.blocks_per_sm * remedy.shared_bytes))
