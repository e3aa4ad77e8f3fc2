"""What a config of the `mma` kernel takes from an SM, known without compiling it."""

from dataclasses import dataclass

from tilewright import planner
from tilewright.hardware.gpus import MAX_REGISTERS_PER_THREAD, WARP_SIZE, Gpu
from tilewright.ops.attention.mma.config import FlashForwardKernelConfig as Config

OTHER_REGISTERS = 32  # addresses, counters and the softmax's state


@dataclass(frozen=True)
class Fragments:
    """The 8 x 8 fragments of one matrix that a warp holds at a time."""

    rows: int
    columns: int
    registers_each: int  # in every thread: one for halves, two for float32

    @property
    def registers(self) -> int:
        return self.rows * self.columns * self.registers_each


def fragments(config: Config) -> dict[str, Fragments]:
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


def pinned_registers(config: Config) -> int:
    """What no schedule can do without: the accumulators, and Q if it stays."""
    held = fragments(config)
    return held["O"].registers + held["S"].registers + (0 if config.Q_mma_load_K_tiles else held["Q"].registers)


def estimated_registers(config: Config) -> int:
    """As the source is written. The assembler moves loads to save registers or hide latency, so it may differ."""
    held = {name: part.registers for name, part in fragments(config).items()}
    during_qk = held["Q"] + held["K"] + held["S"]
    during_pv = held["P"] + held["V"] + (0 if config.Q_mma_load_K_tiles else held["Q"])
    return min(held["O"] + max(during_qk, during_pv) + OTHER_REGISTERS, MAX_REGISTERS_PER_THREAD)


def shared_bytes(config: Config) -> int:
    """The size of `SharedMemory` in layout.cuh, which asserts it."""
    return (config.B_r + 2 * config.B_c) * config.d_head * 2


def threads(config: Config) -> int:
    return config.n_warps * WARP_SIZE


def occupancy(config: Config, gpu: Gpu, registers: int | None = None) -> planner.Occupancy:
    registers = registers or estimated_registers(config)
    return planner.occupancy(gpu, threads=threads(config), registers=registers, shared_bytes=shared_bytes(config))


def misfit(config: Config, gpu: Gpu) -> str | None:
    """Why a legal config cannot launch on this card, if it cannot."""
    if gpu.capability < (8, 0):
        return f"capability: mma.sync.m16n8k16 needs 8.0, and {gpu.name} has {gpu.capability[0]}.{gpu.capability[1]}"
    needed, limit = shared_bytes(config), gpu.sm.shared_bytes_per_block
    if needed > limit:
        return f"shared-memory: it needs {needed:,} bytes, and a block on {gpu.name} can have {limit:,}"
    return None


def certain_spill(config: Config) -> str | None:
    if pinned_registers(config) + OTHER_REGISTERS > MAX_REGISTERS_PER_THREAD:
        return f"registers: its accumulators and Q alone take {pinned_registers(config)} a thread, so it would spill"
    return None
