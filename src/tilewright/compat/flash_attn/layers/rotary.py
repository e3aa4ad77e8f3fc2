"""In place of `flash_attn.layers.rotary`. Tables are (positions, rotary_dim / 2)."""

from typing import Any

import torch

from tilewright.compat.flash_attn import conventions
from tilewright.ops.rope.api import rope

Offsets = int | torch.Tensor  # the first token's position: one for all the sequences, or one for each


def apply_rotary_emb(
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Offsets = 0,
    cu_seqlens: torch.Tensor | None = None,
    max_seqlen: int | None = None,
) -> torch.Tensor:
    """x is (batch, sequence, heads, dim) or, with `cu_seqlens`, (total, heads, dim). `max_seqlen` is not needed."""
    offsets: Any = seqlen_offsets
    has_one_each = isinstance(offsets, torch.Tensor) and offsets.dim() > 0
    if cu_seqlens is None:
        positions = torch.arange(x.shape[1], device=x.device) + (offsets[:, None] if has_one_each else offsets)
    else:
        sequences, places = conventions.places(cu_seqlens, x.shape[0])
        positions = torch.where(places < 0, 0, places + (offsets[sequences] if has_one_each else offsets))
    # The original takes the tables as constants, even if they require gradients.
    out = rope(x, cos.detach(), sin.detach(), positions, interleaved=interleaved)
    return _overwritten(x, out) if inplace else out


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    cos_k: torch.Tensor | None = None,
    sin_k: torch.Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: Offsets = 0,
    num_heads_q: int | None = None,
) -> torch.Tensor:
    """Rotates q and k in place. qkv is (batch, sequence, 3, heads, dim), or has all its heads on one axis."""
    q_heads: Any = 0
    k_heads: Any = 1
    if qkv.dim() == 4:
        if num_heads_q is None:
            raise ValueError("qkv has all its heads on one axis, so num_heads_q is needed")
        q_heads, k_heads = slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    out = qkv.clone()
    out[:, :, q_heads] = apply_rotary_emb(qkv[:, :, q_heads], cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    out[:, :, k_heads] = apply_rotary_emb(qkv[:, :, k_heads], cos_k, sin_k, interleaved, seqlen_offsets=seqlen_offsets)
    return _overwritten(qkv, out)


def apply_rotary_emb_kv_(
    kv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False, seqlen_offsets: Offsets = 0
) -> torch.Tensor:
    """Rotates k in place. kv is (batch, sequence, 2, heads, dim)."""
    k = apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    return _overwritten(kv, torch.stack([k, kv[:, :, 1]], 2))


def _overwritten(x: torch.Tensor, rotated: torch.Tensor) -> torch.Tensor:
    """As in the original, autograd does not see the write, so x may be a leaf, and only the result has the gradient."""
    x.data.copy_(rotated.detach())
    return rotated if rotated.requires_grad else x
