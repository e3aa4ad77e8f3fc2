"""One token through plain experts, in two kernels, which need no grouping before them and no sum after.

Given a router's logits, each program of the first chooses its expert, which takes less time than another kernel.
"""

from dataclasses import dataclass
from typing import cast

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewright.ops.linear.epilogue import Norm
from tilewright.ops.linear.gemv_kernel import sum_in_lane
from tilewright.ops.moe.gemm_kernel import own_rows, sum_of, viewed
from tilewright.ops.moe.mixture import Addends, MixCall, Routing
from tilewright.ops.moe.routing_kernel import BAD_EXPERT, checked_expert, ranks_of
from tilewright.ops.swiglu.kernel import gated
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import View, at, view
from tilewright.runtime.tuning.tunable import rounded

FEATURES, DOWN_FEATURES = 8, 4  # rows of a weight to a program
STEPS_AHEAD = 3  # of `down`, that are loaded into registers while `gate_up` ends
WARPS = 4, 8


@dataclass(frozen=True)
class ExpertGemv:
    step: int  # columns of `gate_up` at a time
    down_step: int  # and of each expert's `down`

    def mix(
        self,
        call: MixCall,
        norm: Norm | None,
        addends: Addends,
        logits: torch.Tensor | None = None,
        routing: Routing | None = None,
    ) -> torch.Tensor:
        """With `logits`, whose `routing` must take the top of a softmax, it fills in the call's experts and weights."""
        x, top_k, (count, hidden, width) = call.x, call.experts.shape[1], call.down.matrices.shape
        gate_up, down = (
            {"weight": view(cast(torch.Tensor, matrices)), "bias": None if biases is None else view(biases)}
            for matrices, biases in (call.gate_up, call.down)
        )
        inner, out = x.new_empty((top_k, width)), x.new_empty((1, hidden))
        both = {"experts": view(call.experts), "weights": view(call.weights), "inner": inner}
        sizes = {"COUNT": count, "HIDDEN": hidden, "INNER": width, "TOP_K": top_k}
        gate_up_gemv.launch(
            x.device,
            (triton.cdiv(2 * width, FEATURES), top_k),
            **gate_up | both | sizes,
            x=view(x),
            logits=None if logits is None else view(logits),
            scale=routing and float(routing.scale),
            norm=norm and norm.weight,
            eps=norm and norm.eps,
            terms=call.activation.terms,
            fault=BAD_EXPERT.flag(x.device),
            RENORMALIZE=routing and routing.renormalize,
            ROOM=rounded(count),
            FEATURES=FEATURES,
            STEP=self.step,
            num_warps=min(self.step // 256, WARPS[0]),
        )
        down_gemv.launch(
            x.device,
            (triton.cdiv(hidden, DOWN_FEATURES),),
            **down | both | sizes,
            addends=viewed(addends),
            out=out,
            CHOICES=rounded(top_k),
            FEATURES=DOWN_FEATURES,
            STEP=self.down_step,
            AHEAD=min(STEPS_AHEAD, triton.cdiv(width, self.down_step)),
            num_warps=min(rounded(top_k) * self.down_step // 256, WARPS[1]),
        )
        return out


@triton_kernel()
def gate_up_gemv(
    x: View,
    weight: View,
    bias: View | None,
    logits: View | None,
    scale: float | None,
    experts: View,
    weights: View,
    inner: tl.tensor,
    norm: tl.tensor | None,
    eps: float | None,
    terms: tl.tuple,
    fault: tl.tensor,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROOM: tl.constexpr,  # for the logits
    FEATURES: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program has some features of one expert."""
    if OVERLAP:
        gdc_wait()
    choice, feature = tl.program_id(1), own_rows(tl.program_id(0), FEATURES, 2 * INNER, terms)
    if logits is None:
        expert = checked_expert(tl.load(at(experts, (0, choice))), COUNT, fault)
    else:
        expert = _choose(logits, scale, experts, weights, choice, COUNT, TOP_K, RENORMALIZE, ROOM, OVERLAP)
    if OVERLAP:
        gdc_launch_dependents()  # only now, so that `down_gemv` may read the experts ahead of its wait

    VECTOR: tl.constexpr = 128 // inner.dtype.element_ty.primitive_bitwidth
    products = tl.zeros([1, FEATURES, STEP // VECTOR], tl.float32)
    squares = tl.zeros([1, 1, STEP // VECTOR], tl.float32)
    for start in tl.static_range(0, HIDDEN, STEP):
        column = start + tl.arange(0, STEP)[None, None, :]
        values = _load_weights(weight, (expert, feature[None, :, None], column), column < HIDDEN)
        tl.debug_barrier()  # or the assembler puts each of those loads off until just before its use
        inputs = tl.load(at(x, (0, column)), column < HIDDEN, other=0.0).to(tl.float32)
        if norm is not None:
            squares += sum_in_lane(inputs * inputs, VECTOR)
            inputs *= tl.load(norm + column, column < HIDDEN, other=0.0).to(tl.float32)
        products += sum_in_lane(values.to(tl.float32) * inputs, VECTOR)
    sums = tl.sum(products, 2)
    if norm is not None:
        sums *= tl.rsqrt(tl.sum(squares, 2) / HIDDEN + eps)
    if bias is not None:
        sums += tl.load(at(bias, (expert, feature[None, :]))).to(tl.float32)
    gate, up = sums.reshape(FEATURES // 2, 2).split()
    place = tl.program_id(0) * (FEATURES // 2) + tl.arange(0, FEATURES // 2)
    tl.store(inner + choice * INNER + place, gated(gate, up, terms), place < INNER)


@triton.jit
def _choose(
    logits: View,
    scale: float,
    experts: View,
    weights: View,
    choice: tl.tensor,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROOM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    """The expert of this choice. The first program also stores all the experts and their weights."""
    expert, is_first = tl.arange(0, ROOM), tl.program_id(0) + choice == 0
    keys = tl.load(at(logits, (0, expert)), expert < COUNT, other=-float("inf")).to(tl.float32)
    rank = ranks_of(keys, expert < COUNT, tl.where(is_first, TOP_K, choice + 1))
    if is_first:
        scores = tl.exp(keys - tl.max(keys))
        scores /= tl.sum(tl.where(rank < TOP_K, scores, 0.0) if RENORMALIZE else scores)
        tl.store(at(experts, (0, rank)), expert, rank < TOP_K)
        tl.store(at(weights, (0, rank)), scores * scale, rank < TOP_K)
        if OVERLAP:  # they must have reached L2 when the next kernel starts
            tl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r,r", [rank], tl.int32, is_pure=False, pack=1)
    return tl.sum(tl.where(rank == choice, expert, 0))


@triton_kernel()
def down_gemv(
    inner: tl.tensor,
    weight: View,
    bias: View | None,
    experts: View,
    weights: View,
    addends: tl.tuple,
    out: tl.tensor,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    FEATURES: tl.constexpr,
    STEP: tl.constexpr,
    AHEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program has some features of all the experts. Until its wait, only `inner` is still being written."""
    VECTOR: tl.constexpr = 128 // inner.dtype.element_ty.primitive_bitwidth
    feature = own_rows(tl.program_id(0), FEATURES, HIDDEN, None)
    choice, row, columns = (
        tl.arange(0, CHOICES)[:, None, None],
        feature[None, :, None],
        tl.arange(0, STEP)[None, None, :],
    )
    chosen = choice < TOP_K
    expert = tl.minimum(tl.maximum(tl.load(at(experts, (0, choice)), chosen), 0), COUNT - 1)
    early: tl.tuple = ()
    for start in tl.static_range(0, AHEAD * STEP, STEP):
        early += (_load_weights(weight, (expert, row, start + columns), chosen & (start + columns < INNER)),)
    shares = tl.load(at(weights, (0, choice)), chosen, other=0.0).to(tl.float32)
    total = sum_of(addends, 0, feature, feature < HIDDEN)
    follow_previous_kernel(OVERLAP)

    products = tl.zeros([CHOICES, FEATURES, STEP // VECTOR], tl.float32)
    for start in tl.static_range(0, INNER, STEP):
        column = start + columns
        exists = chosen & (column < INNER)
        values = early[start // STEP] if start < AHEAD * STEP else _load_weights(weight, (expert, row, column), exists)
        inputs = tl.load(inner + choice * INNER + column, exists, other=0.0).to(tl.float32)
        products += sum_in_lane(values.to(tl.float32) * inputs, VECTOR)
    sums = tl.sum(products, 2, keep_dims=True)
    if bias is not None:
        sums += tl.load(at(bias, (expert, row)), chosen, other=0.0).to(tl.float32)
    total += tl.sum(sums * shares, 0).reshape(FEATURES)
    tl.store(out + feature, total, tl.program_id(0) * FEATURES + tl.arange(0, FEATURES) < HIDDEN)


@triton.jit
def _load_weights(weight: View, index: tl.tuple, exists: tl.tensor) -> tl.tensor:
    return tl.load(at(weight, index), exists, other=0.0, eviction_policy="evict_first")
