"""Arithmetic on what a kernel needs and what a card has. It needs no GPU, and does not import torch.

Wherever a function takes `gpu`, that is a name from `GPUS`, "current", or a `Gpu`.
"""

from tilewright.hardware.gpus import GPUS, Gpu
from tilewright.planner.banks import BankConflicts, Swizzle, bank_conflicts
from tilewright.planner.budget import (
    LaunchBounds,
    Occupancy,
    SharedMemoryFit,
    best_block_size,
    occupancy,
    register_limit,
    shared_memory,
)
from tilewright.planner.cards import find_gpu
from tilewright.planner.grids import Roofline, Waves, persistent_grid, roofline, split_count, waves

__all__ = [
    "GPUS",
    "BankConflicts",
    "Gpu",
    "LaunchBounds",
    "Occupancy",
    "Roofline",
    "SharedMemoryFit",
    "Swizzle",
    "Waves",
    "bank_conflicts",
    "best_block_size",
    "find_gpu",
    "occupancy",
    "persistent_grid",
    "register_limit",
    "roofline",
    "shared_memory",
    "split_count",
    "waves",
]
