import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton

from tilewright.ops.linear import kernel
from tilewright.runtime.triton_view import rows, view
from tilewright.runtime.tuning.tunable import Bucket, Tunable, rounded

MOST_TOKENS = 2  # with more, the GEMV's multiplications outlast its reads and cuBLAS is faster
WARP_STEP = 256  # 16 bytes of halves for each lane
LARGEST_STEP = 2048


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
        step = min(max(rounded(call.weight.shape[1]), WARP_STEP), LARGEST_STEP // call.tokens)
        return Gemv(features=2, step=step, warps=min(step // WARP_STEP, 4))

    def candidates(self, call: Call) -> list[Gemv | Cublas]:
        shapes = itertools.product((1, 2, 4, 8), (1, 2), (1, 2, 4, 8)) if call.suits_gemv else ()
        return [Cublas(), *(Gemv(features, loads * warps * WARP_STEP, warps) for features, loads, warps in shapes)]

    def pruned(self, call: Call, config: Gemv | Cublas) -> str | None:
        if isinstance(config, Gemv) and config.step > max(rounded(call.weight.shape[1]), WARP_STEP):
            return "idle-lanes: the step is wider than the weight"
        return None

    def run(self, call: Call, config: Gemv | Cublas) -> torch.Tensor:
        x, weight, bias = call
        if isinstance(config, Cublas):
            with torch._C._DisableAutocast():  # as the GEMV ignores it
                return F.linear(x, weight, bias)
        features, width = weight.shape
        out = x.new_empty((*x.shape[:-1], features))
        kernel.gemv.launch(
            x.device,
            (triton.cdiv(features, config.features),),
            *(rows(x), view(weight), None if bias is None else view(bias), rows(out), features, width),
            TOKENS=call.tokens,
            BLOCK_FEATURES=config.features,
            STEP=config.step,
            num_warps=config.warps,
        )
        return out


launch = Linear("linear", Call, [Path(kernel.__file__)])
