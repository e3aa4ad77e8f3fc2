"""In place of `torch.nn.functional.scaled_dot_product_attention`."""

import math
from typing import Any

import torch

from tilewright.ops import checks
from tilewright.ops.attention.api import attention
from tilewright.ops.attention.options import Window

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Attention over (..., heads, sequence, dim), where the leading axes broadcast and may be absent.

    If `is_causal`, query i sees keys 0 to i, however many keys there are.
    """
    query, key, value = autocast(query), autocast(key), autocast(value)
    _check_tensors(query, key, value, enable_gqa)
    leading = _leading_shape(query, key, value, enable_gqa)
    queries, keys = query.shape[-2], key.shape[-2]
    window: Window | None = None
    if attn_mask is not None and is_causal:
        raise ValueError("attn_mask cannot go with is_causal=True; put the causal pattern in the mask")
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":  # importing its module takes seconds
        is_causal, attn_mask = _is_top_left(attn_mask, queries, keys), None
        window = (None, 0)
    if is_causal:
        keys, window = top_left_causal(queries, keys)
        key, value = key[..., :keys, :], value[..., :keys, :]

    batch, heads = leading[:-1], leading[-1] if leading else 1
    if attn_mask is not None:
        attn_mask = autocast(attn_mask)
        _check_mask(attn_mask, query, (*leading, queries, keys))
        attn_mask = attn_mask.reshape((1,) * max(3 - attn_mask.dim(), 0) + attn_mask.shape)
        shared = math.prod(attn_mask.shape[:-3]) == 1
        attn_mask = attn_mask.reshape(attn_mask.shape[-3:]) if shared else _folded(attn_mask, batch, _heads(attn_mask))
    if heads == 0:
        return query.new_zeros(*leading, queries, value.shape[-1])
    kv_heads = _heads(key) if _heads(key) == _heads(value) else heads
    q = _folded(query, batch, heads).transpose(1, 2)
    k, v = (_folded(x, batch, kv_heads).transpose(1, 2) for x in (key, value))
    out = attention(q, k, v, scale=scale, window=window, mask=attn_mask, dropout=dropout_p).transpose(1, 2)
    # PyTorch's fused kernels, which take four axes only, leave the heads inside the sequence too.
    return out if len(leading) == 2 else out.contiguous().view(*leading, queries, value.shape[-1])


def top_left_causal(queries: int, keys: int) -> tuple[int, Window]:
    """How many keys to keep, and the window over those in which query i sees keys 0 to i."""
    return (queries, (None, 0)) if queries <= keys else (keys, (None, queries - keys))


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch's attention runs in autocast's dtype, so its callers pass a mix."""
    if isinstance(tensor, torch.Tensor) and tensor.dtype in checks.FLOATS:
        device_type = "cuda" if tensor.is_cuda else "cpu"
        if torch.is_autocast_enabled(device_type):
            return tensor.to(torch.get_autocast_dtype(device_type))
    return tensor


def _check_tensors(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> None:
    checks.require_tensor("query", query)
    axes = ("heads", "sequence", "dim") if enable_gqa else ("sequence", "dim")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.require_beside(name, tensor, "query", query)
        if tensor.is_nested:
            raise TypeError(f"{name} is a nested tensor; give its values and offsets to tilewright.attention_varlen")
        checks.require_axes(name, tensor, *axes)
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value has {value.shape[-2]} rows; it must have {key.shape[-2]}, as key has")


def _leading_shape(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The result's, less its last two axes."""
    leading = tuple(query.shape[:-2])
    for name, tensor in (("key", key), ("value", value)):
        shape = tuple(tensor.shape[:-2])
        if enable_gqa and shape[-1] != _heads(query):
            if shape[-1] == 0 or _heads(query) % shape[-1]:
                raise ValueError(f"query has {_heads(query)} heads; it must have a multiple of {name}'s {shape[-1]}")
            shape = (*shape[:-1], 1)
        if shape != leading:
            if not all(a == b or a == 1 or b == 1 for a, b in zip(leading[::-1], shape[::-1], strict=False)):
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}; its leading axes must broadcast with {leading} "
                    "(fewer key and value heads need enable_gqa=True)"
                )
            leading = tuple(torch.broadcast_shapes(leading, shape))
    return leading


def _check_mask(mask: torch.Tensor, query: torch.Tensor, scores: tuple[int, ...]) -> None:
    checks.require_beside("attn_mask", mask, "query", query, (torch.bool, torch.float32, query.dtype))
    sizes = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.dim() > len(scores) or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}; it must broadcast to {scores}")


def _is_top_left(bias: Any, queries: int, keys: int) -> bool:
    """The masks of `torch.nn.attention.bias` are tensors, but their elements mean nothing."""
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(f"attn_mask is for {(bias.seq_len_q, bias.seq_len_kv)} scores; it must be for {queries, keys}")
    return bias.variant.name == "UPPER_LEFT"


def _heads(tensor: torch.Tensor) -> int:
    return tensor.shape[-3] if tensor.dim() > 2 else 1


def _folded(tensor: torch.Tensor, batch: tuple[int, ...], heads: int) -> torch.Tensor:
    """As (batch, heads, rows, columns), with one batch axis."""
    if len(batch) == 1 and tensor.shape[:-2] == (*batch, heads):
        return tensor
    if _heads(tensor) != 1 and _heads(tensor) != heads:
        tensor = tensor.repeat_interleave(heads // _heads(tensor), -3)
    return tensor.expand(*batch, heads, -1, -1).reshape(math.prod(batch), heads, *tensor.shape[-2:])
