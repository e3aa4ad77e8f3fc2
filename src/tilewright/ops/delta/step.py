"""All that a DeltaNet layer does between its projections, on a GPU: one kernel to decode, and four to prefill."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.delta.api import WIDEST_CONVOLUTION
from tilewright.ops.delta.rule import advance, run_rule, unit
from tilewright.ops.delta.sequences import LENGTHS, load_state, most_chunks, owner_of, slot_of, span_of
from tilewright.runtime.faults import Fault
from tilewright.runtime.prepared import Launcher, Prepared
from tilewright.runtime.triton_kernel import follow_previous_kernel, steps, triton_kernel
from tilewright.runtime.triton_view import View, at, view

WIDEST = tl.constexpr(WIDEST_CONVOLUTION)
NO_SUCH_SLOT = Fault("gated_delta_step: state_indices named a slot that does not exist")
CONVOLVED_TOKENS, CONVOLVED_CHANNELS, GATED_HEADS = 32, 128, 16  # by one program
TUNE = {"warps": 8}


def launch(qkv: Tensor, z: Tensor, a: Tensor, b: Tensor, state: Tensor, *others: Any) -> Tensor:
    *kept, indices = others
    slots, heads, dim, v_dim = state.shape
    key_heads, out = (qkv.shape[1] - heads * v_dim) // (2 * dim), z.new_empty(z.shape)
    tickets = qkv.new_zeros((slots, key_heads), dtype=torch.int64) if key_heads < heads else None
    indices = None if indices is None else indices.contiguous()
    _decode(out, qkv, z, a, b, state, *kept, indices, indices, tickets, 1, False)
    return out


def mix(qkv: Tensor, z: Tensor, a: Tensor, b: Tensor, *others: Any) -> Tensor:
    """As `reference.mix`."""
    *kept, sources, targets, tickets, depth, bounds = others
    out, rows = z.new_empty(z.shape), len(targets) - (len(bounds) - 1)
    if rows:
        _decode(*(x[:rows] for x in (out, qkv, z, a, b)), *kept, sources, targets, tickets, depth, True)
    if rows < len(qkv):
        _prefill(*(x[rows:] for x in (out, qkv, z, a, b)), *kept, sources[rows // depth :], targets[rows:], bounds)
    return out


def _prepare_decode(*arguments: Any) -> Launcher:
    *tensors, eps, sources, targets, tickets, depth, in_model = arguments
    _, qkv, _, _, _, state, conv_state, *_ = tensors
    slots, heads, dim, v_dim = state.shape
    key_heads, fault = (qkv.shape[1] - heads * v_dim) // (2 * dim), NO_SUCH_SLOT.flag(qkv.device)
    block_dim, block_v = triton.next_power_of_2(dim), triton.next_power_of_2(v_dim)
    step = delta_step.prepare(
        qkv.device,
        (len(qkv) // depth * heads,),
        *map(view, tensors),
        sources=sources,
        targets=targets,
        tickets=tickets,
        fault=fault,
        depth=depth,
        slots=slots,
        eps=eps,
        KEY_HEADS=key_heads,
        GROUP=heads // key_heads,
        DIM=dim,
        V_DIM=v_dim,
        WIDTH=conv_state.shape[2],
        BLOCK_DIM=block_dim,
        BLOCK_V=block_v,
        IN_MODEL=in_model,
        num_warps=TUNE["warps"] if block_dim * block_v > 4096 else 4,
    )
    return lambda *arguments: step(*arguments[: 10 + 1], *arguments[12:15], fault)


_decode = Prepared(_prepare_decode)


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
    decay_rate, bias = _decay_weights(A_log, dt_bias, head, True)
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
        g, beta = _gates(tl.load(at(a, (row, head))), tl.load(at(b, (row, head))), decay_rate, bias)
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
            result = _gated_norm(result, gate, norm, eps, V_DIM)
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
def _decay_weights(A_log: View, dt_bias: View, head: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    rate = tl.exp(tl.load(at(A_log, (head,)), inside).to(tl.float32))
    return rate, tl.load(at(dt_bias, (head,)), inside).to(tl.float32)


@triton.jit
def _gates(a: tl.tensor, b: tl.tensor, decay_rate: tl.tensor, bias: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """g and beta. The softplus divides by what 1 + x was rounded to, so that a small one keeps its digits."""
    a = a.to(tl.float32) + bias
    x = tl.exp(-tl.abs(a))
    rounded = tl.maximum(1 + x, 1 + 2.0**-23)
    softplus = tl.where(a < 0, 0.0, a) + tl.log(rounded) * x / (rounded - 1)
    return -decay_rate * softplus, tl.sigmoid(b.to(tl.float32))


@triton.jit
def _gated_norm(x: tl.tensor, gate: tl.tensor, weight: tl.tensor, eps: tl.tensor, V_DIM: tl.constexpr) -> tl.tensor:
    gate = gate.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / V_DIM + eps) * weight * gate * tl.sigmoid(gate)


def _prepare_prefill(*arguments: Any) -> Launcher:
    out, qkv, z, a, b, state, conv_state, conv_weight, A_log, dt_bias, norm_weight, eps, sources, targets, bounds = (
        arguments
    )
    (tokens, channels), (_, heads, dim, v_dim), width = qkv.shape, state.shape, conv_state.shape[2]
    keys, sequences = (channels - heads * v_dim) // 2, len(bounds) - 1

    def workspace(like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        g, beta = (like.new_empty((1, tokens, heads), dtype=torch.float32) for _ in range(2))
        return like.new_empty((1, tokens, channels)), g, beta

    convolve = delta_convolve.prepare(
        qkv.device,
        (most_chunks(bounds, sequences, tokens, CONVOLVED_TOKENS) * triton.cdiv(channels, CONVOLVED_CHANNELS),),
        *map(view, (qkv, a, b, conv_state, conv_weight, A_log, dt_bias, *workspace(qkv))),
        sources=sources,
        targets=targets,
        bounds=bounds,
        sequences=sequences,
        tokens=tokens,
        HEADS=heads,
        CHANNELS=channels,
        WIDTH=width,
        BLOCK_TOKENS=CONVOLVED_TOKENS,
        BLOCK_CHANNELS=CONVOLVED_CHANNELS,
        BLOCK_HEADS=triton.next_power_of_2(heads),
    )
    gate = delta_gate.prepare(
        qkv.device,
        (tokens, triton.cdiv(heads, GATED_HEADS)),
        *map(view, (out, z, norm_weight)),
        eps=eps,
        HEADS=heads,
        V_DIM=v_dim,
        BLOCK_HEADS=GATED_HEADS,
        BLOCK_V=triton.next_power_of_2(v_dim),
    )

    def run(out: Tensor, qkv: Tensor, z: Tensor, a: Tensor, b: Tensor, state: Tensor, *others: Any) -> None:
        *convolution, norm_weight, _, sources, targets, bounds = others
        convolved, g, beta = workspace(qkv)
        convolve(qkv, a, b, *convolution, convolved, g, beta, sources, targets, bounds)
        q, k, v = convolved.split([keys, keys, heads * v_dim], 2)
        q, k, v = q.unflatten(2, (-1, dim)), k.unflatten(2, (-1, dim)), v.unflatten(2, (-1, v_dim))
        run_rule(q, k, v, g, beta, out[None], state, state, sources, targets, bounds, None, True)
        gate(out, z, norm_weight)

    return run


_prefill = Prepared(_prepare_prefill)


@triton_kernel(lengths=LENGTHS)
def delta_convolve(
    qkv: View,
    a: View,
    b: View,
    conv_states: View,
    conv_weight: View,
    A_log: View,
    dt_bias: View,
    convolved: View,
    g: View,
    beta: View,
    sources: tl.tensor,
    targets: tl.tensor,
    bounds: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The rule's inputs. Only a sequence's first block reads its past inputs, so that one also replaces them."""
    follow_previous_kernel(OVERLAP)
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS
    chunk, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    sequence = owner_of(chunk, bounds, sequences, tokens, BLOCK_TOKENS)
    _, start, stop, first_chunk = span_of(sequence, bounds, tokens, BLOCK_TOKENS)
    token = start + (chunk - first_chunk) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    channel = block * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    inside = (token < stop) & (channel < CHANNELS)
    weights, total = _taps(conv_weight, (channel,), channel < CHANNELS, WIDTH), tl.zeros(inside.shape, tl.float32)
    if chunk == first_chunk:
        source = tl.load(sources + sequence)
        for tap in tl.static_range(WIDTH):
            total += (
                _inputs(qkv, conv_states, source, start, token + tap - WIDTH + 1, channel, inside, WIDTH) * weights[tap]
            )
        last = tl.arange(0, WIDEST)[:, None]
        kept = (last < WIDTH) & (channel < CHANNELS)
        newest = _inputs(qkv, conv_states, source, start, last + stop - WIDTH, channel, kept, WIDTH)
        tl.debug_barrier()
        tl.store(at(conv_states, (tl.load(targets + sequence), channel, last)), newest, kept)
    else:
        for tap in tl.static_range(WIDTH):
            total += tl.load(at(qkv, (token + tap - WIDTH + 1, channel)), inside).to(tl.float32) * weights[tap]
    tl.store(at(convolved, (0, token, channel)), total * tl.sigmoid(total), inside)
    if block == 0:
        head = tl.arange(0, BLOCK_HEADS)[None, :]
        wanted = (token < stop) & (head < HEADS)
        decay_rate, bias = _decay_weights(A_log, dt_bias, head, head < HEADS)
        own_a, own_b = tl.load(at(a, (token, head)), wanted), tl.load(at(b, (token, head)), wanted)
        own_g, own_beta = _gates(own_a, own_b, decay_rate, bias)
        tl.store(at(g, (0, token, head)), own_g, wanted)
        tl.store(at(beta, (0, token, head)), own_beta, wanted)


@triton.jit
def _inputs(
    qkv: View,
    conv_states: View,
    source: tl.tensor,
    start: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Of these tokens, of which those before `start` came in an earlier step."""
    is_past = token < start
    past = tl.load(at(conv_states, (source, channel, token - start + WIDTH)), inside & is_past & (source >= 0), other=0)
    return tl.where(is_past, past, tl.load(at(qkv, (token, channel)), inside & ~is_past)).to(tl.float32)


@triton_kernel()
def delta_gate(
    out: View,
    z: View,
    norm_weight: View,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    follow_previous_kernel(OVERLAP)
    head, feature = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_V)[None, :]
    index, inside = (tl.program_id(0), head, feature), (head < HEADS) & (feature < V_DIM)
    weight = tl.load(at(norm_weight, (feature,)), feature < V_DIM).to(tl.float32)
    x = tl.load(at(out, index), inside, other=0.0).to(tl.float32)
    tl.store(at(out, index), _gated_norm(x, tl.load(at(z, index), inside), weight, eps, V_DIM), inside)
