"""Inputs for the gated delta rule, and its oracles: naive PyTorch, with the state in the inputs' dtype."""

import torch
import torch.nn.functional as F

from tilewright.ops.delta.reference import MixCall


def unit(x):
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def rule(q, k, v, g, beta, state=None, scale=None, normalize=True):
    """The output and the last state."""
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    q, k = (unit(q), unit(k)) if normalize else (q, k)
    state = v.new_zeros(len(v), v.shape[2], q.shape[3], v.shape[3]) if state is None else state.to(v.dtype)
    decay, beta, outs = g.exp().to(v.dtype)[..., None, None], beta.to(v.dtype)[..., None, None], [v[:, :0]]
    for query, key, value, kept, rate in zip(
        *(x.unbind(1) for x in (q[..., None, :], k[..., None, :], v[..., None, :], decay, beta)), strict=True
    ):
        state = state * kept
        state = state + key.mT * (rate * (value - key @ state))
        outs.append((query @ state).transpose(1, 2))
    return torch.cat(outs, 1) * (q.shape[3] ** -0.5 if scale is None else scale), state


def layer(qkv, z, a, b, state, conv_state, conv_weight, A_log, dt_bias, norm_weight, eps=1e-6):
    """What lies between the projections, for (batch, tokens, ...). The result, the state and the convolution's."""
    heads, dim, v_dim = state.shape[1:]
    inputs = torch.cat([conv_state, qkv.mT], 2)
    convolved = F.silu((inputs[..., 1:].unfold(2, conv_weight.shape[1], 1) * conv_weight[:, None]).sum(-1)).mT
    q, k = convolved[..., : -heads * v_dim].unflatten(2, (2, -1, dim)).unbind(2)
    v = convolved[..., -heads * v_dim :].unflatten(2, (heads, v_dim))
    out, state = rule(q, k, v, -A_log.exp() * F.softplus(a + dt_bias), b.sigmoid(), state)
    normed = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + eps) * norm_weight.to(out.dtype)
    return normed * F.silu(z), state, inputs[..., -conv_weight.shape[1] :]


KINDS = ("usual", "strong decay", "no decay", "repeated keys")


def rule_inputs(device, dtype, tokens, *, batch=1, key_heads=1, heads=2, dim=32, v_dim=32, kind="usual"):
    """q, k, v, g and beta."""
    q, k = torch.randn(2, batch, tokens, key_heads, dim, device=device)
    v = torch.randn(batch, tokens, heads, v_dim, device=device)
    g, beta = torch.rand(2, batch, tokens, heads, device=device)
    g = {"usual": -0.1 * g, "strong decay": -(g**8) * 100}.get(kind, 0 * g)
    if kind == "strong decay":
        g[:, 5::37] = -torch.inf
        q = q + k  # or a row is as small as its own q·k, and all rounding
    if kind == "repeated keys":  # runs of one key, which the queries ask for
        k = k[:, torch.arange(tokens, device=device) // 100 % 3]
        q, beta = q + k, beta**0.1
    return [q.to(dtype), k.to(dtype), v.to(dtype), g, beta.to(dtype)]


def layer_inputs(device, dtype, tokens, slots, *, key_heads=2, heads=4, dim=32, v_dim=32, width=4):
    """By the names that `gated_delta_step` takes."""
    channels = 2 * key_heads * dim + heads * v_dim
    shapes = {"qkv": (tokens, channels), "z": (tokens, heads, v_dim), "a": (tokens, heads), "b": (tokens, heads)}
    shapes |= {"state": (slots, heads, dim, v_dim), "conv_state": (slots, channels, width)}
    shapes |= {"conv_weight": (channels, width), "A_log": (heads,), "dt_bias": (heads,), "norm_weight": (v_dim,)}
    inputs = {name: torch.randn(shape, device=device).to(dtype) for name, shape in shapes.items()}
    return inputs | {"state": inputs["state"].float(), "A_log": inputs["A_log"].float() - 2}


def mix_call(device, dtype, **sizes):
    """A model's step. Two sequences decode up to three tokens, and a chunk is shorter than the convolution."""
    inputs = {
        name: x.to(device) for name, x in layer_inputs("cpu", dtype, 6 + 275, 9, key_heads=1, heads=2, **sizes).items()
    }
    sources, targets, bounds = (
        torch.tensor(x, dtype=torch.int32).to(device)
        for x in ([0, 1, 2, -1, 1], [0, 3, 4, -1, 5, 5, 2, 6, 7], [0, 2, 5, 275])
    )
    tickets = torch.zeros(9, 1, dtype=torch.int32).to(device)
    return MixCall(**inputs, eps=1e-6, sources=sources, targets=targets, tickets=tickets, depth=3, bounds=bounds)
