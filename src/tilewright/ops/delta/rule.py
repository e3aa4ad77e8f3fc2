"""Launches the gated delta rule: in chunks where tensor cores can serve it, and else a token at a time."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.delta import chunked
from tilewright.ops.delta.reference import RuleCall
from tilewright.ops.delta.chunked import UNIT_EPS
from tilewright.ops.delta.sequences import LENGTHS, check_bounds, load_state, most_chunks, slot_of, span_of
from tilewright.runtime.device import gpu_of
from tilewright.runtime.faults import Fault
from tilewright.runtime.prepared import Launcher, Prepared
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import View, at, view

CHUNK = chunked.CHUNK.value
LARGEST_CHUNKED_DIM = 128
BAD_BOUNDS = Fault("gated_delta_rule: cu_seqlens did not rise from 0 to the number of tokens")
TUNE: dict[str, Any] = {"block_v": 64, "warps": 4, "stages": 3, "solve_warps": 4, "maxnreg": None, "form": 0}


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
    keys: dict[str, Any] = {"q": view(q), "k": view(k), "g": view(g), "beta": view(beta)}
    keys |= {"group": heads // q.shape[2], "scale": scale, "NORMALIZE": normalize}
    values: dict[str, Any] = {"v": view(v), "out": view(out), "initial": None if initial is None else view(initial)}
    values |= {"final": view(final), "sources": sources, "targets": targets, "fault": fault, "V_DIM": v_dim}
    both: dict[str, Any] = {"bounds": bounds, "sequences": call.sequences, "tokens": tokens, "heads": heads}
    both |= {"DIM": dim, "BLOCK_DIM": block_dim}

    if q.dtype == torch.float32 or dim > LARGEST_CHUNKED_DIM or (bounds is None and tokens == 1):
        grid = (call.sequences * heads * triton.cdiv(v_dim, 32),)
        recur = delta_tokens.prepare(device, grid, **keys, **values, **both, BLOCK_V=32)
        return lambda *arguments: recur(*arguments[:-2], fault)

    count = most_chunks(bounds, call.sequences, tokens, CHUNK) * heads

    def workspace(like: Tensor) -> tuple[Tensor, Tensor]:
        return like.new_empty((count, CHUNK, 3 * block_dim + CHUNK)), like.new_empty((count,), dtype=torch.float32)

    both["solutions"], both["decays"] = workspace(q)
    solve = chunked.delta_solve.prepare(device, (count,), **keys, **both, num_warps=TUNE["solve_warps"], maxnreg=TUNE["maxnreg"])
    block_v = min(TUNE["block_v"], max(16, triton.next_power_of_2(v_dim)))
    stages = min(TUNE["stages"], max(1, gpu_of(device).sm.shared_bytes_per_block // (70 << 10)))
    grid = (call.sequences * heads * triton.cdiv(v_dim, block_v),)
    walk = chunked.delta_chunks.prepare(device, grid, **values, **both, BLOCK_V=block_v, STAGES=stages, FORM=TUNE["form"], num_stages=stages, num_warps=TUNE["warps"])

    def run(out: Tensor, final: Tensor, sources: Tensor | None, targets: Tensor | None, *fields: Any) -> None:
        q, k, v, g, beta, initial, bounds, _, _ = fields
        solutions, decays = workspace(q)
        solve(q, k, g, beta, bounds, solutions, decays)
        walk(out, final, sources, targets, v, initial, bounds, fault, solutions, decays)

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
        gate = tl.load(at(g, (row, token, head))).to(tl.float32)
        rate = tl.load(at(beta, (row, token, head))).to(tl.float32)
        if NORMALIZE:
            query, key = unit(query), unit(key)
        state, result = advance(state, query * scale, key, value, gate, rate)
        tl.store(at(out, (row, token, head, feature)), result, feature < V_DIM)
    tl.store(at(final, (slot_of(sequence, targets), head, channel[:, None], feature[None, :])), state, in_state)


@triton.jit
def unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + UNIT_EPS)


@triton.jit
def advance(
    state: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, g: tl.tensor, beta: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The state after one token, and the token's output."""
    # A sum of one term, which keeps Triton from working q and k out anew in every thread that multiplies by them.
    q, k = tl.sum(q[None, :], 0), tl.sum(k[None, :], 0)
    state *= exp(g)
    state += k[:, None] * (beta * (v - tl.sum(k[:, None] * state, 0)))[None, :]
    return state, tl.sum(q[:, None] * state, 0)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Rounded correctly. A slow decay is applied thousands of times, and so would the bias of `tl.exp` be."""
    return tl.exp(x.to(tl.float64)).to(tl.float32)
