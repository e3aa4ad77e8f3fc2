"""The tiles of the general backward pass."""

from typing import NamedTuple

import torch

from tilewright.hardware.gpus import Gpu
from tilewright.ops.attention.call import Call


class Tiles(NamedTuple):
    rows: int  # that a program owns: queries for dq, keys for dk and dv
    step: int  # how many of the other kind it takes at a time
    warps: int
    stages: int


class BackwardConfig(NamedTuple):
    queries: Tiles
    keys: Tiles


# Each by the largest dim that it serves.
HOPPER = {
    64: BackwardConfig(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 3)),
    128: BackwardConfig(Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 3)),
    256: BackwardConfig(Tiles(64, 32, 4, 2), Tiles(32, 32, 8, 2)),
}
OTHER_CARDS = {
    64: BackwardConfig(Tiles(64, 64, 4, 3), Tiles(64, 64, 4, 2)),
    128: BackwardConfig(Tiles(64, 32, 4, 3), Tiles(64, 32, 4, 2)),
    256: BackwardConfig(Tiles(32, 32, 4, 2), Tiles(32, 32, 8, 2)),
}
FLOAT32 = {
    64: BackwardConfig(Tiles(16, 32, 4, 2), Tiles(16, 32, 4, 2)),
    256: BackwardConfig(Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1)),
}
STEP_WITH_OPTIONS = 32  # they take registers, and a mask shared memory too


def default_config(call: Call, gpu: Gpu) -> BackwardConfig:
    table = FLOAT32 if call.q.dtype == torch.float32 else HOPPER if gpu.is_hopper else OTHER_CARDS
    config = next(config for dim, config in table.items() if call.dim <= dim)
    if call.mask is None and call.alibi_slopes is None and call.softcap is None and not call.dropout:
        return config
    return BackwardConfig(*(tiles._replace(step=min(tiles.step, STEP_WITH_OPTIONS)) for tiles in config))
