"""Each op written naively. In float64 that is the truth; in the dtype under test, it is PyTorch's own error."""

import torch
import torch.nn.functional as F


def attention(
    q, k, v, causal=False, scale=None, window=None, softcap=None, alibi_slopes=None, sinks=None, mask=None,
    return_lse=False, factors=None, score_mod=None, mask_mod=None,
):  # fmt: skip
    """`factors` are dropout's, as (batch, heads, queries, keys)."""
    queries, keys, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    index = [torch.arange(size, device=q.device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(scores.shape)]
    if score_mod is not None:
        scores = (score_mod(scores, *index) + torch.zeros_like(scores)).to(q.dtype)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[..., None, None] * ahead.abs()).to(q.dtype)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(q.dtype)
    if mask_mod is not None:
        scores = scores.masked_fill(~mask_mod(*index), -torch.inf)
    left, right = window or (None, None)
    hidden = (ahead > 0) & causal
    if left is not None:
        hidden |= ahead < -left
    if right is not None:
        hidden |= ahead > right
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1)
    blind = scores.isneginf().all(-1, keepdim=True)  # such a row would have NaN for its gradient
    scores = scores.masked_fill(blind, 0)
    weights = scores.softmax(-1).masked_fill(blind, 0)[..., :keys]
    if factors is not None:
        weights = weights * factors.to(q.dtype)
    out = torch.einsum("bhqk,bkhd->bqhd", weights, v)
    return (out, scores.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)) if return_lse else out


def rms_norm(x, weight, eps=1e-6):
    wide = x if x.dtype == torch.float64 else x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight.to(x.dtype)


def rope(x, cos, sin, positions, interleaved=False):
    cos, sin = (table.to(x.dtype)[positions.long()].unsqueeze(-2) for table in (cos, sin))
    turning, rest = x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :]
    a, b = (turning[..., 0::2], turning[..., 1::2]) if interleaved else turning.chunk(2, -1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2).flatten(-2)
    return torch.cat([turned, rest], -1)


def swiglu(gate, up):
    return F.silu(gate) * up


def linear(x, weight, bias=None):
    return x @ weight.T if bias is None else x @ weight.T + bias


def gated(x, activation="silu", limit=None):
    gate, up = x.chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up


def moe(x, gate_up, down, experts, weights, gate_up_bias=None, down_bias=None, **activation):
    out = torch.zeros_like(x)
    for expert in experts.unique().tolist():
        biases = [None if bias is None else bias[expert] for bias in (gate_up_bias, down_bias)]
        inner = gated(linear(x, gate_up[expert], biases[0]), **activation)
        out += linear(inner, down[expert], biases[1]) * (weights * (experts == expert)).sum(1, True).to(x.dtype)
    return out


def widened(arguments):
    return [x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in arguments]


def row_errors(result, truth):
    """Relative to each row's norm, so one bad row cannot hide among good ones. A zero row must be exactly zero."""
    return (result.double() - truth).norm(dim=-1) / truth.norm(dim=-1).clamp(min=1e-300)


def assert_accurate(result, naive, *arguments, **options):
    assert_within_twice(result, naive(*widened(arguments), **options), naive(*arguments, **options))


def assert_within_twice(result, truth, own):
    """Every row is within twice the error of PyTorch's worst row, or one rounding if PyTorch happens to be exact."""
    assert (result.shape, result.dtype) == (own.shape, own.dtype)
    if result.numel():
        bound = max(2 * row_errors(own, truth).max().item(), torch.finfo(result.dtype).eps)
        worst = row_errors(result, truth).max().item()
        assert worst <= bound, f"a row is off by {worst:.3g}; the bound is {bound:.3g}"


def assert_lse_accurate(lse, q, k, v, **options):
    """It is float32 whatever the inputs are, so the yardstick is PyTorch in float32, at no finer than a few ulps."""
    _, truth = attention(*widened((q, k, v)), **options, return_lse=True)
    _, own = attention(q.float(), k.float(), v.float(), **options, return_lse=True)
    assert (lse.shape, lse.dtype) == (truth.shape, torch.float32)
    seen = truth.isfinite()
    assert (lse[~seen] == -torch.inf).all()
    if seen.any():
        ulp = torch.finfo(torch.float32).eps * max(truth[seen].abs().max().item(), 1)
        assert (lse - truth)[seen].abs().max() <= max(2 * (own - truth)[seen].abs().max(), 8 * ulp)


def deformable_attention(value, shapes, locations, weights):
    """Samples in the widest of the dtypes, as PyTorch's own would have to for locations that are not rounded."""
    batch, _, heads, channels = value.shape
    wide, out = torch.promote_types(value.dtype, locations.dtype), 0
    for level, (maps, shape) in enumerate(zip(value.split([h * w for h, w in shapes], 1), shapes, strict=True)):
        images = maps.permute(0, 2, 3, 1).reshape(batch * heads, channels, *shape)
        grid = 2 * locations[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        samples = F.grid_sample(images.to(wide), grid.to(wide), align_corners=False).to(value.dtype)
        out = out + (samples * weights[:, :, :, level].transpose(1, 2).flatten(0, 1)[:, None].to(value.dtype)).sum(-1)
    return out.reshape(batch, heads * channels, -1).mT
