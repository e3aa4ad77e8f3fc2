"""In place of `torch.nn.functional.scaled_dot_product_attention`."""

import functools
import math
from typing import Any

import torch

from tilewright.compat.arguments import autocast, number, top_left_causal
from tilewright.compat.sdpa_layout import pytorch_sdpa, result_strides
from tilewright.ops import checks, shards
from tilewright.ops.attention.api import Window, attention_heads_first
from tilewright.ops.checks import any_autocast

__all__ = ["scaled_dot_product_attention"]

_LARGEST_DIM = 256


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
    if any_autocast():
        query, key, value, attn_mask = autocast(query), autocast(key), autocast(value), autocast(attn_mask)
    if type(dropout_p) is not float or (scale is not None and type(scale) is not float):
        dropout_p, scale = number(dropout_p), number(scale)
    options: dict[str, Any] = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    if _is_ready(query, key, value, attn_mask, is_causal, enable_gqa):
        return _attend(query, key, value, attn_mask, (None, 0) if is_causal else None, options)

    if _is_causal_bias(attn_mask) and is_causal:
        raise ValueError("a causal attn_mask cannot go with is_causal=True")
    if shards.is_distributed(query):
        if (leading := _leading_shape(query, key, value, enable_gqa)) != query.shape[:-2]:
            query = query.expand(*leading, -1, -1)  # the result takes its shape from the query
        if _is_causal_bias(attn_mask):  # it is the same for every shard
            return shards.on_shards(_with_options(attn_mask=attn_mask, **options), query, key, value, whole_axes=2)
        return shards.on_shards(_with_options(**options), query, key, value, attn_mask, whole_axes=2)
    if any(isinstance(x, torch.Tensor) and x.is_nested for x in (query, key, value)):
        return pytorch_sdpa(query, key, value, attn_mask, **options)
    return _in_any_form(query, key, value, attn_mask, options)


def _with_options(**options: Any) -> Any:
    return functools.partial(scaled_dot_product_attention, **options)


def _is_ready(q: Any, k: Any, v: Any, mask: Any, is_causal: bool, enable_gqa: bool) -> bool:
    """Whether the tensors can go to the kernels as they are, as most can. Attention checks the rest."""
    if not (type(q) is type(k) is type(v) is torch.Tensor) or q.is_nested or not (q.is_cuda or q.is_cpu):
        return False
    if mask is not None and (is_causal or type(mask) is not torch.Tensor or mask.dim() != 4):
        return False
    q_shape, k_shape = q.shape, k.shape
    if not (len(q_shape) == len(k_shape) == 4 and k_shape == v.shape and q.dtype in checks.FLOATS):
        return False
    batch, heads, queries, dim = q_shape
    return (
        batch == k_shape[0]
        and heads > 0
        and (heads == k_shape[1] or (enable_gqa and k_shape[1] > 0 and heads % k_shape[1] == 0))
        and (queries == k_shape[2] or not is_causal)
        and 0 < dim <= _LARGEST_DIM
    )


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    window: Window | None,
    options: dict[str, Any],
    like: tuple[int, ...] | None = None,
) -> torch.Tensor:
    """On (batch, heads, sequence, dim). The result's axes lie in the order of the strides `like`, or as PyTorch's."""
    if like is None:
        is_flash = mask is None and q.is_cuda and q.dtype != torch.float32 and q.shape[3] % 8 == 0 and q.stride(3) == 1
        like = q.stride() if is_flash else result_strides(q, k, v, mask, options)  # asking takes microseconds
    extras: dict[str, Any] = {}  # a call with none takes a shorter way
    if mask is not None or options["dropout_p"]:
        extras = {"mask": mask, "dropout": options["dropout_p"]}
    batch_stride, head_stride, row_stride, _ = like
    heads_inside = 0 < head_stride < row_stride
    out = attention_heads_first(
        q, k, v, heads_first_out=not heads_inside, scale=options["scale"], window=window, **extras
    )
    out = out.transpose(1, 2) if heads_inside else out
    if 0 < batch_stride < head_stride or 0 < batch_stride < row_stride:  # rare, and the kernels write batch first
        outer, inner = (2, 1) if heads_inside else (1, 2)
        order = (outer, inner, 0, 3) if batch_stride < like[inner] else (outer, 0, inner, 3)
        return out.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])
    return out


def _in_any_form(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, options: dict[str, Any]
) -> torch.Tensor:
    _check_tensors(query, key, value, options["enable_gqa"])
    leading = _leading_shape(query, key, value, options["enable_gqa"])
    queries, keys, dims = query.shape[-2], key.shape[-2], (query.shape[-1], value.shape[-1])
    is_causal = options["is_causal"]
    window: Window | None = None
    if _is_causal_bias(mask):
        is_causal, window, mask = _is_top_left(mask, queries, keys), (None, 0), None
    elif mask is not None:
        _check_mask(mask, query, (*leading, queries, keys))
        mask = mask if mask.dim() >= 2 else mask.reshape(1, -1)
        if is_causal and len(leading) != 2:  # PyTorch's fused kernels take both
            raise ValueError("attn_mask cannot go with is_causal=True here; put the causal pattern in the mask")

    has_kernel = query.dtype != torch.float64 and (query.is_cuda or query.is_cpu)
    if not has_kernel or max(dims) > _LARGEST_DIM or 0 in dims or 0 in leading:
        if window is not None and not is_causal:
            mask = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
        return pytorch_sdpa(query, key, value, mask, **options | {"is_causal": is_causal})

    like = result_strides(query, key, value, mask, options)
    if is_causal:
        key, value, mask, window = _causal(queries, key, value, mask)
    batch, heads = leading[:-1], leading[-1] if leading else 1
    if mask is not None and not (len(batch) == 1 and mask.dim() == 4):
        mask = mask.reshape((1,) * max(3 - mask.dim(), 0) + mask.shape)
        shared = math.prod(mask.shape[:-3]) == 1
        mask = mask.reshape(mask.shape[-3:]) if shared else _folded(mask, batch, _heads(mask))
    kv_heads = _heads(key) if _heads(key) == _heads(value) else heads
    q, k, v = _folded(query, batch, heads), _folded(key, batch, kv_heads), _folded(value, batch, kv_heads)
    out = _attend(q, k, v, mask, window, options, like)
    return out if len(leading) == 2 else out.view(*leading, queries, dims[1])


def _causal(
    queries: int, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, Window]:
    keys, window = top_left_causal(queries, key.shape[-2])
    if keys == key.shape[-2]:
        return key, value, mask, window
    return key[..., :keys, :], value[..., :keys, :], None if mask is None else mask[..., :keys], window


def _check_tensors(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> None:
    checks.require_tensor("query", query, (*checks.FLOATS, torch.float64))
    axes = ("heads", "sequence", "dim") if enable_gqa else ("sequence", "dim")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.require_beside(name, tensor, "query", query)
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


def _is_causal_bias(mask: object) -> bool:
    return type(mask).__name__ == "CausalBias"  # importing its module takes seconds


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
