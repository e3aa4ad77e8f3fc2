"""What the GEMV and the GEMM share: the norm before the product, the epilogues after it, and their launch.

A program owns a few features, in pairs DISTANCE apart, since SwiGLU and RoPE each combine two.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.linear.epilogue import Epilogue, Norm, Residual, Rotation, SwiGlu
from tilewright.ops.linear.rotation_kernel import RotationView, look_up, report_if_out_of_range, rotate_and_store
from tilewright.ops.linear.weight import Weight
from tilewright.ops.swiglu.kernel import gated
from tilewright.runtime.prepared import Launcher
from tilewright.runtime.triton_kernel import TritonKernel, follow_previous_kernel
from tilewright.runtime.triton_view import at, rows, view


class Fusion(NamedTuple):
    """What is None is left out of the kernel."""

    bias: Any
    out: Any  # contiguous
    features: int
    norm: Any
    eps: float | None
    residual: Any  # as `out`
    rotation: RotationView | None
    terms: tuple[float, ...] | None  # of a `SwiGlu`


class FusedKernel(ABC):
    """The config of a Triton kernel that takes x, then its weight, and then a `Fusion`."""

    features: int  # rows of the weight to a program

    @abstractmethod
    def bind(self, x: torch.Tensor, weight: Weight, settled: bool) -> tuple[TritonKernel, dict[str, Any]]:
        """The kernel, and the arguments that are its own."""

    def fuses_norm(self, x: torch.Tensor, norm: Norm) -> bool:
        return True

    def fuses(self, weight: Weight, then: Epilogue) -> bool:
        return not (isinstance(then, Rotation) and then.head_norms)  # a program has too little of a head

    def launch(
        self, x: torch.Tensor, weight: Weight, *, norm: Norm | None = None, then: Epilogue | None = None
    ) -> torch.Tensor:
        """No running kernel may write the weight."""
        kernel, arguments = self._arguments(x, weight, norm, then, settled=True)
        kernel.launch(**arguments)
        return arguments["fusion"].out

    def prepare(self, x: torch.Tensor, weight: Weight) -> Launcher:
        """For `linear` itself, with nothing fused."""
        kernel, arguments = self._arguments(x, weight, None, None, settled=False)
        shape, prepared = arguments["fusion"].out.shape, kernel.prepare(**arguments)

        def run(x: torch.Tensor, data: torch.Tensor, bias: torch.Tensor | None, *layout: Any) -> torch.Tensor:
            out = x.new_empty(shape)
            prepared(x, data.view(torch.int8) if data.itemsize == 1 else data, *layout[:2], bias, out)
            return out

        return run

    def _arguments(
        self, x: torch.Tensor, weight: Weight, norm: Norm | None, then: Epilogue | None, *, settled: bool
    ) -> tuple[TritonKernel, dict[str, Any]]:
        features = out_width = weight.data.shape[0]
        distance, rotation = 1, None
        if isinstance(then, SwiGlu):
            out_width = distance = features // 2
        elif isinstance(then, Rotation):
            rotation = RotationView.of(then, features)
            out_width, distance = rotation.q_width, then.cos.shape[1]
        fusion = Fusion(
            bias=None if weight.bias is None else view(weight.bias),
            out=x.new_empty((*x.shape[:-1], out_width)),
            features=features,
            norm=norm and norm.weight,
            eps=None if norm is None else norm.eps,
            residual=then.residual if isinstance(then, Residual) else None,
            rotation=rotation,
            terms=then.terms if isinstance(then, SwiGlu) else None,
        )
        kernel, own = self.bind(x, weight, settled)
        return kernel, dict(
            own,
            device=x.device,
            grid=(triton.cdiv(features, self.features),),
            x=rows(x),
            fusion=fusion,
            width=x.shape[-1],
            DISTANCE=distance,
            PAIRS=self.features // 2,
        )


@triton.jit
def own_features(PAIRS: tl.constexpr, DISTANCE: tl.constexpr) -> tl.tensor:
    """Each pair side by side. The last program's may go past the end."""
    row = tl.program_id(0) * 2 * PAIRS + tl.arange(0, 2 * PAIRS)
    return row // (2 * DISTANCE) * (2 * DISTANCE) + row // 2 % DISTANCE + row % 2 * DISTANCE


@triton.jit
def weighted(fusion: Fusion, inputs: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The norm's first half. The other is a factor for each token, which `finish` takes out of the sum."""
    return inputs * tl.load(fusion.norm + column, column < width, other=0.0).to(tl.float32)


@triton.jit
def fetch(
    fusion: Fusion,
    tokens: tl.tensor,
    TOKENS: tl.constexpr,
    PAIRS: tl.constexpr,
    DISTANCE: tl.constexpr,
    WAIT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """What `finish` needs from memory, as early as can be. With WAIT, this is the kernel's wait for the one before."""
    token = tl.minimum(tl.arange(0, TOKENS), tokens - 1)[:, None]
    fetched: tl.tuple = (token,)  # Triton cannot return nothing
    if fusion.rotation is not None:
        checked = tl.program_id(0)
        while checked < tokens:
            report_if_out_of_range(fusion.rotation, checked)
            checked += tl.num_programs(0)
        pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)[None, :]
        fetched = look_up(fusion.rotation, token, pair % DISTANCE, DISTANCE)
    follow_previous_kernel(WAIT)
    if fusion.residual is not None:
        feature = own_features(PAIRS, DISTANCE)[None, :]
        fetched = (tl.load(fusion.residual + token * fusion.features + feature, feature < fusion.features),)
    return fetched


@triton.jit
def finish(
    fusion: Fusion,
    fetched: tl.tuple,
    sums: tl.tensor,  # (TOKENS, 2 * PAIRS)
    mean_squares: tl.tensor,  # of x, (TOKENS, 1)
    tokens: tl.tensor,
    DISTANCE: tl.constexpr,
) -> None:
    TOKENS: tl.constexpr = sums.shape[0]
    PAIRS: tl.constexpr = sums.shape[1] // 2
    token, feature = tl.arange(0, TOKENS)[:, None], own_features(PAIRS, DISTANCE)[None, :]
    if fusion.norm is not None:
        sums *= tl.rsqrt(mean_squares + fusion.eps)
    if fusion.bias is not None:
        sums += tl.load(at(fusion.bias, (feature,)), feature < fusion.features).to(tl.float32)
    if fusion.residual is not None:
        sums += fetched[0].to(tl.float32)
    if fusion.terms is not None or fusion.rotation is not None:
        first, second = sums.reshape(TOKENS, PAIRS, 2).split()
        pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)[None, :]
        exists = (token < tokens) & (2 * pair < fusion.features)
        if fusion.terms is not None:
            tl.store(fusion.out + token * DISTANCE + pair, gated(first, second, fusion.terms), exists)
        else:
            head, channel = pair // DISTANCE * (2 * DISTANCE), pair % DISTANCE
            rotate_and_store(
                fusion.rotation, fetched, fusion.out, token, head, channel, exists, first, second, DISTANCE
            )
    else:
        exists = (token < tokens) & (feature < fusion.features)
        tl.store(fusion.out + token.to(tl.int64) * fusion.features + feature, sums, exists)
