import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton

from tilewright.ops.linear import kernel, rotation_kernel
from tilewright.ops.linear.fusion import Epilogue, Norm, Projection, Residual, Rotation, SwiGlu
from tilewright.runtime.triton_view import rows, view
from tilewright.runtime.tuning.tunable import Bucket, Tunable, rounded

MOST_TOKENS = 2  # with more, the GEMV's multiplications outlast its reads and cuBLAS is faster
WARP_STEP = 256  # 16 bytes of halves for each lane
LARGEST_STEP_BYTES = 4096
MOST_STEPS = 64  # they are unrolled


class Call(NamedTuple):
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
class Gemv:
    features: int  # rows of the weight to a program
    step: int  # columns at a time
    warps: int


@dataclass(frozen=True)
class Cublas:
    pass


class Linear(Tunable):
    def bucket(self, call: Call) -> Bucket:
        features, width = call.weight.shape
        sizes = {"tokens": rounded(call.tokens), "features": rounded(features), "width": rounded(width)}
        return {"dtype": str(call.x.dtype), "gemv": call.suits_gemv, **sizes}

    def default(self, call: Call) -> Gemv | Cublas:
        if not call.suits_gemv:
            return Cublas()
        width, largest_step = call.weight.shape[1], LARGEST_STEP_BYTES // call.weight.element_size()
        step = min(max(rounded(width), WARP_STEP), largest_step // call.tokens)
        if width > MOST_STEPS * step:
            return Cublas()
        # Short rows go more to a program, to spread the cost of its start and of its last sums.
        features = 2 if width > largest_step else 4 if width > WARP_STEP else 16
        return Gemv(features, step, warps=min(step // WARP_STEP, 4))

    def candidates(self, call: Call) -> list[Gemv | Cublas]:
        shapes = itertools.product((2, 4, 8), (1, 2), (1, 2, 4, 8)) if call.suits_gemv else ()
        return [Cublas(), *(Gemv(features, loads * warps * WARP_STEP, warps) for features, loads, warps in shapes)]

    def pruned(self, call: Call, config: Gemv | Cublas) -> str | None:
        if isinstance(config, Gemv) and config.step > max(rounded(call.weight.shape[1]), WARP_STEP):
            return "idle-lanes: the step is wider than the weight"
        if isinstance(config, Gemv) and call.weight.shape[1] > MOST_STEPS * config.step:
            return f"steps: it would unroll more than {MOST_STEPS}"
        return None

    def run(self, call: Call, config: Gemv | Cublas) -> torch.Tensor:
        x, weight, bias = call
        if isinstance(config, Cublas):
            with torch._C._DisableAutocast():  # as the GEMV ignores it
                return F.linear(x, weight, bias)
        return run_gemv(config, x, Projection(weight, bias))


launch = Linear("linear", Call, [Path(kernel.__file__)])


def gemv_for(x: torch.Tensor, projection: Projection) -> Gemv | None:
    """The config, if this is a job for the GEMV."""
    call = Call(x, *projection)
    config = launch.choose(call) if call.suits_gemv else None
    return config if isinstance(config, Gemv) else None


def run_gemv(
    config: Gemv,
    x: torch.Tensor,
    projection: Projection,
    norm: Norm | None = None,
    then: Epilogue | None = None,
    *,
    settled: bool = False,
) -> torch.Tensor:
    features, width = projection.weight.shape
    out_width, distance, rotation = features, 1, None
    if isinstance(then, SwiGlu):
        out_width = distance = features // 2
    elif isinstance(then, Rotation):
        rotation = rotation_kernel.tables(then, features)
        out_width, distance = rotation.q_width, then.cos.shape[1]
    out = x.new_empty((*x.shape[:-1], out_width))
    kernel.gemv.launch(
        x.device,
        (triton.cdiv(features, config.features),),
        *(rows(x), view(projection.weight), None if projection.bias is None else view(projection.bias)),
        *(out, features, width, *(norm or (None, None))),
        *(then.stream if isinstance(then, Residual) else None, rotation),
        SWIGLU=isinstance(then, SwiGlu),
        DISTANCE=distance,
        SETTLED=settled,
        TOKENS=x.shape[:-1].numel(),
        PAIRS=config.features // 2,
        STEP=config.step,
        STEPS=triton.cdiv(width, config.step),
        EVEN=width % config.step == 0,
        num_warps=config.warps,
    )
    return out
