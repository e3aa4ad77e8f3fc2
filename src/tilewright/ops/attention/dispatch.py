"""Chooses the kernel and config for a call of `attention`, and remembers them with all that their launch needs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tilewright.ops.attention import pinning, plan, problem
from tilewright.ops.attention.cached import launcher as cached
from tilewright.ops.attention.hopper import config as hopper_configs
from tilewright.ops.attention.hopper import launcher as hopper
from tilewright.ops.attention.hopper.config import HopperAttentionConfig
from tilewright.ops.attention.mma import launcher as mma
from tilewright.ops.attention.mma.config import FlashForwardKernelConfig, d_head_for, grid
from tilewright.ops.attention.mma.verdict import judge
from tilewright.ops.attention.plan import Call
from tilewright.runtime import tensor_map
from tilewright.runtime.compiler import INCLUDE_DIR
from tilewright.runtime.descriptor import ALIGNMENT
from tilewright.runtime.device import gpu_of
from tilewright.runtime.reservation import reserved_sms
from tilewright.runtime.tuning.tunable import Bucket, Config, Tunable, rounded

Launcher = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], list[torch.Tensor]]
MOST_PLANS = 1024


class Attention(Tunable):
    def __init__(self) -> None:
        here = Path(__file__).parent
        sources = [*here.rglob("*.cu*"), *INCLUDE_DIR.rglob("*.cuh"), cached.SOURCE]
        super().__init__("attention", _describe, sorted(sources))
        self._plans: dict[tuple[object, ...], Launcher] = {}

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *options: Any) -> list[torch.Tensor]:
        """`options` are the rest of the operator's arguments, the pinned config last."""
        key = (
            (q.shape, q.stride(), q.dtype, q.get_device()),
            (k.shape, k.stride(), k.dtype, k.get_device()),
            (v.shape, v.stride(), v.dtype, v.get_device()),
            (q.data_ptr() | k.data_ptr() | v.data_ptr()) % ALIGNMENT,
            options if options[-1] is None else (*options[:-1], *options[-1]),
            reserved_sms(),
        )
        launcher = self._plans.get(key)
        if launcher is None:
            call = _describe(q, k, v, *options)
            launcher = self.choose_launcher(call, options[-1])
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            self._plans[key] = launcher
        return launcher(q, k, v)

    def choose_launcher(self, call: Call, pinned: list[int] | None) -> Launcher:
        if pinned is None or not _has_work_for_a_gpu(call):
            return _launcher(call, self.choose(call))
        config = pinning.decode(pinned)
        is_hopper = isinstance(config, HopperAttentionConfig)
        if reason := plan.refusal(call) or (hopper.refusal(call) if is_hopper else None):
            raise ValueError(f"config pins the {'Hopper' if is_hopper else 'mma'} kernel, which {reason}")
        if all(map(tensor_map.can_describe, call[:3])):
            return _launcher(call, config)
        options = (*call[3:], pinned)
        return lambda q, k, v: self(_aligned(q), _aligned(k), _aligned(v), *options)

    def forget(self) -> None:
        super().forget()
        self._plans.clear()

    def bucket(self, call: Call) -> Bucket:
        batch, queries, heads, dim = call.q.shape
        _, keys, kv_heads, v_dim = call.v.shape
        return {
            "kernels": _best_kernel(call),
            "dtype": str(call.q.dtype),
            "dim": dim,
            "v_dim": v_dim,
            "causal": call.causal,
            "windowed": call.left is not None,
            "batch_heads": rounded(batch * heads),
            "group": heads // kv_heads,
            "queries": rounded(queries),
            "keys": rounded(keys),
        }

    def default(self, call: Call) -> Config:
        match _best_kernel(call):
            case "hopper":
                return hopper.default_config(call)
            case "mma":
                return mma.default_config(call)
        return cached.launch.default(_as_cached(call))

    def candidates(self, call: Call) -> list[Config]:
        best = _best_kernel(call)
        if best == "general":
            return cached.launch.candidates(_as_cached(call))
        return [*(hopper_configs.ALL if best == "hopper" else ()), *grid((call.q.dtype,), d_head_for(call.dim))]

    def pruned(self, call: Call, config: Config) -> str | None:
        if isinstance(config, HopperAttentionConfig):
            return hopper_configs.misfit(config, hopper.padded_dim(call))
        if not isinstance(config, FlashForwardKernelConfig):
            return cached.launch.pruned(_as_cached(call), config)
        verdict = judge(config, gpu_of(call.q.device))
        return None if verdict.kind == "kept" else f"{verdict.rule}: {verdict.reason}"

    def run(self, call: Call, config: Config) -> list[torch.Tensor]:
        return _launcher(call, config)(call.q, call.k, call.v)


def _describe(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None, *options: Any) -> Call:
    problem.check_tensors(q, k, v)
    left, right, return_lse, _ = options
    return Call(q, k, v, problem.scale_or_default(scale, q), left, right, return_lse)


def _has_work_for_a_gpu(call: Call) -> bool:
    return call.q.is_cuda and call.q.numel() > 0 and call.k.numel() > 0


def _best_kernel(call: Call) -> str:
    """Each of "hopper", "mma" and "general" takes all that the one before it does."""
    if not _has_work_for_a_gpu(call) or plan.refusal(call) or not all(map(tensor_map.can_describe, call[:3])):
        return "general"
    return "mma" if hopper.refusal(call) else "hopper"


def _launcher(call: Call, config: Config) -> Launcher:
    if isinstance(config, HopperAttentionConfig):
        return hopper.plan(call, config)
    if isinstance(config, FlashForwardKernelConfig):
        return mma.plan(call, config)
    options = call[3:]  # not the call itself, whose tensors a remembered plan must not keep alive
    return lambda q, k, v: cached.launch.run(cached.Call(q, k, v, None, None, *options), config)


def _as_cached(call: Call) -> cached.Call:
    return cached.Call(call.q, call.k, call.v, None, None, *call[3:])


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Both CUDA kernels read 16 bytes at a time, under TMA's rules."""
    return tensor if tensor_map.can_describe(tensor) else tensor.clone(memory_format=torch.contiguous_format)


attention = Attention()
