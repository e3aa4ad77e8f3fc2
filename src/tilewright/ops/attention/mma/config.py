import itertools
from dataclasses import dataclass

import torch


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


DTYPES = (torch.float16, torch.bfloat16)
D_HEADS = range(32, 257, 16)


def d_head_for(dim: int) -> int:
    """The head size that holds this dim, with zeros after it."""
    return min(size for size in D_HEADS if size >= dim)


def grid(dtypes: tuple[torch.dtype, ...] = DTYPES, d_head: int = 128) -> list[FlashForwardKernelConfig]:
    """What the tuner starts from, before any rule."""
    tiles, either, on = (0, 2), (False, True), (True,)
    axes = (dtypes, (d_head,), (64, 128), (32, 64), (4, 8), on, on, on, tiles, tiles, tiles, either, either)
    return list(itertools.starmap(FlashForwardKernelConfig, itertools.product(*axes)))
