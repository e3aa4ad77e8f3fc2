"""Chooses what serves a call: one of three forward kernels, the backward kernels, or for float64 the reference."""

from typing import Any

import torch

from tilewright import planner
from tilewright.ops.deformable import cuda, kernel, reference
from tilewright.ops.deformable.api import checked_call
from tilewright.ops.deformable.budget import COMMON_SHAPES, DeformableTmaConfig
from tilewright.ops.deformable.cuda import ResidentConfig
from tilewright.ops.deformable.kernel import DirectConfig
from tilewright.ops.deformable.reference import DeformableCall
from tilewright.runtime.device import gpu_of
from tilewright.runtime.kernel import LARGEST_GRID
from tilewright.runtime.prepared import Launcher, Prepared, PreparedTunable
from tilewright.runtime.tuning.tunable import Bucket, Explanation, rounded

Config = DirectConfig | ResidentConfig | DeformableTmaConfig


class Forward(PreparedTunable):
    def bucket(self, call: DeformableCall) -> Bucket:
        batch, pixels, heads, channels = call.value.shape
        _, queries, _, levels, points = call.weights.shape
        sizes = {"batch": rounded(batch), "pixels": rounded(pixels), "queries": rounded(queries)}
        layout = {"heads": heads, "channels": channels, "levels": levels, "points": points}
        return {"dtype": str(call.value.dtype), "tma": not cuda.refusal(call), **layout, **sizes}

    def default(self, call: DeformableCall) -> Config:
        """Never the TMA kernel, which lost on every shape measured."""
        as_it_lies = call.sum_dtype == torch.float32 and not call.is_empty and call.value.is_contiguous()
        resident = cuda.resident_configs(call) if as_it_lies and gpu_of(call.value.device).is_hopper else []
        return resident[0] if resident and cuda.resident_run(call) >= cuda.SHORTEST_RUN else kernel.default_config(call)

    def candidates(self, call: DeformableCall) -> list[Config]:
        if call.sum_dtype == torch.float64:
            raise ValueError("plain PyTorch serves float64, so there is nothing to tune")
        through_tma = [] if cuda.refusal(call) else [DeformableTmaConfig(*shape) for shape in COMMON_SHAPES]
        return [*kernel.candidates(call), *cuda.resident_configs(call), *through_tma]

    def pruned(self, call: DeformableCall, config: Config) -> str | None:
        if not isinstance(config, DeformableTmaConfig):
            return None
        needed = cuda.staging(call, config).footprint.shared_bytes
        fit = planner.shared_memory(gpu_of(call.value.device), shared_bytes=needed)
        return None if fit.fits else f"shared-memory: {fit}"

    def choose(self, call: DeformableCall) -> Config:
        if call.sum_dtype == torch.float64:
            return self.default(call)
        if call.pinned is None or not call.value.is_cuda or call.is_empty:
            return super().choose(call)
        if reason := cuda.refusal(call):
            raise ValueError(f"config pins the TMA kernel, which {reason}")
        return DeformableTmaConfig(*call.pinned)

    def explain(self, call: DeformableCall) -> Explanation:
        if call.sum_dtype == torch.float64:
            return Explanation("reference", None, ("no kernel takes float64, so plain PyTorch serves it",))
        config = self.choose(call)
        if not isinstance(config, DeformableTmaConfig):
            name = "direct" if isinstance(config, DirectConfig) else "resident"
            refused = [f"the TMA kernel {reason}"] if (reason := cuda.refusal(call)) else []
            return Explanation(name, config, (*refused, self.origin(call)))
        return Explanation("tma", config, (self.origin(call) if call.pinned is None else "config pins it",))

    def prepare(self, call: DeformableCall, config: Config) -> Launcher:
        if call.sum_dtype == torch.float64:
            return reference.forward
        if call.is_empty:
            return lambda *arguments: DeformableCall(*arguments).empty_output().zero_()
        if isinstance(config, DirectConfig):
            return kernel.prepare_forward(call, config)
        if isinstance(config, ResidentConfig):
            return cuda.prepare_resident(call, config, kernel.BAD_SHAPES.flag(call.value.device))
        return lambda *arguments: cuda.staged_forward(DeformableCall(*arguments), config)


def _prepare_point_gradients(out_gradient: torch.Tensor, *arguments: Any) -> Launcher:
    call = DeformableCall(*arguments)
    if call.is_empty:
        return lambda _, *arguments: [x.zero_() for x in DeformableCall(*arguments).empty_point_gradients()]
    if call.sum_dtype == torch.float64:
        return reference.point_gradients
    return kernel.prepare_point_gradients(out_gradient, call)


def _prepare_value_gradient(_: torch.Tensor, *arguments: Any) -> Launcher:
    call = DeformableCall(*arguments)
    if call.is_empty:
        return lambda _, value, *__: value.new_zeros(value.shape)
    if call.sum_dtype == torch.float64:
        return reference.value_gradient
    return cuda.prepare_value_gradient(call) if len(call.value) <= LARGEST_GRID[2] else _value_gradient_in_parts


def _value_gradient_in_parts(*arguments: Any) -> torch.Tensor:
    """For more images than a grid is deep."""
    parts = zip(*(tensor.split(LARGEST_GRID[2]) for tensor in arguments[:4]), strict=True)
    return torch.cat([value_gradient(*part, *arguments[4:]) for part in parts])


forward = Forward("deformable_attention", checked_call)
point_gradients = Prepared(_prepare_point_gradients)
value_gradient = Prepared(_prepare_value_gradient)
