"""What the numbers mean for someone about to launch a kernel, in sentences."""

import re

from tilewright.hardware import gpus
from tilewright.hardware.gpus import WARP_SIZE, Gpu
from tilewright.planner.banks import BankConflicts, Swizzle
from tilewright.planner.budget import (
    GO_DYNAMIC,
    OPT_IN,
    UNBOUNDED,
    Footprint,
    LaunchBounds,
    best_block_size,
    occupancy,
    register_limit,
    shared_memory,
)
from tilewright.planner.grids import Waves, waves
from tilewright.planner.ptxas import Loss, Overflow, Resources, demangle

WASTEFUL_WAVES = 0.9
# By words of ptxas's note; the first that matches counts. Some notes have causes that their words do not suggest.
FIXES = {
    "Extern calls|'extern' call": "Remove printf, assert and other calls to functions that are compiled elsewhere.",
    "function boundary": "Remove printf and assert from the whole kernel, and make what it calls __forceinline__.",
    "for the wgmma pipeline": "Do not write to the accumulators between a wgmma and its wait; or use smaller ones.",
    "insufficient register": "Use smaller accumulators or fewer wgmmas in flight, or loosen __launch_bounds__.",
    "defining input": "Fill the registers of A before wgmma.fence, and leave them alone until the wait.",
    "reading accumulator": "Read the accumulators only after the wgmma.wait_group that covers them.",
    "defining accumulator": "Set the accumulators before wgmma.fence, and leave them alone until the wait.",
    "ill formed pipeline": "Keep the order wgmma.fence, mma_async, commit_group, wait_group on every path.",
    "WG.AR": "Keep wgmma.fence, the wgmma and its wait in one branch, with no call such as printf between them.",
    "WG.DP": "Commit and wait for the wgmma yourself, in the same branch, before its registers are used.",
    "allow debugging": "Compile without -G; -lineinfo keeps the line numbers.",
    "compilation units": "Compile without -rdc=true or -dc.",
    "register count at entry": "Give the kernel __launch_bounds__(THREADS, 1), which fixes its registers at entry.",
    "minimum register": "Raise the count of setmaxnreg.dec, or do less in the warps that give up their registers.",
    "out of range": "Ask in __launch_bounds__ for no more threads and blocks than an SM of this target holds.",
}
NO_KNOWN_FIX = "No fix is known for this one; NVIDIA's PTX manual has the rules of the instruction that it names."


def on_block(
    gpu: Gpu, block: Footprint, barriers: int = 1, is_dynamic: bool = False, bounds: LaunchBounds | None = None
) -> list[str]:
    """`bounds` is None if they are not known."""
    if bounds and bounds != UNBOUNDED and not bounds.allows(block.threads):
        return [f"Its launch bounds ask for {'exactly' if bounds.is_exact else 'at most'} {bounds.threads} threads."]
    found = occupancy(gpu, **block._asdict(), barriers=barriers)
    if found.blocks_per_sm == 0:
        return _why_it_cannot_launch(gpu, block)
    advice = []
    if block.threads % WARP_SIZE:
        advice.append(f"The last warp has {-block.threads % WARP_SIZE} idle lanes; use a multiple of 32 threads.")
    if block.shared_bytes > gpus.STATIC_SHARED_BYTES:
        remedy = OPT_IN if is_dynamic else GO_DYNAMIC
        advice.append(f"{shared_memory(gpu, shared_bytes=block.shared_bytes)}: {remedy}.")
    more = found.blocks_per_sm + 1
    if [name for name, limit in found.limits.items() if limit < more] == ["shared_memory"]:
        room = gpu.sm.shared_bytes // more // gpu.sm.shared_granularity * gpu.sm.shared_granularity
        advice.append(
            f"At most {room - gpu.sm.reserved_shared_bytes:,} bytes of shared memory would fit {more} blocks."
        )
    if found.limited_by == "registers":
        cap = register_limit(gpu, threads=block.threads, blocks_per_sm=more, shared_bytes=block.shared_bytes)
        if cap:
            advice.append(
                f"At most {cap} registers would fit {more} blocks: __launch_bounds__({block.threads}, {more}) "
                "asks for that, and may spill."
            )
    best = best_block_size(gpu, registers=block.registers, shared_bytes=block.shared_bytes, bounds=bounds or UNBOUNDED)
    if best:
        better = occupancy(gpu, **block._replace(threads=best)._asdict(), barriers=barriers)
        if better.fraction > found.fraction:
            doubt = ", if its __launch_bounds__ allow them" if bounds is None and best > block.threads else ""
            advice.append(
                f"Blocks of {best} threads with the same shared memory would reach {better.fraction:.0%}{doubt}."
            )
    return advice


def _why_it_cannot_launch(gpu: Gpu, block: Footprint) -> list[str]:
    reasons = []
    if block.threads > gpus.MAX_THREADS_PER_BLOCK:
        reasons.append(f"A block has at most {gpus.MAX_THREADS_PER_BLOCK:,} threads.")
    elif block.registers <= gpus.MAX_REGISTERS_PER_THREAD:
        cap = register_limit(gpu, threads=block.threads, blocks_per_sm=1)
        if cap and cap < block.registers:
            sizes = range(WARP_SIZE, block.threads, WARP_SIZE)
            most = max(
                n for n in sizes if occupancy(gpu, threads=n, registers=block.registers, shared_bytes=0).fraction
            )
            reasons.append(
                f"A block has {gpus.REGISTERS_PER_SM:,} registers: use at most {most} threads, or {cap} registers."
            )
    if block.registers > gpus.MAX_REGISTERS_PER_THREAD:
        reasons.append(f"A thread has at most {gpus.MAX_REGISTERS_PER_THREAD} registers.")
    fit = shared_memory(gpu, shared_bytes=block.shared_bytes)
    return reasons if fit.fits else [*reasons, f"{fit}."]


def on_grid(gpu: Gpu, grid: Waves, blocks: int, blocks_per_sm: int, reserved_sms: int) -> list[str]:
    advice = []
    if grid.efficiency < WASTEFUL_WAVES and grid.count == 1:
        advice.append(f"The grid fills {blocks:,} of {grid.slots:,} slots; split the work into more blocks.")
    elif grid.efficiency < WASTEFUL_WAVES:
        advice.append(
            f"The last wave fills {grid.last_wave:,} of {grid.slots:,} slots; aim for {blocks - grid.last_wave:,} "
            f"or {grid.count * grid.slots:,} blocks, or share the work evenly over a persistent grid of {grid.slots:,}."
        )
    if grid.count > waves(gpu, blocks=blocks, blocks_per_sm=blocks_per_sm).count:
        advice.append(f"The {reserved_sms} reserved SMs add to the number of waves.")
    return advice


def on_report(kernel: Resources) -> list[str]:
    advice = []
    if kernel.spill_bytes is None:
        advice.append(
            "Whether it spills is unknown: its `bytes spill stores` line is missing, or mixed with another's."
        )
    elif kernel.spill_bytes:
        at_most = kernel.registers == gpus.MAX_REGISTERS_PER_THREAD
        remedy = "keep fewer values live" if at_most else "loosen __launch_bounds__ or -maxrregcount"
        advice.append(
            f"It spills {kernel.spill_bytes:,} bytes a thread to local memory; {remedy}, or use smaller tiles."
        )
    elif kernel.stack_bytes:
        advice.append(
            f"It has a stack frame of {kernel.stack_bytes:,} bytes and no spill: usually an array indexed at run time, "
            "or a call that was not inlined."
        )
    return advice


def fix_for(loss: Loss) -> str:
    return next((fix for words, fix in FIXES.items() if re.search(words, loss.what)), NO_KNOWN_FIX)


def on_loss(loss: Loss) -> str:
    where = f"in {demangle(loss.function)}" if loss.function else "in a function that ptxas does not name"
    return f"Potential Performance Loss {where}: {loss.what}. {fix_for(loss)}"


def on_banks(found: BankConflicts) -> list[str]:
    if found.ways == 1:
        return []
    if found.swizzle == 0:
        return ["The tile has none without its swizzle and padding."]
    advice = []
    if isinstance(found.swizzle, Swizzle):
        bits, base, shift = found.swizzle
        advice.append(
            f"Swizzle<{bits}, {base}, {shift}> removes them: keep element i of the unpadded tile at "
            f"i ^ ((i >> {shift}) & {found.swizzle.mask:#x}). None of TMA's swizzles does."
        )
    elif found.swizzle:
        advice.append(
            f"TMA's {found.swizzle}-byte swizzle removes them, in unpadded panels {found.swizzle} bytes wide."
        )
    if found.padding:
        advice.append(f"A padding of {found.padding} after each row removes them, with no swizzle.")
    return advice or ["Neither a swizzle nor padding removes them; change which lane takes which element."]


def on_overflow(gpu: Gpu, overflow: Overflow) -> list[str]:
    fit = shared_memory(gpu, shared_bytes=overflow.shared_bytes)
    excess = overflow.shared_bytes - overflow.limit
    shrink = f"cut {excess:,} bytes with fewer stages, fewer warps or smaller tiles"
    if not fit.fits:
        return [f"{fit}.", f"So {shrink}; or cut {fit.shared_bytes - fit.dynamic_limit:,} and {GO_DYNAMIC}."]
    if fit.fits_static:  # a target older than any in the table
        return [f"It is over that target's limit; {shrink}."]
    return [f"{fit}.", f"Either {GO_DYNAMIC}.", f"Or {shrink}."]
