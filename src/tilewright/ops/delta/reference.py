"""The gated delta rule, and the layer around it, in plain PyTorch: a token at a time, in float32."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.ops import checks

UNIT_EPS = 1e-6  # is added to the squared length of a query or key that is normalized


def empty_results(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor | None, bounds: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor]:
    sequences = q.shape[0] if bounds is None else bounds.shape[0] - 1
    return v.new_empty(v.shape), v.new_empty((sequences, v.shape[2], q.shape[3], v.shape[3]), dtype=torch.float32)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    bounds: Tensor | None,
    scale: float | None,
    normalize: bool,
) -> tuple[Tensor, Tensor]:
    out, state = empty_results(q, k, v, g, beta, initial, bounds)
    state.zero_() if initial is None else state.copy_(initial)
    if bounds is None:
        return out.copy_(_recur(state, q, k, v, g, beta, scale=scale, normalize=normalize)), state
    listed = bounds.tolist()
    if listed != sorted(listed) or listed[0] != 0 or listed[-1] != q.shape[1]:
        raise ValueError(f"cu_seqlens is {listed}; it must rise from 0 to the number of tokens, {q.shape[1]}")
    for own, (start, stop) in zip(state.split(1), pairwise(listed), strict=True):
        inputs = (x[:, start:stop] for x in (q, k, v, g, beta))
        out[:, start:stop] = _recur(own, *inputs, scale=scale, normalize=normalize)
    return out, state


def _recur(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, scale: float | None, normalize: bool
) -> Tensor:
    """The outputs in float32. It updates `state`, which is contiguous."""
    q, k = (x.float().repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    if normalize:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_EPS) for x in (q, k))
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    out, state = v.new_empty(v.shape, dtype=torch.float32), state.flatten(0, 1)
    columns = q, k, v.float(), g.float().exp()[..., None], beta.float()[..., None]
    by_token = (x.transpose(0, 1).flatten(1, 2).unsqueeze(2) for x in columns)  # each a row for each head
    for row, query, key, value, decay, rate in zip(out.unbind(1), *by_token, strict=True):
        state.mul_(decay)
        state.addcmul_(key.mT, rate * (value - key @ state))
        row.copy_((query @ state).view_as(row))
    return out


def gated_delta_step(*arguments: Any) -> Tensor:
    *inputs, indices = arguments
    qkv, state = inputs[0], inputs[4]
    slots = torch.arange(len(qkv)) if indices is None else indices
    checks.require_within("state_indices", slots[slots >= 0].tolist(), len(state) - 1, "the slots of state")
    inputs += [slots, slots, None, 1, None]
    return mix(*inputs)


def mix(
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor,
    conv_state: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    eps: float,
    sources: Tensor,
    targets: Tensor,
    tickets: Tensor | None,
    depth: int,
    bounds: Tensor | None,
) -> Tensor:
    """`gated_delta_step` for a model's step: sequences of `depth` tokens to decode, then chunks between `bounds`.

    Each sequence or chunk starts from its slot in `sources`, or from zeros if that is negative. Each decoded token, and
    each chunk, leaves the state in its slot of `targets`, which no other sequence may use. A negative one skips the
    token. `tickets`, (slots, key_heads), is the kernel's: int64, and zero at first.
    """
    (heads, dim, v_dim), width = state.shape[1:], conv_weight.shape[1]
    chunks = [] if bounds is None else bounds.diff().tolist()
    rows, keys = len(targets) - len(chunks), (qkv.shape[1] - heads * v_dim) // 2
    g, beta = -A_log.float().exp() * F.softplus(a.float() + dt_bias.float()), b.float().sigmoid()
    out, remaining = z.new_zeros(z.shape, dtype=torch.float32), iter(sources.tolist())
    pieces = zip(targets.tolist(), *(x.split([1] * rows + chunks) for x in (qkv, g, beta, out)), strict=True)
    for place, (target, x, own_g, own_beta, own_out) in enumerate(pieces):
        if place >= rows or place % depth == 0:
            current, past = state.new_zeros(state.shape[1:]), conv_state.new_zeros(conv_state.shape[1:])
            if (source := next(remaining)) >= 0:
                current.copy_(state[source])
                past = conv_state[source]
        if target >= 0:
            inputs = torch.cat([past, x.T], 1)
            convolved = F.conv1d(inputs[:, 1:].float(), conv_weight[:, None].float(), groups=len(inputs))
            q, k, v = F.silu(convolved).T[None].split([keys, keys, heads * v_dim], 2)
            q, k, v = q.unflatten(2, (-1, dim)), k.unflatten(2, (-1, dim)), v.unflatten(2, (-1, v_dim))
            own_out.copy_(_recur(current[None], q, k, v, own_g[None], own_beta[None], scale=None, normalize=True)[0])
            past = inputs[:, -width:]
            state[target], conv_state[target] = current, past
    out *= torch.rsqrt(out.square().mean(-1, keepdim=True) + eps) * norm_weight.float() * F.silu(z.float())
    return out.to(z.dtype)
