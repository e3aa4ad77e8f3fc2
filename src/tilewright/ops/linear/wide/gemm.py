"""Shapes, compiles and launches the Hopper GEMM for many tokens. layout.cuh describes the kernel."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tilewright.hardware.gpus import GPUS, KB
from tilewright.ops.linear import cuda
from tilewright.ops.linear.cuda import STEP_BYTES
from tilewright.ops.linear.epilogue import BegunNorm, Epilogue, Norm, Rotation
from tilewright.runtime.compiler import Binary, Source, compile_kernel
from tilewright.runtime.device import gpu_of
from tilewright.runtime.launch import Launch
from tilewright.runtime.prepared import Prepared
from tilewright.runtime.tensor_map import TensorMap, can_describe

SOURCE = Source.from_file("wide_gemm", Path(__file__).with_name("gemm.cu"))
THREADS, PAIRS, STEP = 384, 64, 64
TILE_TOKENS = 96, 128, 160, 192, 224, 256
BUSY = 0.85  # the least share of the SMs' time that many tokens must fill
FEWEST_TOKENS = 65
FEWEST_STEPS = 24  # for the spare warps to keep up
ROW_BYTES = 4 * PAIRS + 16
SHARED_BYTES = GPUS["h100"].sm.shared_bytes_per_block


@dataclass(frozen=True)
class WideGemm:
    tokens: int  # of a tile
    sharers: int  # blocks that share the loading of x
    splits: int  # blocks that share a tile's steps

    @property
    def cluster(self) -> int:
        return self.sharers * self.splits


PREFILL = WideGemm(TILE_TOKENS[-1], sharers=2, splits=1)


class WideCall(NamedTuple):
    """A projection with its epilogue's fields, flat, so that `Prepared` can tell a repeat."""

    x: Tensor
    data: Tensor
    bias: Tensor | None = None
    then: str = "NOTHING"
    residual: Tensor | None = None
    next_norm: Tensor | None = None  # its weight
    gelu: bool = False
    limit: float | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    positions: Tensor | None = None
    slots: Tensor | None = None
    k_cache: Tensor | None = None
    v_cache: Tensor | None = None
    k_scale: float = 1.0
    v_scale: float = 1.0
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 0.0
    weighted: Tensor | None = None  # these three are of a `BegunNorm`: the next one, with a residual, and otherwise x's
    squares: Tensor | None = None
    norm_eps: float = 0.0
    ahead: Tensor | None = None  # as a `Weight` has it
    settled: bool = True  # no running kernel writes the weight

    @classmethod
    def of(cls, x: Tensor, data: Tensor, bias: Tensor | None, then: Epilogue | None) -> Self:
        if then is None:
            return cls(x, data, bias)
        fields = then._asdict()
        if isinstance(then, Rotation) and (norms := fields.pop("head_norms")):
            fields |= {"q_norm": norms[0].weight, "k_norm": norms[1].weight, "eps": norms[0].eps}
        if (norm := fields.pop("next_norm", None)) and x.dtype == norm.weight.dtype == torch.bfloat16:
            fields["next_norm"] = norm.weight  # in float16, the sum times it could overflow
        return cls(x, data, bias, type(then).__name__.upper(), **fields)

    @property
    def is_chained(self) -> bool:
        """Whether it shares norms with its neighbours and prefetches. In prefill that costs as much as it saves."""
        return len(self.x) <= TILE_TOKENS[-1]

    @property
    def span(self) -> int:
        """In features: how far apart the two of a pair lie."""
        return len(self.data) // 2 if self.then == "SWIGLU" else PAIRS if self.cos is None else self.cos.shape[1]

    @property
    def box_rows(self) -> int:
        return PAIRS if self.cos is None else math.gcd(self.span, PAIRS)

    def work(self, config: WideGemm) -> int:
        """The tiles of each of a cluster's sharers, over all clusters."""
        return -(-len(self.data) // (2 * PAIRS * config.sharers)) * -(-len(self.x) // config.tokens)


def refusal(call: WideCall) -> str | None:
    x, data = call.x, call.data
    if not (x.is_cuda and gpu_of(x.device).is_hopper and x.dtype in (torch.float16, torch.bfloat16)):
        return "takes float16 or bfloat16, on compute capability 9.0"
    if len(x) < FEWEST_TOKENS:
        return f"takes {FEWEST_TOKENS} tokens or more"
    tensors = x, data, call.residual, call.next_norm, call.cos, call.sin, call.q_norm, call.k_norm
    if math.gcd(x.shape[1], len(data), call.span) % 8 or not all(t is None or can_describe(t) for t in tensors):
        return "takes only tensors made of aligned runs of 16 bytes"
    indexed = call.bias, *tensors[2:], call.positions, call.slots, call.k_cache, call.v_cache
    if not all(t is None or t.is_contiguous() for t in indexed):
        return "takes strides only in x and the weight"
    as_read = (call.cos, torch.float32), (call.positions, torch.int32), (call.slots, torch.int32)
    if any(tensor is not None and tensor.dtype != dtype for tensor, dtype in as_read):
        return "takes tables in float32, and positions and slots in int32"
    if any(t is not None and t.dtype != x.dtype for t in (call.bias, call.residual, call.q_norm, call.k_norm)):
        return "takes a bias, a residual and norms only in x's dtype"
    if call.squares is not None and not (call.is_chained and call.bias is None and call.residual is None):
        return "finishes a norm only for a chained call, without a bias or a residual"
    if call.q_norm is not None and PAIRS % call.span:
        return "norms only whole heads of a tile"
    return None


def default_config(call: WideCall) -> WideGemm | None:
    """None where cuBLAS is as fast, with the epilogue as a pass of its own."""
    tokens, steps = len(call.x), call.x.shape[1] // STEP
    if tokens > TILE_TOKENS[-1]:
        return PREFILL if call.then in ("SWIGLU", "ROTATION") and steps >= FEWEST_STEPS else None
    whole = WideGemm(next(tile for tile in TILE_TOKENS if tile >= tokens), sharers=1, splits=1)
    tile = whole.tokens // 2 if whole.tokens > 128 else whole.tokens  # which halves the partial sums
    shared = (WideGemm(tile, sharers=1, splits=splits) for splits in (4, 3, 2, 1) if steps >= 4 * splits)
    return next((config for config in shared if call.work(config) <= cuda.most_clusters(call.x, config.cluster)), whole)


def _fills_the_card(call: WideCall, config: WideGemm) -> bool:
    clusters = cuda.most_clusters(call.x, config.cluster)
    room = -(-call.work(config) // clusters) * clusters * config.sharers * 2 * PAIRS * config.tokens
    return len(call.x) * len(call.data) >= BUSY * room


def _clusters(call: WideCall, config: WideGemm) -> int:
    """No more than it takes to end as early."""
    work = call.work(config)
    return work if config.splits > 1 else -(-work // -(-work // cuda.most_clusters(call.x, config.cluster)))


def defines(call: WideCall, config: WideGemm) -> dict[str, object]:
    one_tile = config.sharers == 1 and _clusters(call, config) == call.work(config)
    room = SHARED_BYTES - KB - (0 if one_tile else config.tokens // 2 * ROW_BYTES)
    constants = {
        **vars(config),
        **cuda.elements(call),
        "width": call.x.shape[1],
        "then": call.then,
        "span": call.span,
        "box_rows": call.box_rows,
        "bias": call.bias is not None,
        "head_norms": call.q_norm is not None,
        "clamps": call.limit is not None,
        "chained": call.is_chained,
        "one_tile": one_tile,
        "stages": room // ((2 * PAIRS + config.tokens) * STEP_BYTES),
        "shared_bytes": SHARED_BYTES,
    }
    return {f"CONFIG_{name.upper()}": value for name, value in constants.items()}


def build(call: WideCall, config: WideGemm) -> Binary:
    return compile_kernel(SOURCE, "sm_90a", defines(call, config))


_INPUTS = ("bias", "residual", "next_norm", "q_norm", "k_norm", "cos", "sin", "positions", "slots")
_POINTERS = ("out", "weighted", "squares", *_INPUTS, "k_cache", "v_cache", "ahead", "fault")


class Problem(ctypes.Structure):
    """Mirrors `Problem` in layout.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        *((name, ctypes.c_int) for name in ("tokens", "features", "out_width", "kv_width", "table_length", "capacity")),
        ("ahead_bytes", ctypes.c_int),
        *((name, ctypes.c_float) for name in ("norm_eps", "eps", "k_scale", "v_scale")),
        ("terms", ctypes.c_float * 4),
    )


def launcher(call: WideCall, config: WideGemm) -> cuda.Launcher:
    kernel = cuda.load(SOURCE, defines(call, config), call.x.get_device())
    problem = Problem(tokens=len(call.x), features=len(call.data), norm_eps=call.norm_eps)
    problem.ahead_bytes = 0 if call.ahead is None else len(call.ahead)
    cuda.describe_epilogue(problem, call)
    maps = [
        ("data", TensorMap(call.data, (call.box_rows, STEP), swizzle=STEP_BYTES)),
        ("x", TensorMap(call.x, (config.tokens // config.sharers, STEP), swizzle=STEP_BYTES)),
    ]
    blocks = _clusters(call, config) * config.cluster
    launch = partial(Launch, kernel, blocks, THREADS, cluster=(config.cluster, 1, 1), overlap=call.settled)
    return cuda.Launcher(call, maps, problem, call.x.shape[:1], launch)


def _choose(*fields: Any) -> Callable[..., WideGemm | None]:
    config = None if refusal(call := WideCall(*fields)) else default_config(call)
    if config == PREFILL and not _fills_the_card(call, config):
        cuda.load(SOURCE, defines(call, config), call.x.get_device())  # so that any warm-up serves every size
        config = None
    return lambda *_: config


chosen = Prepared(_choose)  # of a call's fields: its config, or None to leave it to cuBLAS
_prepared = Prepared(lambda *fields: launcher(WideCall(*fields[:-1]), fields[-1]))


def run(call: WideCall, config: WideGemm) -> Tensor:
    return _prepared(*call, config)


def run_and_begin(call: WideCall, config: WideGemm, norm: Norm) -> Tensor:
    """For a chained call that has it as its `next_norm`."""
    tokens, features = len(call.x), len(call.data)
    weighted = call.x.new_empty((tokens, features))
    squares = call.x.new_empty((tokens, -(-features // (2 * PAIRS))), dtype=torch.float32)
    out = run(call._replace(weighted=weighted, squares=squares), config)
    norm.begun = BegunNorm(out, weighted, squares, norm.eps)
    return out
