"""How many blocks an SM holds at once, by the same arithmetic as NVIDIA's occupancy calculator."""

from dataclasses import dataclass

from tilewright.hardware import gpus
from tilewright.hardware.gpus import WARP_SIZE, Gpu
from tilewright.planner.cards import find_gpu, require_at_least


@dataclass(frozen=True)
class Occupancy:
    blocks_per_sm: int  # 0: the kernel cannot launch
    limited_by: str  # the key of `limits` that allows the fewest; the first, if several do
    limits: dict[str, int]  # the blocks that "threads", "registers", "shared_memory", "blocks" and "barriers" allow
    warps_per_sm: int
    fraction: float  # of the warps that the SM could hold
    registers_per_block: int  # as allocated
    shared_bytes_per_block: int  # as allocated, the driver's own included


def occupancy(gpu: str | Gpu, *, threads: int, registers: int, shared_bytes: int, barriers: int = 1) -> Occupancy:
    """`registers` is per thread; `shared_bytes` is static plus dynamic, and assumes the opt-in above 48 KB."""
    sm = find_gpu(gpu).sm
    require_at_least(1, threads=threads)
    require_at_least(0, registers=registers, shared_bytes=shared_bytes, barriers=barriers)
    warps = _round_up(threads, WARP_SIZE) // WARP_SIZE
    registers_per_warp = _round_up(registers, gpus.REGISTER_GRANULARITY) * WARP_SIZE
    allocated_shared = _round_up(shared_bytes + sm.reserved_shared_bytes, sm.shared_granularity)

    limits = {"threads": sm.max_threads // WARP_SIZE // warps if threads <= gpus.MAX_THREADS_PER_BLOCK else 0}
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
    fraction = blocks * warps * WARP_SIZE / sm.max_threads
    return Occupancy(blocks, limited_by, limits, blocks * warps, fraction, registers_per_warp * warps, allocated_shared)


def best_block_size(gpu: str | Gpu, *, registers: int, shared_bytes: int = 0) -> int | None:
    """The largest block that keeps the most warps resident; None if no block can launch."""
    warps = {
        threads: occupancy(gpu, threads=threads, registers=registers, shared_bytes=shared_bytes).warps_per_sm
        for threads in range(gpus.MAX_THREADS_PER_BLOCK, 0, -WARP_SIZE)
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
