"""The gated delta rule, and the layer around it, in plain PyTorch: a token at a time, in float32."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.ops import checks

UNIT_EPS = 1e-6  # is added to the squared length of a query or key that is normalized


class RuleCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    initial: Tensor | None
    bounds: Tensor | None
    scale: float | None
    normalize: bool

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.bounds is None else self.bounds.shape[0] - 1

    def empty_results(self) -> tuple[Tensor, Tensor]:
        v, dim = self.v, self.q.shape[3]
        return v.new_empty(v.shape), v.new_empty((self.sequences, v.shape[2], dim, v.shape[3]), dtype=torch.float32)


class MixCall(NamedTuple):
    """`gated_delta_step`'s arguments, or a model's step: sequences that decode `depth` tokens each, and then chunks."""

    qkv: Tensor
    z: Tensor
    a: Tensor
    b: Tensor
    state: Tensor
    conv_state: Tensor
    conv_weight: Tensor
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    eps: float
    sources: Tensor | None  # the slot that each sequence and each chunk starts from; negative for zeros
    targets: Tensor | None = None  # its own, for the state after each decoded token and each chunk; negative to skip
    tickets: Tensor | None = None  # (slots, key_heads), the kernel's: int32, and zeros at first
    depth: int = 1
    bounds: Tensor | None = None  # of the chunks

    @property
    def key_heads(self) -> int:
        _, heads, dim, v_dim = self.state.shape
        return (self.qkv.shape[1] - heads * v_dim) // (2 * dim)


def gated_delta_rule(*arguments: Any) -> tuple[Tensor, Tensor]:
    q, k, v, g, beta, initial, bounds, scale, normalize = call = RuleCall(*arguments)
    out, state = call.empty_results()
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
    call = MixCall(*arguments)
    slots = torch.arange(len(call.qkv), device="cpu") if call.sources is None else call.sources
    used = slots[slots >= 0].tolist()
    checks.require_within("state_indices", used, len(call.state) - 1, "the slots of state")
    if len(set(used)) < len(used):
        raise ValueError(f"state_indices names slot {max(used, key=used.count)} more than once")
    return mix(call._replace(sources=slots, targets=slots))


def mix(call: MixCall) -> Tensor:
    qkv, z, a, b, state, conv_state, conv_weight, A_log, dt_bias, norm_weight, eps, sources, targets, *_ = call
    assert sources is not None
    assert targets is not None
    (heads, dim, v_dim), width = state.shape[1:], conv_weight.shape[1]
    chunks = [] if call.bounds is None else call.bounds.diff().tolist()
    rows, keys = len(targets) - len(chunks), call.key_heads * dim
    g, beta = -A_log.float().exp() * F.softplus(a.float() + dt_bias.float()), b.float().sigmoid()
    out, remaining = z.new_zeros(z.shape, dtype=torch.float32), iter(sources.tolist())
    pieces = zip(targets.tolist(), *(x.split([1] * rows + chunks) for x in (qkv, g, beta, out)), strict=True)
    for place, (target, x, own_g, own_beta, own_out) in enumerate(pieces):
        if place >= rows or place % call.depth == 0:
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
