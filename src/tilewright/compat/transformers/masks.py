"""Describes a mask as a window or a function, so that no tensor is built and the kernels skip what it hides."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from tilewright.compat.transformers import packing
from tilewright.ops.attention.api import Window
from tilewright.ops.attention.call import FEW_QUERIES
from tilewright.ops.attention.score.block_mask import BlockMask, block_mask

NAME = "tilewright"
EVERYTHING: Window = (None, None)
_their_mask_arguments = masking_utils._preprocess_mask_arguments


@dataclass(eq=False)
class LazyMask:
    """A (batch, 1, queries, keys) mask.

    Some models compute with their mask before attention, or instead of calling ours. To them this acts as the
    additive tensor that eager attention gets, which is built on first use and from then on is the mask.
    """

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    built: torch.Tensor | None = field(default=None, kw_only=True)
    ndim = 4

    def hidden(self) -> torch.Tensor:
        raise NotImplementedError

    def tensor(self) -> torch.Tensor:
        if self.built is None:
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.built = zeros.masked_fill_(self.hidden(), torch.finfo(self.dtype).min)
        return self.built

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(LazyMask, LazyMask.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"a mask has no attribute {name!r}")
        return getattr(self.tensor(), name)


@dataclass(eq=False)
class BandMask(LazyMask):
    """A window around each query, less padding and other documents."""

    window: Window
    lengths: torch.Tensor | None  # (batch): how much of a static cache is filled, these queries' keys included
    real_keys: torch.Tensor | None  # (batch, 1, 1, keys): False for padding
    knows_packing: bool = False  # it is looked for once in a forward pass, since that waits for the GPU
    documents: packing.Packing | None = None

    @property
    def real(self) -> torch.Tensor | None:
        return None if self.real_keys is None else self.real_keys[:, 0, 0]

    def hidden(self) -> torch.Tensor:
        batch, _, queries, keys = self.shape
        ends = keys if self.lengths is None else self.lengths[:, None, None, None]
        places = torch.arange(-queries, 0, device=self.device)[:, None] + ends
        ahead = torch.arange(keys, device=self.device) - places
        left, right = self.window
        hidden = torch.zeros_like(ahead, dtype=torch.bool) if left is None else ahead < -left
        if right is not None:
            hidden = hidden | (ahead > right)
        if self.real_keys is not None:
            hidden = hidden | ~self.real_keys
        if self.documents is not None:
            numbers = packing.numbers(self.documents, batch, queries)
            hidden = hidden | (numbers[:, None, :, None] != numbers[:, None, None, :])
        return hidden


@dataclass(eq=False)
class FunctionMask(LazyMask):
    """Any other pattern, such as chunks or image tokens, by transformers' own function."""

    blocks: BlockMask

    def hidden(self) -> torch.Tensor:
        batch, _, queries, keys = self.shape
        return ~masking_utils.sdpa_mask(
            batch_size=batch,
            q_length=queries,
            kv_length=keys,
            mask_function=self.blocks.mask_mod,
            allow_is_causal_skip=False,
            device=self.device,
        )


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda mask, *operands: getattr(mask.tensor(), name)(*operands)


# Python looks operators up on the class, past `__getattr__`.
for _operator in ("getitem", "setitem", "eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "rsub", "mul", "truediv"):
    setattr(LazyMask, f"__{_operator}__", _on_the_tensor(f"__{_operator}__"))


class Queries(NamedTuple):
    """What `make_mask` gets as its `q_offset`, the one argument that transformers passes on unread."""

    offset: int | torch.Tensor
    positions: torch.Tensor | None  # None in cross-attention, where they say nothing about the keys


def mask_arguments(config: Any, *arguments: Any, **keywords: Any) -> Any:
    """In place of transformers' `_preprocess_mask_arguments`, which it is for every other implementation.

    That looks for packing only with neither a cache nor an `attention_mask`, and hides what it finds in a closure.
    """
    if config._attn_implementation != NAME or keywords:
        return _their_mask_arguments(config, *arguments, **keywords)
    embeds, attention_mask, cache, positions, layer, *encoded = arguments
    is_final, mask, packed, q_length, kv_length, q_offset, kv_offset = _their_mask_arguments(
        config, embeds, attention_mask, cache, None, layer, *encoded
    )
    if encoded and encoded[0] is not None:
        q_offset = Queries(q_offset, None)
    elif positions is not None:
        q_offset = Queries(q_offset, positions.to(embeds.device))
    return is_final, mask, packed, q_length, kv_length, q_offset, kv_offset


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor | Queries = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., torch.Tensor] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | LazyMask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> torch.Tensor | LazyMask:
    """What `AttentionMaskInterface` calls. Never None, which would leave causality to a guess."""
    if isinstance(attention_mask, LazyMask):  # `generate` makes a static cache's masks before it calls the model
        return attention_mask
    offset, positions = q_offset if isinstance(q_offset, Queries) else (q_offset, None)
    window = _window(mask_function, options)
    end = offset - kv_offset + q_length  # the slot after the last query's; a tensor, from some static caches
    lengths = None
    if window is not None and window != EVERYTHING and (isinstance(end, torch.Tensor) or end != kv_length):
        if window[1] == 0 and (isinstance(end, torch.Tensor) or 0 <= end < kv_length):
            lengths = torch.zeros(batch_size, dtype=torch.int32, device=device) + end
        else:
            window = None

    real = None
    if attention_mask is not None:
        columns = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        columns = columns[:, kv_offset : kv_offset + kv_length]
        # A static cache's decode steps are compiled and replayed, so they must not wait for the GPU or change form.
        if not packing.can_read(columns) or (lengths is not None and q_length == 1) or _has_padding(columns, lengths):
            real = columns.bool()
    starts = None if positions is None else _starts(positions, (batch_size, q_length, kv_length), real, end)

    if starts is not None and _is_chunked(options):
        starts, window = packing.in_chunks(starts, real, options["local_size"]), (None, 0)
    shape = torch.Size((batch_size, 1, q_length, kv_length))
    if window is None:
        if starts is not None:
            within = masking_utils.packed_sequence_mask_function(starts.cumsum(1))
            mask_function = masking_utils.and_masks(mask_function, within)
        # A decode step's tensor is small, and keeps one form in a compiled model.
        if q_length > FEW_QUERIES and (blocks := _blocks(mask_function, shape, offset, kv_offset, real, device)):
            return FunctionMask(shape, dtype, blocks.device, blocks)
        return masking_utils.eager_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            dtype=dtype,
            device=device,
            **options | {"allow_is_bidirectional_skip": False},
        )
    real_keys = None if real is None else real[:, None, None].contiguous()
    return BandMask(
        shape,
        dtype,
        torch.device(device),
        window,
        lengths,
        real_keys,
        knows_packing=isinstance(q_offset, Queries),
        documents=packing.from_starts(starts, real),
    )


def _blocks(
    function: Callable[..., Any],
    shape: torch.Size,
    offset: int | torch.Tensor,
    kv_offset: int,
    real: torch.Tensor | None,
    device: torch.device | str,
) -> BlockMask | None:
    """None if the function is more than elementwise code."""
    offset = offset + 0  # a copy, since a static cache advances its own before attention runs

    def visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        seen = function(b, h, i + offset, j + kv_offset)
        return seen if real is None else seen & real[b, j]

    try:
        return block_mask(visible, shape[0], None, shape[2], shape[3], device)
    except (NotImplementedError, TypeError):
        return None


def _starts(
    positions: Any, sizes: tuple[int, int, int], real: torch.Tensor | None, end: int | torch.Tensor
) -> torch.Tensor | None:
    """`sizes` are (batch, queries, keys), and the queries' own keys lie just before `end`."""
    batch, queries, keys = sizes
    if queries == keys:
        return packing.restarts(positions, batch, queries, real)
    if 1 < queries < keys:
        own = None if real is None else real[:, torch.arange(-queries, 0, device=real.device) + end]
        if (starts := packing.restarts(positions, batch, queries, own)) is not None:
            packing.refuse_any(starts, "packed position_ids together with cached keys or a static cache")
    return None


def _is_chunked(options: dict[str, Any]) -> bool:
    size, config = options.get("local_size"), options.get("config")
    sizes = (getattr(config, "attention_chunk_size", None), getattr(config, "sliding_window", None))
    return size is not None and size == sizes[0] != sizes[1] and bool(options.get("allow_is_causal_skip"))


def _window(mask_function: Callable[..., torch.Tensor], options: dict[str, Any]) -> Window | None:
    """None for any pattern that is not known to be a plain window."""
    if mask_function is masking_utils.causal_mask_function:
        return None, 0
    if mask_function is masking_utils.bidirectional_mask_function:
        return EVERYTHING
    # A local pattern is a closure, which torch.compile cannot look into. It slides or is chunked, as the config tells,
    # and transformers allows a skip only if it has laid nothing else over it.
    size, config = options.get("local_size"), options.get("config")
    if size is None or size != getattr(config, "sliding_window", None):
        return None
    if size == getattr(config, "attention_chunk_size", None):
        return None
    if options.get("allow_is_causal_skip"):
        return size - 1, 0
    return (size, size) if options.get("allow_is_bidirectional_skip") else None


def _has_padding(real_keys: torch.Tensor, lengths: torch.Tensor | None) -> bool:
    """Tokenizers give a mask even where nothing is padded. One read per forward pass spares every layer from it."""
    if lengths is not None:
        real_keys = real_keys | (torch.arange(real_keys.shape[1], device=lengths.device) >= lengths[:, None])
    return not real_keys.all()
