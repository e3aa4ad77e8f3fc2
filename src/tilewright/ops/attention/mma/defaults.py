"""The configs that the `mma` kernel prefers when none is pinned or tuned."""

import torch

from tilewright import planner
from tilewright.hardware.gpus import Gpu
from tilewright.ops.attention.mma import footprint
from tilewright.ops.attention.mma.config import FlashForwardKernelConfig as Config

ENOUGH_WARPS = 8  # two to a scheduler, so that one's softmax falls under the other's products
# (B_r, B_c, n_warps, Q's tile count), by how little they read from shared memory for each product.
SHAPES = ((128, 64, 4, 2), (128, 32, 4, 2), (64, 64, 4, 0), (64, 32, 4, 2), (128, 32, 8, 2))


def ranked_configs(gpu: Gpu, dtype: torch.dtype, d_head: int, batch_heads: int, queries: int) -> tuple[Config, ...]:
    """In the order of `SHAPES`, except that those which leave the card short of warps fall behind."""

    def busy_warps(config: Config) -> float:
        resident = footprint.occupancy(config, gpu)
        tiles = -(-queries // config.B_r)
        grid = planner.waves(gpu, blocks=batch_heads * tiles, blocks_per_sm=resident.blocks_per_sm)
        warps = min(resident.warps_per_sm * (grid.efficiency if grid.count == 1 else 1), ENOUGH_WARPS)
        return warps / 2 if 2 * queries <= config.B_r and config.B_r > 64 else warps

    configs = [
        Config(dtype, d_head, b_r, b_c, warps, True, True, True, q_tiles, 2, 2, double_buffer, True)
        for b_r, b_c, warps, q_tiles in SHAPES
        for double_buffer in (False, True)
    ]
    usable = (config for config in configs if not footprint.misfit(config, gpu) and not footprint.certain_spill(config))
    return tuple(sorted(usable, key=busy_warps, reverse=True) or configs)  # on a card too old, the verdict says so
