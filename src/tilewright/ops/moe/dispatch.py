"""Which kernels experts take on a GPU: GEMVs for one token, or else GEMMs over blocks of pairs."""

import itertools
from dataclasses import dataclass

import torch

from tilewright.hardware.gpus import KB
from tilewright.ops.linear.dispatch import LARGEST_STEP_BYTES, MOST_STEPS, WARP_STEP
from tilewright.ops.linear.epilogue import Norm, SwiGlu
from tilewright.ops.linear.hopper import gemm as hopper
from tilewright.ops.linear.weight import Weight
from tilewright.ops.moe.api import describe
from tilewright.ops.moe.gemm_kernel import ExpertGemm, combine
from tilewright.ops.moe.gemv_kernel import ExpertGemv
from tilewright.ops.moe.mixture import Addends, MixCall, Mixture, Stack
from tilewright.ops.moe.routing_kernel import Blocks, group, route, unfilled_choices
from tilewright.ops.norm.api import RMS_NORM
from tilewright.runtime.device import gpu_of
from tilewright.runtime.tuning.tunable import Bucket, Tunable, rounded

MOST_GEMV_CHOICES = 16


@dataclass(frozen=True)
class HopperExperts:
    """The Hopper kernels, whose batch is a block. Its size settles which of the three runs."""

    block: int

    @property
    def unit(self) -> int:
        """It multiplies a block's pairs in multiples of this."""
        return min(self.block, hopper.LARGEST_SMALL_BLOCK)

    def project(
        self, x: torch.Tensor, stack: Stack, blocks: Blocks, then: SwiGlu | None = None, norm: Norm | None = None
    ) -> torch.Tensor:
        # `down` follows `gate_up`, which has waited for everything before it.
        call = hopper.GemmCall.of(x, Weight(*stack), norm=norm, then=then, settled=then is None)
        listing = {f"block_{name}": value for name, value in blocks._asdict().items()}
        return hopper.run(call._replace(block_size=self.block, **listing))


Config = ExpertGemv | ExpertGemm | HopperExperts


class Moe(Tunable):
    def bucket(self, call: MixCall) -> Bucket:
        count, hidden, inner = call.down.matrices.shape
        sizes = {
            "tokens": len(call.x),
            "top_k": call.experts.shape[1],
            "experts": count,
            "hidden": hidden,
            "inner": inner,
        }
        formats = {name: _format(getattr(call, name)) for name in ("gate_up", "down")}
        able = {"dtype": str(call.x.dtype), "hopper": _suits_hopper(call), "gemv": _suits_hopper_gemv(call)}
        return able | formats | {name: rounded(size) for name, size in sizes.items()}

    def default(self, call: MixCall) -> Config:
        x, count = call.x, call.down.matrices.shape[0]
        if gemv := _default_gemv(call):
            return gemv
        # Twice an expert's mean share, so that few need a second block, and with it a second read.
        block = rounded(min(len(x), max(2 * call.experts.numel() // count, 16), 128))
        if _suits_hopper(call):
            return HopperExperts(next(size for size in _hopper_blocks(call) if size >= block))
        if block <= 32 or x.itemsize == 4:
            return ExpertGemm(min(max(block, 16), 32), 64, 256 // x.itemsize, 4, 3)
        if _is_plain(call) and gpu_of(x.device).sm.shared_bytes_per_block > 200 * KB:
            return ExpertGemm(block, 256, 64, 8, 4)
        return ExpertGemm(block, 128, 64, block // 16, 3)

    def candidates(self, call: MixCall) -> list[Config]:
        most = max(rounded(len(call.x)), 16)
        shapes = itertools.product((16, 32, 64, 128), (64, 128, 256), (64, 128), (4, 8), (3, 4))
        configs: list[Config] = [
            ExpertGemm(block, features, step, warps, stages)
            for block, features, step, warps, stages in shapes
            if block <= most and (warps == 8) == (block * features >= 128 * 128)
        ]
        return configs + [HopperExperts(block) for block in _hopper_blocks(call) if _suits_hopper(call)]

    def pruned(self, call: MixCall, config: Config) -> str | None:
        if isinstance(config, ExpertGemm):
            stage_bytes = call.x.itemsize * config.step * (config.block + config.features)
            if config.stages * stage_bytes > gpu_of(call.x.device).sm.shared_bytes_per_block:
                return "shared-memory: its stages do not fit"
        return None

    def run(self, call: MixCall, config: Config) -> torch.Tensor:
        if not (call.experts.numel() and call.x.numel()):
            return call.x.new_zeros(call.x.shape)
        return _mix(call, config, None, Addends(), trusted=False)


launch = Moe("moe", describe)


def _format(stack: Stack) -> str:
    return "plain" if isinstance(stack.matrices, torch.Tensor) else stack.matrices.format


def _is_plain(call: MixCall) -> bool:
    return _format(call.gate_up) == _format(call.down) == "plain"


def _hopper_blocks(call: MixCall) -> tuple[int, ...]:
    """The last is as large as shared memory allows."""
    blocks = 8, 16, hopper.LARGEST_SMALL_BLOCK, 288 if _is_plain(call) else 256
    return (1, *blocks) if _suits_hopper_gemv(call) else blocks


def _suits_hopper(call: MixCall) -> bool:
    """Its rows are copied in runs of 8 columns. x stands in for the rows that `down` takes."""
    calls = (hopper.GemmCall.of(call.x[:2], Weight(*stack)) for stack in (call.gate_up, call.down))
    return all(width % 8 == 0 for width in call.down.matrices.shape[1:]) and not any(map(hopper.refusal, calls))


def _suits_hopper_gemv(call: MixCall) -> bool:
    calls = (hopper.GemmCall.of(call.x, Weight(*stack)) for stack in (call.gate_up, call.down))
    return len(call.x) == 1 and all(each.suits_gemv for each in calls)


def _default_gemv(call: MixCall) -> ExpertGemv | None:
    (tokens, top_k), (_, hidden, inner) = call.experts.shape, call.down.matrices.shape
    largest = LARGEST_STEP_BYTES // call.x.itemsize
    step, down_step = (
        min(max(rounded(width), WARP_STEP), most)
        for width, most in ((hidden, largest), (inner, max(largest // rounded(top_k), WARP_STEP)))
    )
    if tokens != 1 or top_k > MOST_GEMV_CHOICES or not _is_plain(call):
        return None
    return ExpertGemv(step, down_step) if hidden <= MOST_STEPS * step and 0 < inner <= MOST_STEPS * down_step else None


def route_and_mix(
    x: torch.Tensor,
    mixture: Mixture,
    logits: torch.Tensor,
    norm: Norm | None,
    addends: Addends,
    slots: torch.Tensor | None,
) -> torch.Tensor:
    routing = mixture.routing
    experts, weights = unfilled_choices(logits, routing.top_k)
    call = MixCall(x, *mixture.stacks, mixture.activation, experts, weights, slots)
    config = launch.choose(call)
    if isinstance(config, ExpertGemv) and mixture.is_top_of_softmax:
        return config.mix(call, norm, addends, logits, routing)
    experts, weights = route(logits, routing, mixture.selection_bias, mixture.expert_scales)
    return _mix(call._replace(experts=experts, weights=weights), config, norm, addends, trusted=True)


def _mix(call: MixCall, config: Config, norm: Norm | None, addends: Addends, *, trusted: bool) -> torch.Tensor:
    x, experts = call.x, call.experts
    if isinstance(config, ExpertGemv):
        return config.mix(call, norm, addends)
    alone = trusted and len(x) == 1  # its experts are distinct and in range, so there is nothing to group or check
    fused = {}
    if norm is not None and alone and isinstance(config, HopperExperts) and hopper.HopperGemm.fuses_norm(x, norm):
        fused["norm"] = norm
    elif norm is not None:
        x = RMS_NORM.implementation(x)(x, norm.weight, norm.eps, None)[0]
    blocks = Blocks(experts.numel(), experts[0]) if alone else group(call, size=config.block, unit=config.unit)
    inner = config.project(x, call.gate_up, blocks, call.activation, **fused)
    return combine(config.project(inner, call.down, blocks), call, addends)
