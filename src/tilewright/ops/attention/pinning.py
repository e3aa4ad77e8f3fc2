"""Carries a `config=` through the operator, whose schema has room only for integers."""

from dataclasses import fields

import torch

from tilewright.ops.attention.hopper.config import HopperAttentionConfig
from tilewright.ops.attention.mma import rules
from tilewright.ops.attention.mma.config import DTYPES, FlashForwardKernelConfig, d_head_for

Config = HopperAttentionConfig | FlashForwardKernelConfig
_FLASH_FIELDS = [(field.name, field.type) for field in fields(FlashForwardKernelConfig)][1:]


def encode(config: Config, q: torch.Tensor, v: torch.Tensor) -> list[int]:
    """Refuses a config that could not serve these tensors on any card."""
    if isinstance(config, HopperAttentionConfig):
        return [config.block_m, config.block_n, config.stages]
    if not isinstance(config, FlashForwardKernelConfig):
        kind = type(config).__name__
        raise TypeError(f"config must be a HopperAttentionConfig or a FlashForwardKernelConfig, not {kind}")
    rules.require_legal(config)
    if config.dtype != q.dtype:
        raise ValueError(f"config has dtype {config.dtype}; it must be q's, {q.dtype}")
    d_head = d_head_for(max(q.shape[3], v.shape[3]))
    if config.d_head != d_head:
        raise ValueError(f"config has d_head {config.d_head}; for these tensors it must be {d_head}")
    return [DTYPES.index(config.dtype), *(int(getattr(config, name)) for name, _ in _FLASH_FIELDS)]


def decode(values: list[int]) -> Config:
    if len(values) == len(fields(HopperAttentionConfig)):
        return HopperAttentionConfig(block_m=values[0], block_n=values[1], stages=values[2])
    rest = [kind(value) for (_, kind), value in zip(_FLASH_FIELDS, values[1:], strict=True)]  # type: ignore[operator]
    return FlashForwardKernelConfig(DTYPES[values[0]], *rest)
