"""The configs that the `mma` kernel prefers when none is pinned or tuned."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from tilewright import planner
from tilewright.hardware.gpus import Gpu
from tilewright.ops.attention.mma import footprint
from tilewright.ops.attention.mma.config import FlashForwardKernelConfig as Config
from tilewright.ops.attention.mma.verdict import judge

ENOUGH_WARPS = 8  # two to a scheduler, so that one's softmax falls under the other's products
# (B_r, B_c, n_warps, Q's tile count), by how little they read from shared memory for each product.
SHAPES = ((128, 64, 4, 2), (128, 32, 4, 2), (64, 64, 4, 0), (64, 32, 4, 2), (128, 32, 8, 2))


def ranked_configs(
    gpu: Gpu, dtype: torch.dtype, d_head: int, batch_heads: int, queries: int, reserved_sms: int = 0
) -> tuple[Config, ...]:
    """In the order of `SHAPES`, except that those which leave the card short of warps fall behind."""

    def busy_warps(config: Config) -> float:
        resident = footprint.occupancy(config, gpu)
        tiles = -(-queries // config.B_r)
        grid = planner.waves(
            gpu, blocks=batch_heads * tiles, blocks_per_sm=resident.blocks_per_sm, reserved_sms=reserved_sms
        )
        warps = min(resident.warps_per_sm * (grid.efficiency if grid.count == 1 else 1), ENOUGH_WARPS)
        return warps / 2 if 2 * queries <= config.B_r and config.B_r > 64 else warps

    configs = [
        Config(dtype, d_head, b_r, b_c, warps, True, True, True, q_tiles, 2, 2, double_buffer, True)
        for b_r, b_c, warps, q_tiles in SHAPES
        for double_buffer in (False, True)
    ]
    usable = (config for config in configs if judge(config, gpu).kind == "kept")
    return tuple(sorted(usable, key=busy_warps, reverse=True) or configs)  # on a card too old, the verdict says so


def completed(given: Mapping[str, Any], ranked: tuple[Config, ...], gpu: Gpu, **judging: bool) -> Config:
    """The given fields with the rest from the first ranked config that goes with them, if any does."""

    def with_given(config: Config) -> Config:
        config = replace(config, **given)
        follow = {"eager_load_blocks": config.async_copy}
        counts = {"K_mma_load_K_tiles": config.Q_mma_load_K_tiles} if given.get("Q_mma_load_K_tiles") else {}
        counts |= {"Q_mma_load_K_tiles": config.K_mma_load_K_tiles} if config.Q_mma_load_K_tiles else {}
        return replace(config, **{**follow, **counts, **given})

    options = list(map(with_given, ranked))
    for kind in ("kept", "pruned"):
        for config in options:
            if judge(config, gpu, **judging).kind == kind:
                return config
    return options[0]
