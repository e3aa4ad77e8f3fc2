"""The experts' Triton GEMM, which gathers a block of pairs, and the kernel that sums each token's results."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewright.ops.linear.dequantize_kernel import Stored, load_weights, stored_arguments
from tilewright.ops.linear.epilogue import SwiGlu
from tilewright.ops.moe.mixture import Addends, MixCall, Stack
from tilewright.ops.moe.routing_kernel import Blocks
from tilewright.ops.swiglu.kernel import gated
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import View, at, view


@dataclass(frozen=True)
class ExpertGemm:
    block: int  # pairs to a program
    features: int  # likewise
    step: int  # columns at a time
    warps: int
    stages: int

    @property
    def unit(self) -> int:
        """It multiplies a whole block, however few pairs that has."""
        return self.block

    def project(self, x: torch.Tensor, stack: Stack, blocks: Blocks, then: SwiGlu | None = None) -> torch.Tensor:
        """A row for each pair. x has a row for each pair, or for each token."""
        _, features, width = stack.matrices.shape
        out = x.new_empty((blocks.total, features if then is None else features // 2))
        expert_gemm.launch(
            x.device,
            (len(blocks.experts) * triton.cdiv(features, self.features),),
            x=view(x),
            **stored_arguments(stack.matrices, self.step),
            bias=None if stack.biases is None else view(stack.biases),
            out=out,
            experts=blocks.experts,
            pairs=blocks.pairs,
            used=blocks.used,
            terms=None if then is None else then.terms,
            PAIRS_PER_ROW=blocks.total // len(x),
            HEIGHT=features,
            WIDTH=width,
            BLOCK=self.block,
            FEATURES=self.features,
            num_warps=self.warps,
            num_stages=self.stages,
        )
        return out


@triton_kernel()
def expert_gemm(
    x: View,
    weight: Stored,
    bias: View | None,
    out: tl.tensor,
    experts: tl.tensor,
    pairs: tl.tensor | None,
    used: tl.tensor | None,
    terms: tl.tuple | None,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    FEATURES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    wait_then_let_next_start(OVERLAP)
    TILES: tl.constexpr = (HEIGHT + FEATURES - 1) // FEATURES
    block, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    expert = tl.load(experts + block)
    if pairs is None:
        pair = tl.where(tl.arange(0, BLOCK) == 0, block, -1)
    else:
        pair = tl.load(pairs + block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK))
        if block >= tl.load(used):
            return
    # Tensor cores want 64 rows on the left, and take only that side from registers, where unpacked weights are.
    PAIRS_LEFT: tl.constexpr = FORMAT == "plain" and BLOCK >= 64
    pair, feature = pair[:, None], own_rows(tile, FEATURES, HEIGHT, terms)
    sums = tl.zeros([BLOCK, FEATURES] if PAIRS_LEFT else [FEATURES, BLOCK], tl.float32)
    for start in steps(0, WIDTH, STEP):
        column = start + tl.arange(0, STEP)[None, :]
        inputs = tl.load(at(x, (pair // PAIRS_PER_ROW, column)), (pair >= 0) & (column < WIDTH), other=0.0)
        weights = load_weights(weight, (expert,), feature, start, WIDTH, FORMAT, GROUP, SPAN, STEP).to(inputs.dtype)
        if PAIRS_LEFT:
            sums = tl.dot(inputs, weights.T, sums, input_precision="ieee")
        else:
            sums = tl.dot(weights, inputs.T, sums, input_precision="ieee")
    if not PAIRS_LEFT:
        sums = sums.T
    if bias is not None:
        sums += tl.load(at(bias, (expert, feature))).to(tl.float32)[None, :]
    if terms is not None:
        gate, up = sums.reshape(BLOCK, FEATURES // 2, 2).split()
        sums = gated(gate, up, terms)
    OUT_WIDTH: tl.constexpr = HEIGHT if terms is None else HEIGHT // 2
    place = tile * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    tl.store(out + pair.to(tl.int64) * OUT_WIDTH + place, sums, (pair >= 0) & (place < OUT_WIDTH))


@triton.jit
def wait_then_let_next_start(OVERLAP: tl.constexpr) -> None:
    """In this order, so that the next kernel may read the choice of experts ahead of its own wait."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def own_rows(tile: tl.tensor, FEATURES: tl.constexpr, HEIGHT: tl.constexpr, terms: tl.tuple | None) -> tl.tensor:
    """Of an expert's matrix. A gate's row and the one that it gates lie side by side. The last row repeats."""
    row = tile * FEATURES + tl.arange(0, FEATURES)
    if terms is not None:
        row = row // 2 + row % 2 * (HEIGHT // 2)
    return tl.minimum(row, HEIGHT - 1)


def combine(results: torch.Tensor, call: MixCall, addends: Addends) -> torch.Tensor:
    (tokens, top_k), hidden = call.weights.shape, results.shape[1]
    out = results.new_empty((tokens, hidden))
    sum_experts.launch(
        out.device,
        (tokens, triton.cdiv(hidden, 512)),
        results=results,
        weights=view(call.weights),
        slots=call.slots,
        addends=viewed(addends),
        out=out,
        HIDDEN=hidden,
        TOP_K=top_k,
        BLOCK=512,
        num_warps=2,
    )
    return out


def viewed(addends: Addends) -> tuple[View | None, ...]:
    return tuple(None if tensor is None else view(tensor) for tensor in addends)


@triton_kernel(lengths=["slots"])
def sum_experts(
    results: tl.tensor,
    weights: View,
    slots: tl.tensor | None,
    addends: tl.tuple,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    token, feature = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = sum_of(addends, token, feature, feature < HIDDEN)
    mixed = tl.zeros_like(total)
    for choice in tl.static_range(TOP_K):
        result = tl.load(results + (token * TOP_K + choice) * HIDDEN + feature, feature < HIDDEN)
        mixed += tl.load(at(weights, (token, choice))).to(tl.float32) * result.to(tl.float32)
    if slots is not None:  # padding's results were never written
        mixed = tl.where(tl.load(slots + token) < 0, 0.0, mixed)
    tl.store(out + token * HIDDEN + feature, total + mixed, feature < HIDDEN)


@triton.jit
def sum_of(addends: tl.tuple, token: tl.tensor, feature: tl.tensor, exists: tl.tensor) -> tl.tensor:
    residual, shared, shared_gate = addends
    total = tl.zeros(feature.shape, tl.float32)
    if shared is not None:
        total = tl.load(at(shared, (token, feature)), exists).to(tl.float32)
    if shared_gate is not None:
        total *= tl.sigmoid(tl.load(at(shared_gate, (token,))).to(tl.float32))
    if residual is not None:
        total += tl.load(at(residual, (token, feature)), exists).to(tl.float32)
    return total
