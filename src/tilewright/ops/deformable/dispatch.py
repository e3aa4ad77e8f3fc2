"""Chooses between the two forward kernels."""

from pathlib import Path

import torch

from tilewright import planner
from tilewright.ops.deformable import direct, staged
from tilewright.ops.deformable.budget import COMMON_SHAPES, DeformableTmaConfig
from tilewright.ops.deformable.call import Call
from tilewright.ops.deformable.direct import DirectConfig
from tilewright.runtime.device import gpu_of
from tilewright.runtime.explanation import Explanation
from tilewright.runtime.tuning.tunable import Bucket, Tunable, rounded

Config = DirectConfig | DeformableTmaConfig


class Forward(Tunable):
    def bucket(self, call: Call) -> Bucket:
        batch, pixels, heads, channels = call.value.shape
        _, queries, _, levels, points = call.weights.shape
        sizes = {"batch": rounded(batch), "pixels": rounded(pixels), "queries": rounded(queries)}
        layout = {"heads": heads, "channels": channels, "levels": levels, "points": points}
        return {"dtype": str(call.value.dtype), "tma": not staged.refusal(call), **layout, **sizes}

    def default(self, call: Call) -> Config:
        return direct.default_config(call)  # faster than TMA on every shape measured

    def candidates(self, call: Call) -> list[Config]:
        through_tma = [] if staged.refusal(call) else [DeformableTmaConfig(*shape) for shape in COMMON_SHAPES]
        return [*direct.candidates(call), *through_tma]

    def pruned(self, call: Call, config: Config) -> str | None:
        if isinstance(config, DirectConfig):
            return None
        needed = staged.staging(call, config).footprint.shared_bytes
        fit = planner.shared_memory(gpu_of(call.value.device), shared_bytes=needed)
        return None if fit.fits else f"shared-memory: {fit}"

    def choose(self, call: Call) -> Config:
        if call.pinned is None or not call.value.is_cuda or call.is_empty:
            return super().choose(call)
        if reason := staged.refusal(call):
            raise ValueError(f"config pins the TMA kernel, which {reason}")
        return DeformableTmaConfig(*call.pinned)

    def explain(self, call: Call) -> Explanation:
        config = self.choose(call)
        if isinstance(config, DirectConfig):
            refused = [f"the TMA kernel {reason}"] if (reason := staged.refusal(call)) else []
            return Explanation("direct", config, (*refused, self.origin(call)))
        return Explanation("tma", config, (self.origin(call) if call.pinned is None else "config pins it",))

    def run(self, call: Call, config: Config) -> torch.Tensor:
        if call.is_empty:
            return call.empty_output().zero_()
        return direct.forward(call, config) if isinstance(config, DirectConfig) else staged.forward(call, config)


forward = Forward(
    "deformable_attention",
    Call,
    [Path(__file__).with_name(name) for name in ("kernel.py", "staged.cu", "sampling.cuh")],
)
