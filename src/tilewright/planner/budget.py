"""What a block takes of an SM: how many are resident, whether its shared memory fits, and what to change if not.

Occupancy follows the arithmetic of NVIDIA's calculator.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.hardware import gpus
from tilewright.hardware.gpus import STATIC_SHARED_BYTES, WARP_SIZE, Gpu
from tilewright.planner.cards import find_gpu, require_at_least

OPT_IN = "opt in with cudaFuncAttributeMaxDynamicSharedMemorySize"
GO_DYNAMIC = (
    f"declare the buffers `extern __shared__`, pass their size at launch, and {OPT_IN} "
    "(the opt-in alone does not lift the static limit)"
)


class LaunchBounds(NamedTuple):
    """The blocks that a kernel was compiled for: up to `threads`, as `__launch_bounds__` says, or exactly that."""

    threads: int
    is_exact: bool = False

    def allows(self, threads: int) -> bool:
        return threads == self.threads if self.is_exact else threads <= self.threads


UNBOUNDED = LaunchBounds(gpus.MAX_THREADS_PER_BLOCK)


@dataclass(frozen=True)
class Occupancy:
    blocks_per_sm: int  # 0: the kernel cannot launch
    limited_by: str  # the key of `limits` that allows the fewest; the first, if several do
    limits: dict[str, int]  # the blocks that "threads", "registers", "shared_memory", "blocks" and "barriers" allow
    warps_per_sm: int
    fraction: float  # of the warps that the SM could hold
    registers_per_block: int  # as allocated
    shared_bytes_per_block: int  # as allocated, the driver's own included


def occupancy(
    gpu: str | Gpu,
    *,
    threads: int,
    registers: int,
    shared_bytes: int,
    barriers: int = 1,
    bounds: LaunchBounds = UNBOUNDED,
) -> Occupancy:
    """`registers` is per thread; `shared_bytes` is static plus dynamic, and assumes the opt-in above 48 KB."""
    sm = find_gpu(gpu).sm
    require_at_least(1, threads=threads)
    require_at_least(0, registers=registers, shared_bytes=shared_bytes, barriers=barriers)
    warps = _round_up(threads, WARP_SIZE) // WARP_SIZE
    registers_per_warp = _round_up(registers, gpus.REGISTER_GRANULARITY) * WARP_SIZE
    allocated_shared = _round_up(shared_bytes + sm.reserved_shared_bytes, sm.shared_granularity)

    is_legal = threads <= gpus.MAX_THREADS_PER_BLOCK and bounds.allows(threads)
    limits = {"threads": sm.max_threads // WARP_SIZE // warps if is_legal else 0}
    if registers:
        warps_per_scheduler = gpus.REGISTERS_PER_SM // gpus.SCHEDULERS_PER_SM // registers_per_warp
        allowed = registers <= gpus.MAX_REGISTERS_PER_THREAD
        limits["registers"] = warps_per_scheduler * gpus.SCHEDULERS_PER_SM // warps if allowed else 0
    if allocated_shared:
        limits["shared_memory"] = sm.shared_bytes // allocated_shared
    limits["blocks"] = sm.max_blocks
    if barriers and sm.barriers:
        limits["barriers"] = sm.barriers // barriers

    limited_by = min(limits, key=limits.__getitem__)
    blocks = limits[limited_by]
    return Occupancy(
        blocks_per_sm=blocks,
        limited_by=limited_by,
        limits=limits,
        warps_per_sm=blocks * warps,
        fraction=blocks * warps * WARP_SIZE / sm.max_threads,
        registers_per_block=registers_per_warp * warps,
        shared_bytes_per_block=allocated_shared,
    )


def best_block_size(
    gpu: str | Gpu, *, registers: int, shared_bytes: int = 0, bounds: LaunchBounds = UNBOUNDED
) -> int | None:
    """The largest block that keeps the most warps resident; None if no block can launch."""
    warps = {
        threads: occupancy(
            gpu, threads=threads, registers=registers, shared_bytes=shared_bytes, bounds=bounds
        ).warps_per_sm
        for threads in (*range(gpus.MAX_THREADS_PER_BLOCK, 0, -WARP_SIZE), bounds.threads)
    }
    best = max(warps, key=warps.__getitem__)
    return best if warps[best] else None


def register_limit(gpu: str | Gpu, *, threads: int, blocks_per_sm: int, shared_bytes: int = 0) -> int | None:
    """The most registers a thread can have with this many blocks resident; None if something else forbids them."""
    require_at_least(1, blocks_per_sm=blocks_per_sm)
    for registers in range(gpus.MAX_REGISTERS_PER_THREAD, 0, -1):
        found = occupancy(gpu, threads=threads, registers=registers, shared_bytes=shared_bytes)
        if found.blocks_per_sm >= blocks_per_sm:
            return registers
    return None


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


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
