"""Launches the gated delta rule: in chunks where tensor cores can serve it, and else a token at a time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.delta import chunked
from tilewright.ops.delta.chunked import UNIT_EPS
from tilewright.ops.delta.reference import RuleCall
from tilewright.ops.delta.sequences import LENGTHS, check_bounds, load_state, most_chunks, slot_of, span_of
from tilewright.runtime.device import gpu_of
from tilewright.runtime.faults import Fault
from tilewright.runtime.prepared import Launcher, Prepared
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import View, at, view

CHUNK = chunked.CHUNK.value
LARGEST_CHUNKED_DIM = 128
STAGE_BYTES = 70 << 10  # of shared memory for each chunk on its way
BAD_BOUNDS = Fault("gated_delta_rule: cu_seqlens did not rise from 0 to the number of tokens")


def launch(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = RuleCall(*arguments)
    out, final = call.empty_results()
    run_rule(out, final, None, None, *call._replace(bounds=None if call.bounds is None else call.bounds.contiguous()))
    return out, final


def _prepare(out: Tensor, final: Tensor, sources: Tensor | None, targets: Tensor | None, *fields: Any) -> Launcher:
    """Sequence i goes from `initial[sources[i]]` to `final[targets[i]]`, or without those, from and to slot i."""
    q, k, v, g, beta, initial, bounds, scale, normalize = call = RuleCall(*fields)
    (_, tokens, heads, v_dim), dim, device, fault = v.shape, q.shape[3], q.device, BAD_BOUNDS.flag(q.device)
    block_dim, scale = max(16, triton.next_power_of_2(dim)), dim**-0.5 if scale is None else scale
    # The parameters of `delta_solve`, of `delta_chunks`, and of both. `delta_tokens` has them all.
    keys: dict[str, Any] = {"g": view(g), "beta": view(beta), "scale": scale, "NORMALIZE": normalize}
    values: dict[str, Any] = {"v": view(v), "out": view(out), "initial": None if initial is None else view(initial)}
    values |= {"final": view(final), "sources": sources, "targets": targets, "fault": fault, "V_DIM": v_dim}
    both: dict[str, Any] = {"bounds": bounds, "sequences": call.sequences, "tokens": tokens, "heads": heads}
    both |= {"q": view(q), "k": view(k), "group": heads // q.shape[2], "DIM": dim, "BLOCK_DIM": block_dim}

    if q.dtype == torch.float32 or dim > LARGEST_CHUNKED_DIM or (bounds is None and tokens == 1):
        grid = (call.sequences * heads * triton.cdiv(v_dim, 32),)
        recur = delta_tokens.prepare(device, grid, **keys, **values, **both, BLOCK_V=32)
        return lambda *arguments: recur(*arguments[:-2], fault)

    count = most_chunks(bounds, call.sequences, tokens, CHUNK) * heads

    def workspace(like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        writes = like.new_empty((count, CHUNK, block_dim), dtype=torch.float16)
        factors = like.new_empty((count, chunked.FACTORS.value), dtype=torch.float32)
        return writes, like.new_empty((count, CHUNK, CHUNK)), factors

    both["writes"], both["reads"], both["factors"] = workspace(q)
    solve = chunked.delta_solve.prepare(device, (count,), **keys, **both)
    # A sequence's chunks go one after another, so with few sequences, narrower blocks put more of the card to work.
    block_v = 64 if call.sequences * heads * triton.cdiv(v_dim, 32) > gpu_of(device).sm_count else 32
    stages = gpu_of(device).sm.shared_bytes_per_block // STAGE_BYTES
    grid = (call.sequences * heads * triton.cdiv(v_dim, block_v),)
    walk = chunked.delta_chunks.prepare(
        device, grid, **values, **both, BLOCK_V=block_v, STAGES=stages, num_stages=stages
    )

    def run(out: Tensor, final: Tensor, sources: Tensor | None, targets: Tensor | None, *fields: Any) -> None:
        q, k, v, g, beta, initial, bounds, _, _ = fields
        solutions = workspace(q)
        solve(q, k, g, beta, bounds, *solutions)
        walk(out, final, sources, targets, q, k, v, initial, bounds, fault, *solutions)

    return run


run_rule = Prepared(_prepare)


@triton_kernel(lengths=LENGTHS)
def delta_tokens(
    out: View,
    final: View,
    sources: tl.tensor | None,
    targets: tl.tensor | None,
    q: View,
    k: View,
    v: View,
    g: View,
    beta: View,
    initial: View | None,
    bounds: tl.tensor | None,
    fault: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    scale: tl.tensor,
    NORMALIZE: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    BLOCKS: tl.constexpr = (V_DIM + BLOCK_V - 1) // BLOCK_V
    sequence, head = tl.program_id(0) // BLOCKS // heads, tl.program_id(0) // BLOCKS % heads
    check_bounds(fault, sequence, bounds, sequences, tokens)
    row, start, stop, _ = span_of(sequence, bounds, tokens, 1)
    channel, feature = tl.arange(0, BLOCK_DIM), tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    in_state = (channel[:, None] < DIM) & (feature[None, :] < V_DIM)
    state = load_state(initial, slot_of(sequence, sources), (head, channel[:, None], feature[None, :]), in_state)
    for token in steps(start, stop, 1):
        query = tl.load(at(q, (row, token, head // group, channel)), channel < DIM, other=0.0).to(tl.float32)
        key = tl.load(at(k, (row, token, head // group, channel)), channel < DIM, other=0.0).to(tl.float32)
        value = tl.load(at(v, (row, token, head, feature)), feature < V_DIM, other=0.0).to(tl.float32)
        rate = tl.load(at(beta, (row, token, head))).to(tl.float32)
        if NORMALIZE:
            query *= tl.rsqrt(tl.sum(query * query) + UNIT_EPS)
            key *= tl.rsqrt(tl.sum(key * key) + UNIT_EPS)
        # A slow decay is applied thousands of times, and so would be the bias of `tl.exp` in float32.
        state *= tl.exp(tl.load(at(g, (row, token, head))).to(tl.float64)).to(tl.float32)
        state += key[:, None] * (rate * (value - tl.sum(key[:, None] * state, 0)))[None, :]
        tl.store(at(out, (row, token, head, feature)), scale * tl.sum(query[:, None] * state, 0), feature < V_DIM)
    tl.store(at(final, (slot_of(sequence, targets), head, channel[:, None], feature[None, :])), state, in_state)
