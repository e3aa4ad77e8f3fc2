"""Chooses the kernel for a call of `attention`, and remembers the choice with everything prepared for its launch."""

from collections.abc import Callable

import torch

from tilewright.ops.attention import problem
from tilewright.ops.attention.cached import launcher as cached
from tilewright.ops.attention.hopper import launcher as hopper
from tilewright.ops.attention.hopper.config import HopperAttentionConfig
from tilewright.runtime import tensor_map

Plan = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], list[torch.Tensor]]
MOST_PLANS = 1024
_plans: dict[tuple[object, ...], Plan] = {}


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float | None,
    left: int | None,
    right: int | None,
    return_lse: bool,
    config: list[int] | None,
) -> list[torch.Tensor]:
    misaligned = (q.data_ptr() | k.data_ptr() | v.data_ptr()) % tensor_map.ALIGNMENT
    key = (
        (q.shape, q.stride(), q.dtype, q.get_device()),
        (k.shape, k.stride(), k.dtype, k.get_device()),
        (v.shape, v.stride(), v.dtype, v.get_device()),
        (misaligned, scale, left, right, return_lse, config and tuple(config)),
    )
    plan = _plans.get(key)
    if plan is None:
        plan = _choose(q, k, v, scale, left, right, return_lse, config)
        if len(_plans) >= MOST_PLANS:
            _plans.clear()
        _plans[key] = plan
    return plan(q, k, v)


def _choose(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float | None,
    left: int | None,
    right: int | None,
    return_lse: bool,
    config: list[int] | None,
) -> Plan:
    problem.check_tensors(q, k, v)
    scale = problem.scale_or_default(scale, q)
    if q.is_cuda and q.numel() and k.numel():
        refusal = hopper.refusal(q, v, scale, left, right)
        fits_tma = all(map(tensor_map.can_describe, (q, k, v)))
        if config is not None:
            if refusal:
                raise ValueError(f"config pins the Hopper kernel, which {refusal}")
            pinned = HopperAttentionConfig(block_m=config[0], block_n=config[1], stages=config[2])
            if fits_tma:
                return hopper.Plan(q, k, v, scale, right == 0, return_lse, pinned)
            return lambda q, k, v: attention(
                _for_tma(q), _for_tma(k), _for_tma(v), scale, left, right, return_lse, config
            )
        if not refusal and fits_tma:
            return hopper.Plan(q, k, v, scale, right == 0, return_lse, None)
    return lambda q, k, v: cached.launch(q, k, v, None, None, scale, left, right, return_lse)


def _for_tma(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor_map.can_describe(tensor) else tensor.clone(memory_format=torch.contiguous_format)
