"""Decoding: all that a DeltaNet layer does between its projections, in one kernel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.delta.reference import MixCall
from tilewright.ops.delta.rule import advance, unit
from tilewright.ops.delta.sequences import load_state, slot_of
from tilewright.runtime.faults import Fault
from tilewright.runtime.prepared import Launcher, Prepared
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import View, at, view

NO_SUCH_SLOT = Fault("gated_delta_step: state_indices named a slot that does not exist")
TUNE = {"warps": 8}


def launch(*arguments: Any) -> Tensor:
    call = MixCall(*arguments)
    indices = None if call.sources is None else call.sources.contiguous()
    out, (slots, heads, _, _) = call.z.new_empty(call.z.shape), call.state.shape
    tickets = out.new_zeros((slots, call.key_heads), dtype=torch.int64) if call.key_heads < heads else None
    decode(out, *call._replace(sources=indices, targets=indices, tickets=tickets))
    return out


def _prepare(out: Tensor, *fields: Any) -> Launcher:
    call, fault, viewed = MixCall(*fields), NO_SUCH_SLOT.flag(out.device), MixCall._fields.index("eps")
    slots, heads, dim, v_dim = call.state.shape
    block_dim, block_v = triton.next_power_of_2(dim), triton.next_power_of_2(v_dim)
    step = delta_step.prepare(
        out.device,
        (len(out) // call.depth * heads,),
        *map(view, (out, *fields[:viewed])),
        sources=call.sources,
        targets=call.targets,
        tickets=call.tickets,
        fault=fault,
        depth=call.depth,
        slots=slots,
        eps=call.eps,
        KEY_HEADS=call.key_heads,
        GROUP=heads // call.key_heads,
        DIM=dim,
        V_DIM=v_dim,
        WIDTH=call.conv_weight.shape[1],
        BLOCK_DIM=block_dim,
        BLOCK_V=block_v,
        IN_MODEL=call.bounds is not None,
        num_warps=TUNE["warps"] if block_dim * block_v > 4096 else 4,
    )

    def run(out: Tensor, *fields: Any) -> None:
        call = MixCall(*fields)
        step(out, *fields[:viewed], call.sources, call.targets, call.tickets, fault)

    return run


decode = Prepared(_prepare)


@triton_kernel(lengths=["depth", "slots", "sources", "targets"])
def delta_step(
    out: View,
    qkv: View,
    z: View,
    a: View,
    b: View,
    states: View,
    conv_states: View,
    conv_weight: View,
    A_log: View,
    dt_bias: View,
    norm_weight: View,
    sources: tl.tensor | None,
    targets: tl.tensor | None,
    tickets: tl.tensor | None,
    fault: tl.tensor,
    depth: tl.tensor,
    slots: tl.tensor,
    eps: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
    IN_MODEL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one head of a sequence through its `depth` tokens.

    In a model, no kernel that may still be running writes the states, the slots or the weights, so they load early.
    """
    if not IN_MODEL:
        follow_previous_kernel(OVERLAP)
    sequence, head = tl.program_id(0) // (KEY_HEADS * GROUP), tl.program_id(0) % (KEY_HEADS * GROUP)
    source = slot_of(sequence, sources)
    tl.store(fault, 1, source >= slots)
    source = tl.where(source < slots, source, -1)
    d, feature = tl.arange(0, BLOCK_DIM), tl.arange(0, BLOCK_V)
    in_q, in_v, in_state = d < DIM, feature < V_DIM, (d[:, None] < DIM) & (feature[None, :] < V_DIM)
    of_q = head // GROUP * DIM + d
    of_k, of_v = KEY_HEADS * DIM + of_q, 2 * KEY_HEADS * DIM + head * V_DIM + feature

    state = load_state(states, source, (head, d[:, None], feature[None, :]), in_state)
    past_q = _taps(conv_states, (source, of_q), in_q & (source >= 0), WIDTH)
    past_k = _taps(conv_states, (source, of_k), in_q & (source >= 0), WIDTH)
    past_v = _taps(conv_states, (source, of_v), in_v & (source >= 0), WIDTH)
    weights_q, weights_k = _taps(conv_weight, (of_q,), in_q, WIDTH), _taps(conv_weight, (of_k,), in_q, WIDTH)
    weights_v = _taps(conv_weight, (of_v,), in_v, WIDTH)
    decay_rate, bias = decay_weights(A_log, dt_bias, head, True)
    norm = tl.load(at(norm_weight, (feature,)), in_v).to(tl.float32)
    # A group's heads all read the past of its q and k. Only the last to have done so may overwrite that.
    is_last = True
    if GROUP > 1:
        tl.debug_barrier()
        ticket = tl.atomic_add(tickets + source * KEY_HEADS + head // GROUP, 1, source >= 0)
        is_last = ticket % GROUP == GROUP - 1
    if IN_MODEL:
        follow_previous_kernel(OVERLAP)

    for row in steps(sequence * depth, (sequence + 1) * depth, 1):
        target = slot_of(row, targets)
        q, k = tl.load(at(qkv, (row, of_q)), in_q, other=0.0), tl.load(at(qkv, (row, of_k)), in_q, other=0.0)
        v, gate = tl.load(at(qkv, (row, of_v)), in_v, other=0.0), tl.load(at(z, (row, head, feature)), in_v)
        g, beta = gates(tl.load(at(a, (row, head))), tl.load(at(b, (row, head))), decay_rate, bias)
        result = tl.zeros((BLOCK_V,), tl.float32)
        if (target >= 0) & (target < slots):
            past_q, past_k, past_v = _shifted(past_q, q), _shifted(past_k, k), _shifted(past_v, v)
            query, key = unit(_convolved(past_q, weights_q)), unit(_convolved(past_k, weights_k))
            state, result = advance(state, query * DIM**-0.5, key, _convolved(past_v, weights_v), g, beta)
            tl.store(at(states, (target, head, d[:, None], feature[None, :])), state, in_state)
            writes_shared = tl.where(target == source, is_last, head % GROUP == 0)
            for tap in tl.static_range(WIDTH):
                tl.store(at(conv_states, (target, of_q, tap)), past_q[tap], in_q & writes_shared)
                tl.store(at(conv_states, (target, of_k, tap)), past_k[tap], in_q & writes_shared)
                tl.store(at(conv_states, (target, of_v, tap)), past_v[tap], in_v)
            result = gated_norm(result, gate, norm, eps, V_DIM)
        tl.store(at(out, (row, head, feature)), result, in_v)


@triton.jit
def _shifted(past: tl.tuple, newest: tl.tensor) -> tl.tuple:
    shifted: tl.tuple = ()
    for tap in tl.static_range(1, len(past)):
        shifted = shifted + (past[tap],)  # noqa: RUF005
    return shifted + (newest.to(tl.float32),)  # noqa: RUF005


@triton.jit
def _taps(tensor: View, index: tl.tuple, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """`tensor[*index, tap]` for each tap."""
    taps: tl.tuple = ()
    for tap in tl.static_range(WIDTH):
        pointers = at(tensor, index) + tl.cast(tap, tl.int64) * tensor.strides[len(index)]
        taps = taps + (tl.load(pointers, inside, other=0.0).to(tl.float32),)  # noqa: RUF005
    return taps


@triton.jit
def _convolved(inputs: tl.tuple, weights: tl.tuple) -> tl.tensor:
    total = inputs[0] * weights[0]
    for tap in tl.static_range(1, len(weights)):
        total += inputs[tap] * weights[tap]
    return total * tl.sigmoid(total)


@triton.jit
def decay_weights(A_log: View, dt_bias: View, head: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    rate = tl.exp(tl.load(at(A_log, (head,)), inside).to(tl.float32))
    return rate, tl.load(at(dt_bias, (head,)), inside).to(tl.float32)


@triton.jit
def gates(a: tl.tensor, b: tl.tensor, decay_rate: tl.tensor, bias: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """g and beta. The softplus divides by what 1 + x was rounded to, so that a small one keeps its digits."""
    a = a.to(tl.float32) + bias
    x = tl.exp(-tl.abs(a))
    rounded = tl.maximum(1 + x, 1 + 2.0**-23)
    softplus = tl.where(a < 0, 0.0, a) + tl.log(rounded) * x / (rounded - 1)
    return -decay_rate * softplus, tl.sigmoid(b.to(tl.float32))


@triton.jit
def gated_norm(x: tl.tensor, gate: tl.tensor, weight: tl.tensor, eps: tl.tensor, V_DIM: tl.constexpr) -> tl.tensor:
    gate = gate.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / V_DIM + eps) * weight * gate * tl.sigmoid(gate)
