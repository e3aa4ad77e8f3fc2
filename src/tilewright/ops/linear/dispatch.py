"""Which kernel a projection takes on a GPU: the GEMV, or cuBLAS."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilewright.ops.linear import gemv_kernel, rotation_kernel
from tilewright.ops.linear.api import check
from tilewright.ops.linear.epilogue import Epilogue, Norm, Residual, Rotation, SwiGlu
from tilewright.ops.linear.gemv_kernel import Gemv
from tilewright.ops.linear.reference import torch_linear
from tilewright.ops.linear.weight import Weight
from tilewright.ops.norm.api import RMS_NORM
from tilewright.ops.swiglu.api import SWIGLU
from tilewright.runtime.prepared import Launcher, PreparedTunable
from tilewright.runtime.tuning.tunable import Bucket, rounded

MOST_TOKENS = 2  # with more, the GEMV's multiplications outlast its reads and cuBLAS is faster
WARP_STEP = 256  # 16 bytes of halves for each lane
LARGEST_STEP_BYTES = 4096
MOST_STEPS = 64  # they are unrolled


class LinearCall(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None

    @property
    def tokens(self) -> int:
        return self.x.shape[:-1].numel()

    @property
    def suits_gemv(self) -> bool:
        return 0 < self.tokens <= MOST_TOKENS and self.weight.numel() > 0 and self.weight.stride(1) == 1


@dataclass(frozen=True)
class Cublas:
    pass


class Linear(PreparedTunable):
    def bucket(self, call: LinearCall) -> Bucket:
        features, width = call.weight.shape
        sizes = {"tokens": rounded(call.tokens), "features": rounded(features), "width": rounded(width)}
        return {"dtype": str(call.x.dtype), "gemv": call.suits_gemv, **sizes}

    def default(self, call: LinearCall) -> Gemv | Cublas:
        if not call.suits_gemv:
            return Cublas()
        width, largest_step = call.weight.shape[1], LARGEST_STEP_BYTES // call.weight.element_size()
        step = min(max(rounded(width), WARP_STEP), largest_step // call.tokens)
        if width > MOST_STEPS * step:
            return Cublas()
        # Short rows go more to a program, to spread the cost of its start and of its last sums.
        features = 2 if width > largest_step else 4 if width > WARP_STEP else 16
        return Gemv(features, step, warps=min(step // WARP_STEP, 4))

    def candidates(self, call: LinearCall) -> list[Gemv | Cublas]:
        shapes = itertools.product((2, 4, 8), (1, 2), (1, 2, 4, 8)) if call.suits_gemv else ()
        return [Cublas(), *(Gemv(features, loads * warps * WARP_STEP, warps) for features, loads, warps in shapes)]

    def pruned(self, call: LinearCall, config: Gemv | Cublas) -> str | None:
        if isinstance(config, Gemv) and config.step > max(rounded(call.weight.shape[1]), WARP_STEP):
            return "idle-lanes: the step is wider than the weight"
        if isinstance(config, Gemv) and call.weight.shape[1] > MOST_STEPS * config.step:
            return f"steps: it would unroll more than {MOST_STEPS}"
        return None

    def prepare(self, call: LinearCall, config: Gemv | Cublas) -> Launcher:
        if isinstance(config, Gemv):
            return gemv_kernel.prepare(config, call.x, Weight(call.weight, call.bias))
        return _cublas


def _cublas(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    with torch._C._DisableAutocast():  # as the GEMV ignores it
        return torch_linear(x, weight, bias)


def _describe(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> LinearCall:
    check(x, weight, bias)
    return LinearCall(x, weight, bias)


launch = Linear("linear", _describe)


def fused_linear(
    x: torch.Tensor, weight: Weight, *, norm: Norm | None = None, then: Epilogue | None = None
) -> torch.Tensor:
    call = LinearCall(x, weight.data, weight.bias)
    if call.suits_gemv and isinstance(config := launch.choose(call), Gemv):
        if isinstance(then, Rotation) and then.head_norms:  # a program of the GEMV has too little of a head
            return rotation_kernel.launch(gemv_kernel.launch(config, x, weight, norm=norm, settled=True), then)
        return gemv_kernel.launch(config, x, weight, norm=norm, then=then, settled=True)

    if norm is not None:
        (x,) = RMS_NORM.implementation(x)(x, norm.weight, norm.eps, None)
    if isinstance(then, Residual) and weight.bias is None:
        return then.residual.addmm_(x, weight.data.T)
    out = torch_linear(x, weight.data, weight.bias)
    match then:
        case Residual(residual):
            return residual.add_(out)
        case SwiGlu():
            gate, up = out.chunk(2, -1)
            return SWIGLU.implementation(x)(gate, up)
        case Rotation():
            return rotation_kernel.launch(out, then)
    return out
