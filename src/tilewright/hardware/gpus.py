"""The table of GPUs. A new card is one more row of `GPUS`; a new architecture, one more of `_SM_BY_CAPABILITY`."""

from dataclasses import dataclass

KB = 1024

# The same on every card.
WARP_SIZE = 32
MAX_THREADS_PER_BLOCK = 1024
MAX_REGISTERS_PER_THREAD = 255
REGISTERS_PER_SM = 65536
REGISTER_GRANULARITY = 8  # a thread's share of the 256 that a warp gets at a time
SCHEDULERS_PER_SM = 4  # each with its own quarter of the registers
STATIC_SHARED_BYTES = 48 * KB  # the most that a kernel can declare; more must be dynamic, and opted in to


@dataclass(frozen=True)
class Multiprocessor:
    """The limits of one SM, which all cards of a compute capability share."""

    max_threads: int
    max_blocks: int
    shared_bytes: int
    reserved_shared_bytes: int = KB  # the driver's own, in every block
    shared_granularity: int = 128
    barriers: int | None = None  # from Hopper on, the resident blocks share them

    @property
    def shared_bytes_per_block(self) -> int:
        """The most that one block can opt in to."""
        return self.shared_bytes - self.reserved_shared_bytes


_SM_BY_CAPABILITY = {
    (7, 0): Multiprocessor(2048, 32, 96 * KB, reserved_shared_bytes=0, shared_granularity=256),
    (7, 5): Multiprocessor(1024, 16, 64 * KB, reserved_shared_bytes=0, shared_granularity=256),
    (8, 0): Multiprocessor(2048, 32, 164 * KB),
    (8, 6): Multiprocessor(1536, 16, 100 * KB),
    (8, 7): Multiprocessor(1536, 16, 164 * KB),
    (8, 9): Multiprocessor(1536, 24, 100 * KB),
    (9, 0): Multiprocessor(2048, 32, 228 * KB, barriers=64),
    (10, 0): Multiprocessor(2048, 32, 228 * KB, barriers=64),
    (11, 0): Multiprocessor(1536, 24, 228 * KB, barriers=24),
    (12, 0): Multiprocessor(1536, 24, 100 * KB, barriers=24),
}


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    sm_count: int
    bytes_per_second: float  # memory bandwidth, by the datasheet
    tensor_flops: float | None  # dense half-precision products with float32 sums, by the datasheet

    @property
    def sm(self) -> Multiprocessor:
        """A capability newer than the table's has the limits of the nearest one below it."""
        if self.capability < min(_SM_BY_CAPABILITY):
            raise ValueError(f"{self.name} has compute capability {self.capability}; the table starts at (7, 0)")
        return _SM_BY_CAPABILITY[max(known for known in _SM_BY_CAPABILITY if known <= self.capability)]

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    @property
    def target(self) -> str:
        """What the compiler calls it. From Hopper on, a card's own instructions, such as wgmma, need the suffix."""
        return "sm_{}{}{}".format(*self.capability, "a" if self.capability >= (9, 0) else "")


GPUS = {
    "t4": Gpu("Tesla T4", (7, 5), 40, 320e9, 65e12),
    "v100": Gpu("Tesla V100-SXM2", (7, 0), 80, 900e9, 125e12),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 2039e9, 312e12),
    "rtx3090": Gpu("NVIDIA GeForce RTX 3090", (8, 6), 82, 936e9, 71e12),
    "l4": Gpu("NVIDIA L4", (8, 9), 58, 300e9, 121e12),
    "l40s": Gpu("NVIDIA L40S", (8, 9), 142, 864e9, 362e12),
    "rtx4090": Gpu("NVIDIA GeForce RTX 4090", (8, 9), 128, 1008e9, 165e12),
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 3350e9, 989e12),
    "h200": Gpu("NVIDIA H200", (9, 0), 132, 4800e9, 989e12),
    "b200": Gpu("NVIDIA B200", (10, 0), 148, 7700e9, 2250e12),
    "rtx5090": Gpu("NVIDIA GeForce RTX 5090", (12, 0), 170, 1792e9, 209e12),
}

# By the driver's whole name for a card, since a near name (L4 and L40S, or RTX 4090 and its laptop) has other rates.
TENSOR_FLOPS = {gpu.name: gpu.tensor_flops for gpu in GPUS.values()} | {
    "Tesla V100-SXM2-16GB": 125e12,
    "Tesla V100-SXM2-32GB": 125e12,
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA A100-PCIE-40GB": 312e12,
    "NVIDIA A100 80GB PCIe": 312e12,
    "NVIDIA L40": 181e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H100 NVL": 835e12,
    "NVIDIA H200 NVL": 835e12,
}
