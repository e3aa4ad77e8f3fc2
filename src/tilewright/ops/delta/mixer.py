"""A model's step between a DeltaNet layer's projections. To prefill, it has a kernel before the rule and one after."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.ops.delta.api import WIDEST_CONVOLUTION
from tilewright.ops.delta.reference import MixCall, RuleCall
from tilewright.ops.delta.rule import run_rule
from tilewright.ops.delta.sequences import LENGTHS, most_chunks, owner_of, span_of
from tilewright.ops.delta.step import decode
from tilewright.runtime.prepared import Launcher, Prepared
from tilewright.runtime.triton_kernel import follow_previous_kernel, triton_kernel
from tilewright.runtime.triton_view import View, at, view

WIDEST = tl.constexpr(WIDEST_CONVOLUTION)
CONVOLVED_TOKENS, CONVOLVED_CHANNELS, GATED_HEADS = 32, 128, 16  # by one program


def mix(call: MixCall) -> Tensor:
    assert call.sources is not None
    assert call.targets is not None
    assert call.bounds is not None
    out, chunks = call.z.new_empty(call.z.shape), len(call.bounds) - 1
    decoded = len(call.targets) - chunks
    if decoded:
        decode(out[:decoded], *_rows(call, slice(decoded)))
    if chunks:
        slots: dict[str, Any] = {"sources": call.sources[-chunks:], "targets": call.targets[-chunks:]}
        _prefill(out[decoded:], *_rows(call, slice(decoded, None))._replace(**slots))
    return out


def _rows(call: MixCall, rows: slice) -> MixCall:
    return call._replace(qkv=call.qkv[rows], z=call.z[rows], a=call.a[rows], b=call.b[rows])


def _prepare_prefill(out: Tensor, *fields: Any) -> Launcher:
    call = MixCall(*fields)
    assert call.bounds is not None
    (tokens, channels), (_, heads, dim, v_dim), device = call.qkv.shape, call.state.shape, out.device
    keys, sequences = call.key_heads * dim, len(call.bounds) - 1

    def convolving(call: MixCall) -> list[Tensor]:
        """The inputs of `delta_convolve`, and then its results."""
        g, beta = (call.qkv.new_empty((1, tokens, heads), dtype=torch.float32) for _ in range(2))
        inputs = [call.qkv, call.a, call.b, call.conv_state, call.conv_weight, call.A_log, call.dt_bias]
        return [*inputs, call.qkv.new_empty((1, tokens, channels)), g, beta]

    convolve = delta_convolve.prepare(
        device,
        (most_chunks(call.bounds, sequences, tokens, CONVOLVED_TOKENS) * triton.cdiv(channels, CONVOLVED_CHANNELS),),
        *map(view, convolving(call)),
        sources=call.sources,
        targets=call.targets,
        bounds=call.bounds,
        sequences=sequences,
        tokens=tokens,
        HEADS=heads,
        CHANNELS=channels,
        WIDTH=call.conv_weight.shape[1],
        BLOCK_TOKENS=CONVOLVED_TOKENS,
        BLOCK_CHANNELS=CONVOLVED_CHANNELS,
        BLOCK_HEADS=triton.next_power_of_2(heads),
    )
    gate = delta_gate.prepare(
        device,
        (tokens, triton.cdiv(heads, GATED_HEADS)),
        out=view(out),
        z=view(call.z),
        norm_weight=view(call.norm_weight),
        eps=call.eps,
        HEADS=heads,
        V_DIM=v_dim,
        BLOCK_HEADS=GATED_HEADS,
        BLOCK_V=triton.next_power_of_2(v_dim),
    )

    def run(out: Tensor, *fields: Any) -> None:
        call = MixCall(*fields)
        *_, convolved, g, beta = tensors = convolving(call)
        convolve(*tensors, call.sources, call.targets, call.bounds)
        q, k, v = convolved.split([keys, keys, heads * v_dim], 2)
        q, k, v = q.view(1, tokens, -1, dim), k.view(1, tokens, -1, dim), v.view(1, tokens, -1, v_dim)
        rule = RuleCall(q, k, v, g, beta, initial=call.state, bounds=call.bounds, scale=None, normalize=True)
        run_rule(out[None], call.state, call.sources, call.targets, *rule)
        gate(out, call.z, call.norm_weight)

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
    source, total = tl.load(sources + sequence), tl.zeros(inside.shape, tl.float32)
    for tap in tl.static_range(WIDTH):
        earlier = token + tap - WIDTH + 1
        if chunk == first_chunk:
            x = _inputs(qkv, conv_states, source, start, earlier, channel, inside, WIDTH)
        else:
            x = tl.load(at(qkv, (earlier, channel)), inside)
        total += x.to(tl.float32) * tl.load(at(conv_weight, (channel, tap)), channel < CHANNELS).to(tl.float32)
    tl.store(at(convolved, (0, token, channel)), total * tl.sigmoid(total), inside)
    if chunk == first_chunk:
        last = tl.arange(0, WIDEST)[:, None]
        kept = (last < WIDTH) & (channel < CHANNELS)
        newest = _inputs(qkv, conv_states, source, start, last + stop - WIDTH, channel, kept, WIDTH)
        tl.debug_barrier()
        tl.store(at(conv_states, (tl.load(targets + sequence), channel, last)), newest, kept)
    if block == 0:
        head = tl.arange(0, BLOCK_HEADS)[None, :]
        wanted = (token < stop) & (head < HEADS)
        rate = tl.exp(tl.load(at(A_log, (head,)), head < HEADS).to(tl.float32))
        bias = tl.load(at(dt_bias, (head,)), head < HEADS).to(tl.float32)
        tl.store(at(g, (0, token, head)), -rate * _softplus(tl.load(at(a, (token, head)), wanted) + bias), wanted)
        tl.store(at(beta, (0, token, head)), tl.sigmoid(tl.load(at(b, (token, head)), wanted).to(tl.float32)), wanted)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """It divides by what 1 + small was rounded to, so that a small result keeps its digits."""
    small = tl.exp(-tl.abs(x))
    rounded = tl.maximum(1 + small, 1 + 2.0**-23)
    return tl.where(x < 0, 0.0, x) + tl.log(rounded) * small / (rounded - 1)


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
    return tl.where(is_past, past, tl.load(at(qkv, (token, channel)), inside & ~is_past))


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
    x, gate = tl.load(at(out, index), inside, other=0.0).to(tl.float32), tl.load(at(z, index), inside).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / V_DIM + eps) * weight
    tl.store(at(out, index), normed * gate * tl.sigmoid(gate), inside)
