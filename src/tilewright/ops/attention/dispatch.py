"""Chooses the config for an attention call, and remembers it with all that its launch needs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from tilewright.ops.attention import choice, fitting, pinning, problem
from tilewright.ops.attention.call import PLAIN, Call
from tilewright.ops.attention.general import launcher as general
from tilewright.ops.attention.hopper import config as hopper_configs
from tilewright.ops.attention.hopper import launcher as hopper
from tilewright.ops.attention.hopper.config import HopperAttentionConfig
from tilewright.ops.attention.mma import launcher as mma
from tilewright.ops.attention.mma.config import FlashForwardKernelConfig, d_head_for, grid
from tilewright.ops.attention.mma.verdict import judge
from tilewright.ops.attention.variant import Variant
from tilewright.runtime.compiler import INCLUDE_DIR
from tilewright.runtime.descriptor import ALIGNMENT
from tilewright.runtime.device import gpu_of
from tilewright.runtime.explanation import Explanation
from tilewright.runtime.reservation import reserved_sms
from tilewright.runtime.tuning.tunable import Bucket, Config, Tunable, rounded

Launcher = Callable[[Sequence[Any]], list[torch.Tensor]]  # takes the fields of a `Call`
MOST_PLANS = 1024
KERNELS = {HopperAttentionConfig: hopper, FlashForwardKernelConfig: mma, general.GeneralConfig: general}


class Attention(Tunable):
    def __init__(self) -> None:
        here = Path(__file__).parent
        sources = [*here.rglob("*.cu*"), *INCLUDE_DIR.rglob("*.cuh"), *general.SOURCES]
        super().__init__("attention", lambda *fields: problem.checked(Call(*fields)), sorted(sources))
        self._plans: dict[tuple[object, ...], Launcher] = {}

    def __call__(self, *call: Any) -> list[torch.Tensor]:
        q, k, v = call[0], call[1], call[2]
        key = (
            (q.shape, q.stride(), q.dtype, q.get_device()),
            (k.shape, k.stride(), k.dtype, k.get_device()),
            (v.shape, v.stride(), v.dtype, v.get_device()),
            (q.data_ptr() | k.data_ptr() | v.data_ptr()) % ALIGNMENT,
            call[3:] if len(call) == PLAIN else tuple(map(_as_key, call[3:])),
            reserved_sms(),
        )
        launcher = self._plans.get(key)
        if launcher is None:
            described = self.describe(*call)
            launcher = self._launcher(described, self.choose(described))
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            self._plans[key] = launcher
        return launcher(call)

    def choose(self, call: Call) -> Config:
        if call.config is None or not choice.has_work_for_a_gpu(call):
            return super().choose(call)
        config = pinning.decode(call.config)
        if reason := choice.refusal(call):
            raise ValueError(f"config pins one of the CUDA kernels, which {reason}")
        if isinstance(config, HopperAttentionConfig) and (reason := hopper.refusal(call)):
            raise ValueError(f"config pins the Hopper kernel, which {reason}")
        return config

    def forget(self) -> None:
        super().forget()
        self._plans.clear()

    def bucket(self, call: Call) -> Bucket:
        variant = {
            name: value if isinstance(value, int) else str(value) for name, value in vars(Variant.of(call)).items()
        }
        return {
            "kernels": choice.best_kernel(call)[0],
            **variant,
            "batch_heads": rounded(call.sequences * call.heads),
            "group": call.group,
            "queries": rounded(call.likely_queries),
            "keys": rounded(call.likely_keys),
        }

    def default(self, call: Call) -> Config:
        best, _ = choice.best_kernel(call)
        return next(kernel.default_config(call) for kernel in KERNELS.values() if best == kernel.NAME)

    def candidates(self, call: Call) -> list[Config]:
        best, _ = choice.best_kernel(call)
        if best == "general":
            return list(general.ALL)
        return [*(hopper_configs.ALL if best == "hopper" else ()), *grid((call.q.dtype,), d_head_for(call.dim))]

    def pruned(self, call: Call, config: Config) -> str | None:
        if not isinstance(config, FlashForwardKernelConfig):
            return KERNELS[type(config)].misfit(call, config)
        verdict = judge(config, gpu_of(call.q.device))
        return None if verdict.kind == "kept" else f"{verdict.rule}: {verdict.reason}"

    def run(self, call: Call, config: Config) -> list[torch.Tensor]:
        return self._launcher(call, config)(call)

    def explain(self, call: Call) -> Explanation:
        config = self.choose(call)
        kernel = KERNELS[type(config)]
        if call.config is not None and kernel is not general:
            reasons = ["config pins it"]
        else:
            best, reason = choice.best_kernel(call)
            reasons = [reason, self.origin(call)] if best == kernel.NAME else [self.origin(call)]
        if (splits := kernel.split_count(call, config)) > 1:
            reasons.append(f"the queries alone would not fill the card, so the keys are split {splits} ways")
        if kernel is not general and (copied := fitting.copies(call)):
            reasons.append(f"it first copies {', '.join(copied)} into a form that it can read")
        return Explanation(kernel.NAME, config, tuple(reasons))

    def _launcher(self, call: Call, config: Config) -> Launcher:
        """It must not keep the call's tensors alive."""
        if isinstance(config, general.GeneralConfig):
            return lambda fields: general.run(Call(*fields), config)
        if needed := fitting.copies(call):
            pinned = pinning.encode(config, call.q, call.v)
            return lambda fields: fitting.run_on_copies(self, needed, Call(*fields)._replace(config=pinned))
        return KERNELS[type(config)].plan(call, config)


def _as_key(option: Any) -> object:
    if isinstance(option, torch.Tensor):
        return option.shape, option.stride(), option.dtype, option.data_ptr() % ALIGNMENT
    return tuple(option) if isinstance(option, list) else option


attention = Attention()
