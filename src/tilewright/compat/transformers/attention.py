"""The function that a transformers layer calls for its attention."""

from typing import Any

import torch

from tilewright.compat.sdpa import autocast, top_left_causal
from tilewright.compat.transformers.masks import EVERYTHING, BandMask
from tilewright.ops.attention.api import attention, attention_cached, attention_varlen

# A layer also passes on whatever the model was called with, so other keywords cannot be refused.
_UNSUPPORTED = {
    "head_mask": "a mask over heads",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "sinks": "a sink for each token",
    "write_index": "continuous batching",
}


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | BandMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (batch, heads, sequence, dim) and gives (batch, sequence, heads, dim), with no attention weights."""
    _refuse_unsupported(module, keywords)
    q, k, v = (autocast(x).transpose(1, 2) for x in (query, key, value))
    if q.shape[0] != k.shape[0]:  # learned queries are a batch of one
        (batch,) = torch.broadcast_shapes(q.shape[:1], k.shape[:1])
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap or None, "sinks": s_aux, "dropout": dropout}

    if isinstance(attention_mask, BandMask) and attention_mask.built is not None:
        attention_mask = attention_mask.built
    if isinstance(attention_mask, torch.Tensor):
        if attention_mask.dim() != 4:  # a 2-D one is a row for each sequence, but would broadcast as one for each query
            raise ValueError(
                f"attention_mask has shape {tuple(attention_mask.shape)}; it must be (batch, 1 or heads, queries, keys)"
            )
        return attention(q, k, v, mask=_with_bias(attention_mask, position_bias), **options), None

    window, lengths, mask = EVERYTHING, None, None
    if attention_mask is not None:
        window, lengths, mask = attention_mask.window, attention_mask.lengths, attention_mask.real_keys
        if window != EVERYTHING and attention_mask.shape[2:] != (q.shape[1], k.shape[1]):
            return attention(q, k, v, mask=_with_bias(attention_mask.tensor(), position_bias), **options), None
    elif (size := keywords.get("sliding_window")) is not None and size < k.shape[1]:
        raise _unsupported(f"sliding_window={size} from a layer that has no mask")
    elif q.shape[1] > 1 and _is_causal(module, keywords):
        keys, window = top_left_causal(q.shape[1], k.shape[1])
        k, v = k[:, :keys], v[:, :keys]
        position_bias = None if position_bias is None else position_bias[..., :keys]
    options["window"] = window
    mask = _with_bias(None if mask is None else mask.to(q.device), position_bias)

    if keywords.get("cu_seq_lens_q") is not None:
        if mask is not None or lengths is not None or q.shape[:2] != k.shape[:2]:
            raise _unsupported("cu_seq_lens_q together with padding, a position bias or cached keys")
        bounds = (keywords[name].to(q.device) for name in ("cu_seq_lens_q", "cu_seq_lens_k"))
        out = attention_varlen(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *bounds, **options)
        return out.unflatten(0, q.shape[:2]), None
    if lengths is not None:
        return attention_cached(q, k, v, lengths.to(q.device), mask=mask, **options), None
    return attention(q, k, v, mask=mask, **options), None


def _refuse_unsupported(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    if keywords.get("output_attentions", getattr(getattr(module, "config", None), "output_attentions", False)):
        raise _unsupported("output_attentions, since it never forms the attention weights")
    for name, meaning in _UNSUPPORTED.items():
        if keywords.get(name) is not None:
            raise _unsupported(f"{name} ({meaning})")


def _unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f'attn_implementation="tilewright" does not support {what}; use "eager"')


def _is_causal(module: torch.nn.Module, keywords: dict[str, Any]) -> bool:
    """Only a layer with no mask is asked."""
    stated = keywords.get("is_causal")
    return getattr(module, "is_causal", False) if stated is None else stated


def _with_bias(mask: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
