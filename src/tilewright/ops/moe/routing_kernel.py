"""Two kernels: one chooses each token's experts, and the other groups the choices by expert."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.ops.moe.mixture import MixCall, Routing
from tilewright.runtime.faults import Fault
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import View, at, view
from tilewright.runtime.tuning.tunable import rounded

BAD_EXPERT = Fault("moe: an index in experts was negative, or past the last expert")
_LOWEST = tl.constexpr(-(2**31))


def launch(logits: torch.Tensor, selection_bias: torch.Tensor | None, *fields: Any) -> list[torch.Tensor]:
    return route(logits, Routing(logits.shape[1], *fields), selection_bias, None)


def unfilled_choices(logits: torch.Tensor, top_k: int) -> list[torch.Tensor]:
    """For the experts and their weights."""
    return [logits.new_empty((len(logits), top_k), dtype=dtype) for dtype in (torch.int32, torch.float32)]


def route(
    logits: torch.Tensor, routing: Routing, selection_bias: torch.Tensor | None, expert_scales: torch.Tensor | None
) -> list[torch.Tensor]:
    (experts, weights), members = unfilled_choices(logits, routing.top_k), routing.experts // routing.groups
    choose_experts.launch(
        logits.device,
        (len(logits),),
        logits=view(logits),
        selection_bias=None if selection_bias is None else view(selection_bias),
        expert_scales=expert_scales,
        experts=experts,
        weights=weights,
        scale=float(routing.scale),
        TOP_K=routing.top_k,
        SIGMOID=routing.sigmoid,
        RENORMALIZE=routing.renormalize,
        GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups,
        MEMBERS=members,
        ROWS=rounded(routing.groups),
        COLUMNS=rounded(members),
        num_warps=1 if routing.experts <= 512 else 4,  # one warp finds a maximum with one instruction
    )
    return [experts, weights]


@triton_kernel()
def choose_experts(
    logits: View,
    selection_bias: View | None,
    expert_scales: tl.tensor | None,
    experts: tl.tensor,
    weights: tl.tensor,
    scale: float,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,  # of a group
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    token, place = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS * COLUMNS)
    expert = place if MEMBERS == COLUMNS else place // COLUMNS * MEMBERS + place % COLUMNS
    exists = (place < GROUPS * COLUMNS) & (place % COLUMNS < MEMBERS)
    keys = tl.load(at(logits, (token, expert)), exists, other=-float("inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(keys)
    else:
        scores = tl.exp(keys - tl.max(keys))
        scores /= tl.sum(scores)
    if selection_bias is not None:
        keys = scores + tl.load(at(selection_bias, (expert,)), exists).to(tl.float32)
    elif GROUPS > 1:
        keys = scores
    if GROUPS > 1:
        grouped = tl.where(exists, keys, -float("inf")).reshape(ROWS, COLUMNS)
        best, leader = tl.max(grouped, 1, return_indices=True)
        second = tl.max(tl.where(tl.arange(0, COLUMNS)[None, :] == leader[:, None], -float("inf"), grouped), 1)
        kept = ranks_of(best + second, tl.arange(0, ROWS) < GROUPS, TOP_GROUPS) < TOP_GROUPS
        keys = tl.where(kept[:, None], grouped, -float("inf")).reshape(ROWS * COLUMNS)
    rank = ranks_of(keys, exists, TOP_K)
    chosen = rank < TOP_K
    tl.store(experts + token * TOP_K + rank, expert, chosen)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    if expert_scales is not None:
        scores *= tl.load(expert_scales + expert, exists).to(tl.float32)
    tl.store(weights + token * TOP_K + rank, scores * scale, chosen)


@triton.jit
def ranks_of(keys: tl.tensor, exists: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Of the `count` largest, from 0, and `count` for the rest. NaN is the largest, and a tie goes to the first."""
    bits = tl.where(keys == 0, 0, tl.where(keys == keys, keys.to(tl.int32, bitcast=True), 0x7FFFFFFF))
    remaining = tl.where(exists, bits ^ (bits >> 31 & 0x7FFFFFFF), _LOWEST)
    place, ranks = tl.arange(0, keys.shape[0]), tl.full(keys.shape, count, tl.int32)
    for rank in steps(0, count, 1):
        is_best = place == tl.min(tl.where(remaining == tl.max(remaining), place, keys.shape[0]))
        ranks, remaining = tl.where(is_best, rank, ranks), tl.where(is_best, _LOWEST, remaining)
    return ranks


class Blocks(NamedTuple):
    """A pair is a token and one of its experts, numbered as they lie in `experts`. A block is some pairs of one expert.

    Without `pairs` and `used`, each pair is a block of its own.
    """

    total: int  # of pairs
    experts: torch.Tensor  # (blocks,)
    pairs: torch.Tensor | None = None  # (blocks, size), where -1 fills the end of a block
    used: torch.Tensor | None = None  # (1,): the blocks in use, which come first


def group(call: MixCall, *, size: int, unit: int) -> Blocks:
    """An expert's pairs are shared out among as few blocks as hold them, as evenly as whole units allow."""
    experts, expert_count, total = call.experts, call.down.matrices.shape[0], call.experts.numel()
    most = min(total, total // size + expert_count)
    owners, pairs, used = (experts.new_empty(shape, dtype=torch.int32) for shape in [(most,), (most, size), (1,)])
    step = 512 if total <= 2048 else 4096
    group_by_expert.launch(
        experts.device,
        (expert_count,),
        experts=experts.contiguous(),
        slots=call.slots,
        owners=owners,
        pairs=pairs,
        used=used,
        fault=BAD_EXPERT.flag(experts.device),
        total=total,
        TOP_K=experts.shape[1],
        SIZE=size,
        UNIT=unit,
        PLACES=rounded(size),
        BINS=max(rounded(expert_count), 32),
        STEP=step,
        num_warps=4 if step == 512 else 16,
    )
    return Blocks(total, owners, pairs, used)


@triton_kernel(lengths=["slots", "total"])
def group_by_expert(
    experts: tl.tensor,
    slots: tl.tensor | None,
    owners: tl.tensor,
    pairs: tl.tensor,
    used: tl.tensor,
    fault: tl.tensor,
    total: tl.tensor,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    UNIT: tl.constexpr,
    PLACES: tl.constexpr,
    BINS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program lists one expert's pairs. Each counts all the experts' for itself, so none waits for another."""
    follow_previous_kernel(OVERLAP)
    own, count, bins = tl.program_id(0), tl.num_programs(0), tl.arange(0, BINS)
    sizes = tl.zeros([BINS], tl.int32)
    for start in steps(0, total, STEP):
        pair = start + tl.arange(0, STEP)
        expert = checked_expert(tl.load(experts + pair, pair < total, other=0), count, fault)
        sizes += tl.histogram(expert, BINS, mask=_is_wanted(pair, total, slots, TOP_K))
    needed = (sizes + SIZE - 1) // SIZE
    first = tl.sum(tl.where(bins < own, needed, 0)).to(tl.int64)
    tl.store(used, tl.sum(needed), own == 0)
    size = tl.sum(tl.where(bins == own, sizes, 0))
    blocks = (size + SIZE - 1) // SIZE
    share = SIZE if UNIT == SIZE else tl.maximum(tl.cdiv(size, tl.maximum(blocks, 1) * UNIT), 1) * UNIT
    for block in steps(0, blocks, 1):
        spare = tl.minimum(size - block * share, share) + tl.arange(0, PLACES)
        tl.store(pairs + (first + block) * SIZE + spare, -1, spare < SIZE)
        tl.store(owners + first + block, own)

    listed = 0
    for start in steps(0, total, STEP):
        pair = start + tl.arange(0, STEP)
        expert = tl.minimum(tl.maximum(tl.load(experts + pair, pair < total, other=0), 0), count - 1)
        is_own = _is_wanted(pair, total, slots, TOP_K) & (expert == own)
        place = listed + tl.cumsum(is_own.to(tl.int32)) - 1
        tl.store(pairs + (first + place // share) * SIZE + place % share, pair, is_own)
        listed += tl.sum(is_own.to(tl.int32))


@triton.jit
def _is_wanted(pair: tl.tensor, total: tl.tensor, slots: tl.tensor | None, TOP_K: tl.constexpr) -> tl.tensor:
    """Padding's pairs are not, but for the very first, since the GEMMs count on having a block."""
    wanted = pair < total
    if slots is not None:
        wanted &= (tl.load(slots + pair // TOP_K, wanted, other=-1) >= 0) | (pair == 0)
    return wanted


@triton.jit
def checked_expert(index: tl.tensor, count: tl.tensor, fault: tl.tensor) -> tl.tensor:
    """The nearest that exists."""
    nearest = tl.minimum(tl.maximum(index, 0), count - 1).to(tl.int32)
    tl.store(fault + 0 * nearest, 1, nearest != index)
    return nearest
