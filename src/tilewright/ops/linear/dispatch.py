"""Which kernel a projection takes on a GPU: the GEMV, one of two GEMMs for small batches, the wide one, or cuBLAS."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from tilewright.ops.linear import dequantize_kernel, fp8_kernel, rotation_kernel
from tilewright.ops.linear.api import SMALL_BATCH, check, runs_in_fp8
from tilewright.ops.linear.epilogue import BegunNorm, Epilogue, Norm, Prologue, Residual, Rotation, SwiGlu
from tilewright.ops.linear.gemm_kernel import FEWEST_TOKENS, Gemm
from tilewright.ops.linear.gemv_kernel import Gemv
from tilewright.ops.linear.hopper import gemm as hopper
from tilewright.ops.linear.quantized import QuantizedWeight
from tilewright.ops.linear.reference import project, prologue, torch_linear
from tilewright.ops.linear.weight import Matrix, Weight
from tilewright.ops.linear.wide import gemm as wide
from tilewright.ops.norm.api import RMS_NORM
from tilewright.ops.swiglu.kernel import gate_halves
from tilewright.runtime.device import gpu_of
from tilewright.runtime.prepared import Launcher, Prepared, PreparedTunable
from tilewright.runtime.tuning.tunable import Bucket, rounded

GEMV_TOKENS = 2  # with more, its multiplications outlast its reads
MOST_PLAIN_TOKENS = 64  # for the Hopper GEMM; with more, cuBLAS and the wide GEMM are faster
WARP_STEP = 256  # 16 bytes of halves for each lane
LARGEST_STEP_BYTES = 4096
MOST_STEPS = 64  # they are unrolled
SLAB_BYTES = 2**27  # of a quantized weight that is unpacked for cuBLAS at a time


class LinearCall(NamedTuple):
    """After `bias` comes a quantized weight's `layout`."""

    x: torch.Tensor
    data: torch.Tensor
    bias: torch.Tensor | None
    scales: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    format: str | None = None
    width: int = 0
    group_size: int = 0
    block_rows: int = 1

    @classmethod
    def of(cls, x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None) -> Self:
        return cls(x, matrix, bias) if isinstance(matrix, torch.Tensor) else cls(x, matrix.data, bias, *matrix.layout)

    @property
    def matrix(self) -> Matrix:
        layout: tuple[Any, ...] = self[3:]
        return QuantizedWeight(self.data, *layout) if self.format else self.data

    @property
    def weight(self) -> Weight:
        return Weight(self.matrix, self.bias)

    @property
    def on_hopper(self) -> hopper.GemmCall:
        return hopper.GemmCall.of(self.x, self.weight)

    @property
    def tokens(self) -> int:
        return self.x.shape[:-1].numel()

    @property
    def is_small(self) -> bool:
        return 0 < self.tokens <= SMALL_BATCH and self.data.numel() > 0 and self.data.stride(1) == 1

    @property
    def suits_gemv(self) -> bool:
        return self.is_small and self.tokens <= GEMV_TOKENS and not self.format


@dataclass(frozen=True)
class Cublas:
    """A quantized weight is unpacked for it, a slab at a time."""


Config = Gemv | Gemm | hopper.HopperGemm | Cublas


class Linear(PreparedTunable):
    def bucket(self, call: LinearCall) -> Bucket:
        sizes = {"tokens": call.tokens, "features": call.data.shape[0], "width": call.x.shape[-1]}
        bucket = {"dtype": str(call.x.dtype), "gemv": call.suits_gemv} | {name: rounded(n) for name, n in sizes.items()}
        if call.format:
            bucket |= {"format": call.format, "group": rounded(call.group_size), "zeros": call.zeros is not None}
        return bucket

    def default(self, call: LinearCall) -> Config:
        if call.suits_gemv:
            return _default_gemv(call)
        if (call.format or call.tokens <= MOST_PLAIN_TOKENS) and not hopper.refusal(call.on_hopper):
            return hopper.default_config(call.on_hopper)
        # Tensor cores do not take float32. For a plain weight, the Triton GEMM is left to the tuner.
        return _default_gemm(call) if call.format and call.is_small and call.x.itemsize == 2 else Cublas()

    def candidates(self, call: LinearCall) -> list[Config]:
        configs: list[Config] = [Cublas()]
        if call.suits_gemv:
            shapes = itertools.product((2, 4, 8), (1, 2), (1, 2, 4, 8))
            configs += [Gemv(features, loads * warps * WARP_STEP, warps) for features, loads, warps in shapes]
        elif 0 < call.tokens <= SMALL_BATCH and call.data.numel() > 0 and call.x.itemsize == 2:
            configs += itertools.starmap(Gemm, itertools.product((16, 32, 64), (128, 256), (2, 4), (3, 4)))
            configs += hopper.candidates(call.on_hopper)
        return configs

    def pruned(self, call: LinearCall, config: Config) -> str | None:
        if isinstance(config, hopper.HopperGemm):
            return (refusal := hopper.refusal(call.on_hopper)) and f"refused: it {refusal}"
        if not isinstance(config, Cublas) and config.step > max(rounded(call.x.shape[-1]), WARP_STEP):
            return "idle-lanes: the step is wider than the weight"
        if isinstance(config, Gemv) and call.x.shape[-1] > MOST_STEPS * config.step:
            return f"steps: it would unroll more than {MOST_STEPS}"
        if isinstance(config, Gemm) and not _fits(call, config):
            return "shared-memory: its stages do not fit"
        return None

    def is_legal(self, call: LinearCall, config: Config) -> bool:
        return config in self.candidates(call) and (
            isinstance(config, hopper.HopperGemm) or not self.pruned(call, config)
        )

    def choose(self, call: LinearCall) -> Config:
        """A bucket does not tell whether its tensors are aligned, so each call's winner is checked."""
        config = super().choose(call) if call.tokens else Cublas()
        return self.default(call) if isinstance(config, hopper.HopperGemm) and self.pruned(call, config) else config

    @functools.cached_property
    def chosen(self) -> Prepared:
        """`choose` of a call's fields, worked out once for each layout."""

        def prepare(*fields: Any) -> Launcher:
            config = self.choose(LinearCall(*fields))
            return lambda *_: config

        return Prepared(prepare)

    def prepare(self, call: LinearCall, config: Config) -> Launcher:
        return _cublas if isinstance(config, Cublas) else config.prepare(call.x, call.weight)


def _default_gemv(call: LinearCall) -> Gemv | Cublas:
    width, largest_step = call.data.shape[1], LARGEST_STEP_BYTES // call.data.element_size()
    step = min(max(rounded(width), WARP_STEP), largest_step // call.tokens)
    if width > MOST_STEPS * step:
        return Cublas()
    # Short rows go more to a program, to spread the cost of its start and of its last sums.
    features = 2 if width > largest_step else 4 if width > WARP_STEP else 16
    return Gemv(features, step, warps=min(step // WARP_STEP, 4))


def _default_gemm(call: LinearCall) -> Gemm:
    """The tallest tiles that still give every SM one, since each reads all of x."""
    features = 64 if call.data.shape[0] >= 64 * gpu_of(call.x.device).sm_count else 32
    shapes = (Gemm(features, step, 4, 3) for step in (256, 128, 64))
    return next(config for config in shapes if _fits(call, config))


def _fits(call: LinearCall, config: Gemm) -> bool:
    """At worst every stage holds the weights as halves."""
    stage_bytes = 2 * config.step * (max(rounded(call.tokens), FEWEST_TOKENS) + config.features)
    return config.stages * stage_bytes <= gpu_of(call.x.device).sm.shared_bytes_per_block


def _cublas(x: torch.Tensor, data: torch.Tensor, bias: torch.Tensor | None, *layout: Any) -> torch.Tensor:
    with torch._C._DisableAutocast():  # as our kernels ignore it
        return _product(x, LinearCall(x, data, bias, *layout).matrix, bias)


def _product(
    x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None, added_to: torch.Tensor | None = None
) -> torch.Tensor:
    """By cuBLAS. `added_to` takes the place of a bias, and is overwritten."""
    if isinstance(matrix, torch.Tensor):
        return torch_linear(x, matrix, bias) if added_to is None else added_to.addmm_(x, matrix.T)
    out = x.new_empty((*x.shape[:-1], matrix.shape[0])) if added_to is None else added_to
    inputs, outs = x.reshape(-1, x.shape[-1]), out.view(-1, out.shape[-1])
    for rows, slab in matrix.slabs(SLAB_BYTES // x.itemsize):
        part, values = outs[:, rows], dequantize_kernel.launch(slab.data, *slab.layout, x.dtype)
        torch.addmm(
            part if bias is None else bias[rows],
            inputs,
            values.T,
            beta=int(bias is not None or added_to is not None),
            out=part,
        )
        del values  # before the next is allocated
    return out


def _describe(*arguments: Any) -> LinearCall:
    call = LinearCall(*arguments)
    check(call.x, call.matrix, call.bias)
    return call


launch = Linear("linear", _describe)


def fused_linear(
    x: torch.Tensor, weight: Weight, *, before: Prologue | None = None, then: Epilogue | None = None
) -> torch.Tensor:
    begun = before.take_begun(x) if isinstance(before, Norm) else None
    if runs_in_fp8(x, weight):
        assert isinstance(weight.data, QuantizedWeight)
        return _epilogue(fp8_kernel.linear(x, weight.data, weight.bias, before), then)
    if not weight.is_one_matrix:
        out = project(_prologue(x, before), weight, lambda x, matrix, bias: fused_linear(x, Weight(matrix, bias)))
        return _epilogue(out, then)

    if isinstance(before, SwiGlu):
        x, before = _prologue(x, before), None
    call = LinearCall.of(x, weight.data, weight.bias)
    config = launch.chosen(*call) if call.is_small else Cublas()
    if isinstance(config, Cublas):
        if begun is not None and (finished := _wide(begun.weighted, weight, then, begun)) is not None:
            return finished
        return _many_tokens(_prologue(x, before), weight, then)
    if before is not None and not config.fuses_norm(x, before):
        x, before = _prologue(x, before), None
    if then is not None and not config.fuses(weight, then):
        return _epilogue(config.launch(x, weight, norm=before), then)
    return config.launch(x, weight, norm=before, then=then)


def _many_tokens(x: torch.Tensor, weight: Weight, then: Epilogue | None) -> torch.Tensor:
    if (out := _wide(x, weight, then)) is not None:
        return out
    if isinstance(then, Residual) and weight.bias is None:
        return _product(x, weight.data, None, added_to=then.residual)
    return _epilogue(_product(x, weight.data, weight.bias), then)


def _wide(
    x: torch.Tensor, weight: Weight, then: Epilogue | None, begun: BegunNorm | None = None
) -> torch.Tensor | None:
    """None where the wide GEMM does not serve. It takes a quantized weight unpacked whole."""
    matrix = weight.data
    call = wide.WideCall.of(x, matrix if isinstance(matrix, torch.Tensor) else matrix.data, weight.bias, then)
    if call.is_chained:
        call = call._replace(ahead=weight.ahead)
    if begun is not None:
        call = call._replace(squares=begun.squares, norm_eps=begun.eps)
    if not (config := wide.chosen(*call)):
        return None
    if not isinstance(matrix, torch.Tensor):
        if matrix.shape.numel() * x.itemsize > 2 * SLAB_BYTES:
            return None
        call = call._replace(data=dequantize_kernel.launch(matrix.data, *matrix.layout, x.dtype), settled=False)
    if isinstance(then, Residual) and then.next_norm and call.next_norm is not None and call.is_chained:
        return wide.run_and_begin(call, config, then.next_norm)
    return wide.run(call, config)


def _prologue(x: torch.Tensor, before: Prologue | None) -> torch.Tensor:
    return prologue(x, before, RMS_NORM.implementation(x), _gated)


def _gated(x: torch.Tensor, activation: SwiGlu) -> torch.Tensor:
    return gate_halves(*x.chunk(2, -1), activation.terms)


def _epilogue(out: torch.Tensor, then: Epilogue | None) -> torch.Tensor:
    match then:
        case Residual(residual):
            return residual.add_(out)
        case SwiGlu():
            return _gated(out, then)
        case Rotation():
            return rotation_kernel.launch(out, then)
    return out
