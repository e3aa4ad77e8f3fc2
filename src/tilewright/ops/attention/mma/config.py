"""The `mma` kernel's config, and what one takes from an SM, which is known without compiling it."""

import itertools
from dataclasses import dataclass

import torch

from tilewright import planner
from tilewright.hardware.gpus import MAX_REGISTERS_PER_THREAD, WARP_SIZE, Gpu

DTYPES = (torch.float16, torch.bfloat16)
D_HEADS = range(32, 257, 16)
OTHER_REGISTERS = 32  # addresses, counters and the softmax's state


@dataclass(frozen=True)
class FlashForwardKernelConfig:
    """Pins the `mma` attention kernel. Plain data: any can be built and asked about, and rules.py judges them."""

    dtype: torch.dtype
    d_head: int
    B_r: int  # query rows to a block
    B_c: int  # keys to a step
    n_warps: int
    async_copy: bool  # cp.async, rather than a copy through registers
    eager_load_blocks: bool  # start loading the next K and V as soon as their buffers are free
    swizzled: bool  # shared memory free of bank conflicts
    # How many 8 x 8 fragments along a product's inner axis go to registers at a time; 0 is the whole tile.
    Q_mma_load_K_tiles: int
    K_mma_load_K_tiles: int
    V_mma_load_K_tiles: int
    mma_double_buffer_loads: bool  # load the next fragments while the current ones multiply
    optimized_softmax: bool  # fold the scale into a fused multiply-add before exp2


def d_head_for(dim: int) -> int:
    """The head size that holds this dim, with zeros after it."""
    return min(size for size in D_HEADS if size >= dim)


def grid(dtypes: tuple[torch.dtype, ...] = DTYPES, d_head: int = 128) -> list[FlashForwardKernelConfig]:
    """What the tuner starts from, before any rule."""
    tiles, either, on = (0, 2), (False, True), (True,)
    axes = (dtypes, (d_head,), (64, 128), (32, 64), (4, 8), on, on, on, tiles, tiles, tiles, either, either)
    return list(itertools.starmap(FlashForwardKernelConfig, itertools.product(*axes)))


@dataclass(frozen=True)
class Fragments:
    """The 8 x 8 fragments of one matrix that a warp holds at a time."""

    rows: int
    columns: int
    registers_each: int  # in every thread: one for halves, two for float32

    @property
    def registers(self) -> int:
        return self.rows * self.columns * self.registers_each


def fragments(config: FlashForwardKernelConfig) -> dict[str, Fragments]:
    rows, dim, keys = config.B_r // config.n_warps // 8, config.d_head // 8, config.B_c // 8

    def held(count: int, whole: int) -> int:
        return count * (2 if config.mma_double_buffer_loads else 1) or whole

    return {
        "Q": Fragments(rows, held(config.Q_mma_load_K_tiles, dim), 1),
        "K": Fragments(keys, held(config.K_mma_load_K_tiles, dim), 1),
        "S": Fragments(rows, keys, 2),
        "P": Fragments(rows, keys, 1),
        "V": Fragments(held(config.V_mma_load_K_tiles, keys), dim, 1),
        "O": Fragments(rows, dim, 2),
    }


def pinned_registers(config: FlashForwardKernelConfig) -> int:
    """What no schedule can do without: the accumulators, and Q if it stays."""
    held = fragments(config)
    return held["O"].registers + held["S"].registers + (0 if config.Q_mma_load_K_tiles else held["Q"].registers)


def estimated_registers(config: FlashForwardKernelConfig) -> int:
    """As the source is written. The assembler moves loads to save registers or hide latency, so it may differ."""
    held = {name: part.registers for name, part in fragments(config).items()}
    during_qk = held["Q"] + held["K"] + held["S"]
    during_pv = held["P"] + held["V"] + (0 if config.Q_mma_load_K_tiles else held["Q"])
    return min(held["O"] + max(during_qk, during_pv) + OTHER_REGISTERS, MAX_REGISTERS_PER_THREAD)


def shared_bytes(config: FlashForwardKernelConfig) -> int:
    """The size of `SharedMemory` in layout.cuh, which asserts it."""
    return (config.B_r + 2 * config.B_c) * config.d_head * 2


def threads(config: FlashForwardKernelConfig) -> int:
    return config.n_warps * WARP_SIZE


def occupancy(config: FlashForwardKernelConfig, gpu: Gpu, registers: int | None = None) -> planner.Occupancy:
    registers = registers or estimated_registers(config)
    return planner.occupancy(gpu, threads=threads(config), registers=registers, shared_bytes=shared_bytes(config))


def misfit(config: FlashForwardKernelConfig, gpu: Gpu) -> str | None:
    """Why a legal config cannot launch on this card, if it cannot."""
    if gpu.capability < (8, 0):
        return f"capability: mma.sync.m16n8k16 needs 8.0, and {gpu.name} has {gpu.capability[0]}.{gpu.capability[1]}"
    needed, limit = shared_bytes(config), gpu.sm.shared_bytes_per_block
    if needed > limit:
        return f"shared-memory: it needs {needed:,} bytes, and a block on {gpu.name} can have {limit:,}"
    return None


def certain_spill(config: FlashForwardKernelConfig) -> str | None:
    if pinned_registers(config) + OTHER_REGISTERS > MAX_REGISTERS_PER_THREAD:
        return f"registers: its accumulators and Q alone take {pinned_registers(config)} a thread, so it would spill"
    return None
