"""The bitonic network, arranged so that every comparison is between two registers of one thread.

A tile is held as `registers`: a tuple of vectors with one word for each thread. A window of a few bits of a word's
position picks its register, and the other bits pick its thread. A stage compares the positions that differ in one bit,
which takes no communication while that bit is in the window. Between groups of stages the window moves, by one trip
through shared memory.
"""

import triton
import triton.language as tl


@triton.jit
def sort_runs(tile: tl.tensor, RUN: tl.constexpr, THREADS: tl.constexpr) -> tl.tensor:
    """Sorts each run of `RUN` words, ascending. A run is at least one thread's words."""
    registers = _deal(tile, 0, THREADS)
    WINDOW: tl.constexpr = _log2(len(registers))
    for level in tl.static_range(WINDOW, _log2(RUN) + 1):
        # Every other run must descend, for the next level to find a bitonic one. Its complement ascends.
        descends = -((tl.arange(0, THREADS) % (RUN >> WINDOW) >> (level - WINDOW)) & 1)
        registers = [words ^ descends for words in registers]
        if level == WINDOW:
            for stages in tl.static_range(1, WINDOW + 1):
                registers = merge_registers(registers, stages, MIRROR=True)
        else:
            registers = _merge_runs(_collect(registers, 0), level, THREADS)
        registers = [words ^ descends for words in registers]
    return tl.reshape(_collect(registers, 0), tile.shape)


@triton.jit
def sort_bitonic(tile: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """Sorts a tile that rises and then falls, or is a rotation of one that does."""
    return tl.reshape(_collect(_merge_runs(tile, _log2(tile.numel), THREADS), 0), tile.shape)


@triton.jit
def merge_registers(registers: tl.tuple, STAGES: tl.constexpr, MIRROR: tl.constexpr) -> tl.tuple:
    """Sorts each bitonic run of 2^STAGES registers.

    With `MIRROR` the first stage compares from the two ends inwards, and so merges two runs that both ascend.
    """
    for bit in tl.static_range(STAGES - 1, -1, -1):
        registers = _stage(registers, (2 << bit) - 1 if MIRROR and bit == STAGES - 1 else 1 << bit)
    return registers


@triton.jit
def _stage(registers: tl.tuple, PARTNER: tl.constexpr) -> tl.tuple:
    ordered: tl.tuple = ()
    for i in tl.static_range(len(registers)):
        if i < i ^ PARTNER:
            ordered += (tl.minimum(registers[i], registers[i ^ PARTNER]),)
        else:  # the one that the minimum left; a 64-bit maximum would compare them again
            ordered += (registers[i] ^ registers[i ^ PARTNER] ^ ordered[i ^ PARTNER],)
    return ordered


@triton.jit
def _merge_runs(tile: tl.tensor, LEVEL: tl.constexpr, THREADS: tl.constexpr) -> tl.tuple:
    """Sorts each bitonic run of 2^LEVEL words. Leaves the window at the lowest bits."""
    WINDOW: tl.constexpr = _log2(tile.numel // THREADS)
    for top in tl.static_range(LEVEL, WINDOW, -WINDOW):
        registers = merge_registers(_deal(tile, top - WINDOW, THREADS), WINDOW, MIRROR=False)
        tile = _collect(registers, top - WINDOW)
    return merge_registers(_deal(tile, 0, THREADS), (LEVEL - 1) % WINDOW + 1, MIRROR=False)


@triton.jit
def _deal(tile: tl.tensor, LOW: tl.constexpr, THREADS: tl.constexpr) -> tl.tuple:
    """To registers, with the window starting at bit `LOW`."""
    COUNT: tl.constexpr = tile.numel // THREADS
    by_thread = tl.permute(tl.reshape(tile, (THREADS >> LOW, COUNT, 1 << LOW)), (0, 2, 1))
    parts: tl.tuple = (tl.reshape(by_thread, _one_axis_per_bit(THREADS, COUNT)),)
    for _ in tl.static_range(_log2(COUNT)):
        halves = [tl.split(part) for part in parts]
        parts = [pair[0] for pair in halves] + [pair[1] for pair in halves]
    return parts


@triton.jit
def _collect(registers: tl.tuple, LOW: tl.constexpr) -> tl.tensor:
    """The inverse of `_deal`."""
    THREADS: tl.constexpr = registers[0].numel
    COUNT: tl.constexpr = len(registers)
    # Zeros that cost nothing at run time. Triton keeps the layout of a reshape that may reorder, and hands it on to
    # the joins; left to itself it sends each of them through shared memory.
    anchor = tl.reshape(tl.arange(0, THREADS)[None, :] // THREADS, (THREADS,), can_reorder=True)
    parts = [words | anchor for words in registers]
    for _ in tl.static_range(_log2(COUNT)):
        parts = _join_halves(parts)
    return tl.permute(tl.reshape(parts[0], (THREADS >> LOW, 1 << LOW, COUNT)), (0, 2, 1)).reshape(THREADS * COUNT)


@triton.jit
def _join_halves(parts: tl.tuple) -> tl.tuple:
    joined: tl.tuple = ()
    for i in tl.static_range(len(parts) // 2):
        joined += (tl.join(parts[i], parts[i + len(parts) // 2]),)
    return joined


@triton.constexpr_function
def _log2(count: int) -> int:
    return int(count).bit_length() - 1


@triton.constexpr_function
def _one_axis_per_bit(threads: int, registers: int) -> list[int]:
    return [threads] + [2] * (registers.bit_length() - 1)
