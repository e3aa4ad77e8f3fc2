"""The function that a transformers layer calls for its attention."""

from typing import Any

import torch
from transformers.masking_utils import and_masks, packed_sequence_mask_function

from tilewright.compat.arguments import autocast, top_left_causal
from tilewright.compat.transformers import packing
from tilewright.compat.transformers.masks import EVERYTHING, BandMask, FunctionMask, LazyMask
from tilewright.compat.transformers.packing import Documents, unsupported
from tilewright.ops.attention.api import Window, attention_cached, attention_heads_first
from tilewright.ops.attention.score.block_mask import BlockMask
from tilewright.ops.checks import any_autocast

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
    attention_mask: torch.Tensor | LazyMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **keywords: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (batch, heads, sequence, dim) and gives (batch, sequence, heads, dim), with no attention weights."""
    _refuse_unsupported(module, keywords)
    q, k, v = (autocast(query), autocast(key), autocast(value)) if any_autocast() else (query, key, value)
    (batch, _, queries, _), (kv_batch, _, keys, _) = q.shape, k.shape
    if batch != kv_batch:  # learned queries are a batch of one
        (batch,) = torch.broadcast_shapes((batch,), (kv_batch,))
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    options: dict[str, Any] = {"scale": scaling}
    if softcap or dropout or s_aux is not None:  # a call with no options takes a shorter way
        options |= {"softcap": softcap or None, "sinks": s_aux, "dropout": dropout}

    band, mask, window = _pattern(attention_mask, q, keys)
    if attention_mask is None:
        if (size := keywords.get("sliding_window")) is not None and size < keys:
            raise unsupported(f"sliding_window={size} from a layer that has no mask")
        if queries > 1 and _is_causal(module, keywords):
            kept, window = top_left_causal(queries, keys)
            if kept < keys:
                k, v = k[:, :, :kept], v[:, :, :kept]
                position_bias = None if position_bias is None else position_bias[..., :kept]

    documents: packing.Packing | None = None
    is_full_mask = band is None and mask is not None
    if keywords.get("cu_seq_lens_q") is not None and (queries == keys or not is_full_mask):
        documents = _stated_documents(keywords, band, is_self_attention=queries == keys)
        mask = mask if band is None else None  # it holds no padding
    elif queries == keys and not is_full_mask:
        documents = _documents_by_position(keywords.get("position_ids"), band, batch, queries)

    if isinstance(documents, Documents) and position_bias is None and not is_full_mask:
        return documents.attend(q, k, v, window, **options), None
    functions = []
    if documents is not None:
        functions.append(packed_sequence_mask_function(packing.numbers(documents, batch, queries).to(q.device)))
    if isinstance(mask, BlockMask):
        if not functions and position_bias is None:
            return attention_heads_first(q, k, v, heads_first_out=False, mask=mask, **options), None
        functions.append(mask.mask_mod)
        mask = None
    if functions:
        options["mask_mod"] = and_masks(*functions)
    mask = None if mask is None else mask.to(q.device)
    if position_bias is not None:
        mask = _with_bias(mask, position_bias)
    if mask is not None:
        options["mask"] = mask
    if band is not None and band.lengths is not None:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return attention_cached(q, k, v, band.lengths.to(q.device), window=window, **options), None
    return attention_heads_first(q, k, v, heads_first_out=False, window=window, **options), None


def _pattern(
    given: torch.Tensor | LazyMask | None, q: torch.Tensor, keys: int
) -> tuple[BandMask | None, torch.Tensor | BlockMask | None, Window]:
    """The band, if that is still all there is to the mask; the mask for the kernel; and the window."""
    if isinstance(given, LazyMask):
        fits = given.shape[2:] == (q.shape[2], keys)
        if isinstance(given, BandMask) and given.built is None and (fits or given.window == EVERYTHING):
            return given, given.real_keys, given.window
        if isinstance(given, FunctionMask) and given.built is None and fits and given.device == q.device:
            return None, given.blocks, EVERYTHING
        return None, given.tensor(), EVERYTHING
    if given is not None and given.dim() != 4:  # a 2-D one has a row for each sequence, not for each query
        raise ValueError(
            f"attention_mask has shape {tuple(given.shape)}; it must be (batch, 1 or heads, queries, keys)"
        )
    return None, given, EVERYTHING


def _stated_documents(keywords: dict[str, Any], band: BandMask | None, is_self_attention: bool) -> Documents:
    what = "cu_seq_lens_q together with padding or cached keys"
    if not is_self_attention or (band is not None and band.lengths is not None):
        raise unsupported(what)
    if band is not None and band.real_keys is not None:  # a compiled pass has not looked whether they are all real
        packing.refuse_any(~band.real_keys, what)
    bounds, key_bounds = keywords["cu_seq_lens_q"], keywords.get("cu_seq_lens_k")
    key_bounds = bounds if key_bounds is None else key_bounds
    return Documents(bounds, key_bounds, keywords.get("max_length_q"))


def _documents_by_position(positions: Any, band: BandMask | None, batch: int, length: int) -> packing.Packing | None:
    """Some models give the positions to their layers alone, and not to their masks."""
    if band is not None and (band.knows_packing or positions is None):
        return band.documents
    real = None if band is None else band.real
    documents = packing.from_starts(packing.restarts(positions, batch, length, real), real)
    if band is not None and not torch.compiler.is_compiling():  # a compiled checkpoint must change nothing outside it
        band.knows_packing, band.documents = True, documents
    return documents


def _refuse_unsupported(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    config = getattr(module, "config", None)  # its property would take a third of this function's time
    if keywords.get("output_attentions", config is not None and vars(config).get("_output_attentions")):
        raise unsupported("output_attentions, since it never forms the attention weights")
    for name in _UNSUPPORTED:
        if name in keywords and keywords[name] is not None:
            raise unsupported(f"{name} ({_UNSUPPORTED[name]})")


def _is_causal(module: torch.nn.Module, keywords: dict[str, Any]) -> bool:
    """Only a layer with no mask is asked."""
    stated = keywords.get("is_causal")
    return getattr(module, "is_causal", False) if stated is None else stated


def _with_bias(mask: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
