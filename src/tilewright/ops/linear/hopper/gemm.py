"""Shapes, compiles and launches the Hopper GEMM for small batches, and its two kin for experts. See problem.cuh."""

import ctypes
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.hardware.gpus import GPUS, KB
from tilewright.ops.linear import cuda
from tilewright.ops.linear.cuda import STEP_BYTES
from tilewright.ops.linear.epilogue import Epilogue, Norm, Residual, Rotation
from tilewright.ops.linear.quantized import QuantizedWeight
from tilewright.ops.linear.weight import Weight
from tilewright.runtime.compiler import Binary, Source, compile_kernel
from tilewright.runtime.device import gpu_of
from tilewright.runtime.launch import Launch
from tilewright.runtime.prepared import Prepared
from tilewright.runtime.tensor_map import TensorMap, can_describe
from tilewright.runtime.tuning.tunable import report_spills, rounded

SOURCES = {
    name: Source.from_file(f"hopper_{name}", Path(__file__).with_name(f"{name}.cu"))
    for name in ("gemm", "grouped_gemm", "mxfp4_gemv")
}
MOST_TOKENS = 128
LARGEST_SMALL_BLOCK = 32  # of pairs; larger ones take the grouped GEMM, and are multiples of this
GEMV_WARP_COLUMNS, MOST_GEMV_COLUMNS = 768, 8192
WARP_ROWS = 16
BITS = {"PLAIN": 16, "FP8": 8, "INT8": 8, "INT4": 4, "MXFP4": 4}
MOST_NORMED = 16  # tokens; every block reads all of x for its mean squares
_SM = GPUS["h100"].sm


@dataclass(frozen=True)
class HopperGemm:
    rows: int  # of a tile
    cluster: int  # blocks that share a tile
    teams: int  # of warpgroups, that share a block's part of it

    @property
    def kernel(self) -> str:
        return "gemm" if self.cluster > 1 else "mxfp4_gemv" if self.rows == WARP_ROWS else "grouped_gemm"

    @staticmethod
    def fuses_norm(x: Tensor, norm: Norm) -> bool:
        """In float16, x times the norm's weight could overflow before it is scaled down."""
        return x.dtype == norm.weight.dtype == torch.bfloat16 and x.shape[0] <= MOST_NORMED and x.shape[1] % 8 == 0

    def fuses(self, weight: Weight, then: Epilogue) -> bool:
        """A tile must hold whole strips of 8 pairs, and for RoPE whole heads or a whole part of one."""
        if isinstance(then, Rotation):
            as_read = then.positions.dtype == then.slots.dtype == torch.int32 and then.cos.dtype == torch.float32
            return as_read and not then.head_norms and then.cos.shape[1] in (8, 16, 32, 64, 128)
        return isinstance(then, Residual) or weight.data.shape[0] % 16 == 0

    def launch(self, x: Tensor, weight: Weight, *, norm: Norm | None = None, then: Epilogue | None = None) -> Tensor:
        """No running kernel may write the weight."""
        return run(GemmCall.of(x, weight, norm=norm, then=then, settled=True), self)

    def prepare(self, x: Tensor, weight: Weight) -> Callable[..., Tensor]:
        """For `linear` itself, whose arguments are the first of a `GemmCall`."""
        return launcher(GemmCall.of(x, weight), self)


class GemmCall(NamedTuple):
    """A projection with all that is fused to it, flat, so that `Prepared` can tell a repeat."""

    x: Tensor
    data: Tensor
    bias: Tensor | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None
    format: str = "PLAIN"
    group_size: int = 0  # 0 if a whole row shares a scale
    block_rows: int = 1
    settled: bool = False
    ahead: Tensor | None = None
    norm: Tensor | None = None
    eps: float = 0.0
    then: str = "NOTHING"
    residual: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    positions: Tensor | None = None
    slots: Tensor | None = None
    k_cache: Tensor | None = None
    v_cache: Tensor | None = None
    k_scale: float = 1.0
    v_scale: float = 1.0
    gelu: bool = False
    limit: float | None = None
    # With a stack of experts for a weight, the fields of `Blocks` in ops/moe. The result has a row for each pair.
    block_experts: Tensor | None = None
    block_pairs: Tensor | None = None
    block_used: Tensor | None = None
    block_total: int = 0
    block_size: int = 0

    @classmethod
    def of(
        cls, x: Tensor, weight: Weight, *, norm: Norm | None = None, then: Epilogue | None = None, settled: bool = False
    ) -> "GemmCall":
        fields: dict[str, Any] = {"data": weight.data, "bias": weight.bias, "settled": settled, "ahead": weight.ahead}
        if isinstance(packed := weight.data, QuantizedWeight):
            fields |= {name: getattr(packed, name) for name in ("data", "scales", "zeros", "block_rows")}
            fields["format"] = packed.format.removesuffix("-block").upper()
            fields["group_size"] = packed.group_size if packed.scales.shape[-1] > 1 else 0
        if norm is not None:
            fields |= {"norm": norm.weight, "eps": norm.eps}
        if then is not None:
            fields |= {name: value for name, value in then._asdict().items() if name in cls._fields}
            fields["then"] = type(then).__name__.upper()
        return cls(x, **fields)

    @property
    def tokens(self) -> int:
        return self.x.shape[:-1].numel()

    @property
    def padded_tokens(self) -> int:
        return self.block_size or max(rounded(self.tokens), 8)

    @property
    def features(self) -> int:
        return self.data.shape[-2]

    @property
    def suits_gemv(self) -> bool:
        fits = self.data.is_contiguous() and 2 * self.data.shape[-1] <= MOST_GEMV_COLUMNS
        return self.format == "MXFP4" and self.x.dtype == torch.bfloat16 and fits

    def tiles(self, config: HopperGemm) -> int:
        """At most, since only the kernel learns how many blocks of pairs there are."""
        return -(-self.features // config.rows) * (1 if self.block_experts is None else len(self.block_experts))

    @property
    def step(self) -> int:
        return STEP_BYTES * 8 // BITS[self.format]

    @property
    def span(self) -> int:
        """In features: how far apart the two lie that the epilogue combines."""
        return self.features // 2 if self.then == "SWIGLU" else 8 if self.cos is None else self.cos.shape[1]


def candidates(call: GemmCall) -> list[HopperGemm]:
    """More warps than these would spill registers."""
    most_rows = 256 if call.padded_tokens <= 16 else 128
    shapes = itertools.product((64, 128), (2, 4), (1, 2, 4))
    return [
        HopperGemm(rows, cluster, teams)
        for rows, cluster, teams in shapes
        if rows * teams <= most_rows and (teams == 1 or call.padded_tokens <= 32)
    ]


def default_config(call: GemmCall) -> HopperGemm:
    """Tall tiles read x less often, and quantized weights need many warps to keep up with the memory."""
    if call.block_size > LARGEST_SMALL_BLOCK:
        return HopperGemm(rows=128, cluster=1, teams=1)
    if call.block_size == 1:
        return HopperGemm(rows=WARP_ROWS, cluster=1, teams=-(-call.x.shape[-1] // GEMV_WARP_COLUMNS))
    rows = 64 if 2 * call.padded_tokens * call.step <= 64 * STEP_BYTES and call.block_pairs is None else 128
    most_teams = 2 if call.format == "PLAIN" else 4
    suited = [config for config in candidates(call) if config.rows == rows and config.teams <= most_teams]
    return min(suited, key=lambda config: (_cost(call, config), -config.teams))


def _cost(call: GemmCall, config: HopperGemm) -> float:
    """The steps of the busiest block, and more for a large cluster, which is slower to start and to sum."""
    tiles, steps = call.tiles(config), -(-call.x.shape[-1] // call.step)
    return -(-tiles // cuda.most_clusters(call.x, config.cluster)) * (-(-steps // config.cluster) + config.cluster / 2)


def _stage_bytes(call: GemmCall, config: HopperGemm) -> int:
    return config.rows * STEP_BYTES + 2 * (call.padded_tokens + (call.norm is not None)) * call.step + 16


def _other_bytes(call: GemmCall, config: HopperGemm) -> int:
    return 4 * config.teams * config.rows * call.padded_tokens + KB // 2


def stages(call: GemmCall, config: HopperGemm) -> int:
    fitting = (_SM.shared_bytes_per_block - _other_bytes(call, config)) // _stage_bytes(call, config)
    return fitting // config.teams * config.teams


def shared_bytes(call: GemmCall, config: HopperGemm) -> int:
    if config.kernel != "gemm":
        return _SM.shared_bytes_per_block if config.kernel == "grouped_gemm" else 0
    return -(-(stages(call, config) * _stage_bytes(call, config) + _other_bytes(call, config)) // KB) * KB


def defines(call: GemmCall, config: HopperGemm) -> dict[str, object]:
    scale_dtype = call.x.dtype if call.scales is None else call.scales.dtype
    constants = {
        **vars(config),
        **cuda.elements(call),
        "scale": cuda.ELEMENTS[scale_dtype],
        "scale_bits": {1: "unsigned char", 2: "unsigned short", 4: "unsigned"}[scale_dtype.itemsize],
        "scale_is_element": scale_dtype == call.x.dtype,
        "format": call.format,
        "plain": call.format == "PLAIN",
        "group": call.group_size,
        "block_rows": call.block_rows,
        "zeros": call.zeros is not None,
        "tokens": call.padded_tokens,
        "width": call.x.shape[-1],
        "norm": call.norm is not None,
        "then": call.then,
        "span": call.span // 8,
        "settled": call.settled,
        "expert_features": call.features if call.block_size else 0,
        "pairs_per_row": call.block_total // call.tokens if call.block_size else 1,
        "listed": call.block_pairs is not None,
        "stages": stages(call, config),
        "shared_bytes": shared_bytes(call, config),
    }
    return {f"CONFIG_{name.upper()}": value for name, value in constants.items()}


def threads(config: HopperGemm) -> int:
    """Those that multiply, and those that only load or finish."""
    return 2 * config.teams * config.rows + {"gemm": 192, "grouped_gemm": 128, "mxfp4_gemv": 0}[config.kernel]


def build(call: GemmCall, config: HopperGemm) -> Binary:
    return compile_kernel(SOURCES[config.kernel], "sm_90a", defines(call, config))


_POINTED_AT = (
    "x",
    "data",
    "norm",
    "scales",
    "zeros",
    "bias",
    "residual",
    "cos",
    "sin",
    "positions",
    "slots",
    "k_cache",
    "v_cache",
    "block_experts",
    "block_pairs",
    "block_used",
    "ahead",
)
_COUNTS = (
    "tokens",
    "pairs",
    "x_stride",
    "features",
    "out_width",
    "kv_width",
    "table_length",
    "capacity",
    "ahead_bytes",
)


class Problem(ctypes.Structure):
    """Mirrors `Problem` in problem.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("out", *_POINTED_AT, "fault")),
        *((name, ctypes.c_int) for name in _COUNTS),
        *((name, ctypes.c_float) for name in ("eps", "k_scale", "v_scale")),
        ("terms", ctypes.c_float * 4),
    )


def launcher(call: GemmCall, config: HopperGemm) -> cuda.Launcher:
    kernel = cuda.load(SOURCES[config.kernel], defines(call, config), call.x.get_device())
    report_spills(kernel.resources.spill_bytes)
    x = call.x.view(call.tokens, -1)
    problem = Problem(tokens=call.tokens, pairs=call.block_total, x_stride=x.stride(0), features=call.features)
    problem.ahead_bytes = 0 if call.ahead is None else len(call.ahead)
    cuda.describe_epilogue(problem, call)
    blocks, maps = call.tiles(config), []
    if config.kernel != "mxfp4_gemv":
        blocks = min(cuda.most_clusters(x, config.cluster), blocks) * config.cluster
        maps = [("data", _weights_map(call, config))]
    if config.kernel == "gemm":
        tokens = "x", TensorMap(x, (call.padded_tokens, 64), swizzle=STEP_BYTES)
        maps += [tokens, tokens if call.norm is None else ("norm", TensorMap(call.norm, (call.step,)))]
    cluster = (config.cluster, 1, 1) if config.cluster > 1 else None
    launch = partial(Launch, kernel, blocks, threads(config), cluster=cluster, overlap=True)
    return cuda.Launcher(call, maps, problem, (call.block_total,) if call.block_size else call.x.shape[:-1], launch)


def _weights_map(call: GemmCall, config: HopperGemm) -> TensorMap:
    """A box is a step of a tile. Where the epilogue combines two features, 8 rows from each side take turns in it."""
    data = call.data.view(torch.uint8)
    experts = data if call.block_size else data[None]
    if call.then in ("SWIGLU", "ROTATION"):
        all_strips = config.rows // WARP_ROWS
        strips = all_strips if call.then == "SWIGLU" else min(call.span // 8, all_strips)
        view = experts.unflatten(1, (-1, 2, call.span // 8, 8)).flatten(0, 1).transpose(1, 2)
        box = all_strips // strips, strips, 2, 8
    else:
        view, box = experts[:, None, None], (1, 1, 1, config.rows)
    return TensorMap(view, (*box, STEP_BYTES), swizzle=STEP_BYTES)


def _prepare(*fields: Any) -> cuda.Launcher:
    call = GemmCall(*fields[:-1])
    return launcher(call, fields[-1] or default_config(call))


_prepared = Prepared(_prepare)


def run(call: GemmCall, config: HopperGemm | None = None) -> Tensor:
    return _prepared(*call, config)


def refusal(call: GemmCall) -> str | None:
    x = call.x
    if not (x.is_cuda and gpu_of(x.device).is_hopper):
        return "needs compute capability 9.0"
    if (
        x.dtype not in (torch.float16, torch.bfloat16)
        or call.padded_tokens > MOST_TOKENS
        or not x.numel() * call.features
    ):
        return f"takes 1 to {MOST_TOKENS} rows of float16 or bfloat16"
    if not (can_describe(call.data) and can_describe(x) and (x.dim() <= 2 or x.is_contiguous())):
        return "takes only tensors made of aligned runs of 16 bytes"
    if not all(tensor is None or tensor.is_contiguous() for tensor in (call.bias, call.scales, call.zeros)):
        return "takes only contiguous biases, scales and zero points"
    if call.group_size % 32 or (call.group_size % call.step and call.step % call.group_size):
        return f"takes groups of 32 columns or more that divide {call.step} or are multiples of it"
    if call.zeros is not None and call.format != "INT4":
        return "takes zero points only for int4"
    if call.format == "INT8" and call.group_size and call.scales is not None:
        return "would round these scales in float16" if x.dtype == torch.float16 != call.scales.dtype else None
    return None
