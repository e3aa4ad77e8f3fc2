"""Stands in for `torch.nn.attention.flex_attention`, and needs no `torch.compile`."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    FlexKernelOptions,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

from tilewright.compat.arguments import autocast, number
from tilewright.ops import checks
from tilewright.ops.attention.api import attention_heads_first
from tilewright.ops.attention.call import DTYPES
from tilewright.ops.attention.score import block_mask as ours

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]
_PARTIAL, _FULL = 1, 2
_converted: "weakref.WeakKeyDictionary[pytorch.BlockMask, tuple[Any, ours.BlockMask]]" = weakref.WeakKeyDictionary()


class BlockMask(ours.BlockMask):
    """The rest of PyTorch's interface, such as slices and `to_string`, is served by a mask that PyTorch makes."""

    from_kv_blocks = pytorch.BlockMask.from_kv_blocks

    def __getitem__(self, index: Any) -> pytorch.BlockMask:
        return self._theirs()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not (name in pytorch.BlockMask.__annotations__ or hasattr(pytorch.BlockMask, name)):
            raise AttributeError(f"a BlockMask has no attribute {name!r}")
        return getattr(self._theirs(), name)

    def _theirs(self) -> pytorch.BlockMask:
        return pytorch.create_block_mask(self.mask_mod, *self.shape, self.device)


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: Any = True,
) -> BlockMask:
    """The arguments after `device` steer only PyTorch's kernels."""
    made = ours.block_mask(mask_mod, B, H, Q_LEN, KV_LEN, device)
    return BlockMask(mask_mod, B, H, Q_LEN, KV_LEN, made.device, made.key_blocks, made.query_blocks)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: ours.BlockMask | pytorch.BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Tensors are (batch, heads, sequence, dim). The result lies in memory as the query does."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.require_tensor(name, tensor, DTYPES)
        checks.require_shape(name, tensor, batch=None, heads=None, sequence=None, dim=None)
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}; that needs enable_gqa=True")
    if return_aux is not None and return_lse:
        raise ValueError("return_lse cannot go with return_aux; ask for AuxRequest(lse=True)")
    if return_aux is not None and return_aux.max_scores:
        raise NotImplementedError("tilewright does not return max_scores")
    if isinstance(block_mask, pytorch.BlockMask):
        block_mask = _ours(block_mask, query.shape[2], key.shape[2])
    elif not (block_mask is None or isinstance(block_mask, ours.BlockMask)):
        raise TypeError(f"block_mask must be a BlockMask, not {type(block_mask).__name__}")
    if checks.any_autocast():
        query, key, value = autocast(query), autocast(key), autocast(value)
    if key.shape[0] == value.shape[0] == 1 != query.shape[0]:
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))

    heads_first, wants_lse = query.stride(1) >= query.stride(2), return_aux.lse if return_aux else return_lse
    options = {"scale": number(scale), "score_mod": score_mod, "mask": block_mask, "return_lse": wants_lse}
    results = attention_heads_first(query, key, value, heads_first_out=heads_first, **options)
    out, lse = results if wants_lse else (results, None)
    out = out if heads_first else out.transpose(1, 2)
    if return_aux is not None:
        return out, AuxOutput(lse=lse)
    return (out, lse) if return_lse else out


def _ours(theirs: pytorch.BlockMask, queries: int, keys: int) -> ours.BlockMask:
    lengths = (queries, keys) if theirs.BLOCK_SIZE[0] >= 2**30 else theirs.seq_lengths  # one block, for any length
    lists = theirs.kv_num_blocks, theirs.kv_indices, theirs.full_kv_num_blocks, theirs.full_kv_indices
    tensors = [x for x in lists if x is not None]
    if (
        torch.compiler.is_compiling()
        or any(x.is_inference() for x in tensors)
        or (tensors[0].is_cuda and torch.cuda.is_current_stream_capturing())
    ):  # what is written to the lists would go unnoticed
        return _convert(theirs, *lengths)
    state = theirs.mask_mod, lengths, [(x.data_ptr(), x._version) for x in tensors]
    if theirs not in _converted or _converted[theirs][0] != state:
        _converted[theirs] = state, _convert(theirs, *lengths)
    return _converted[theirs][1]


def _convert(theirs: pytorch.BlockMask, queries: int, keys: int) -> ours.BlockMask:
    """Its lists count as well as its function, since those from `from_kv_blocks` may be all that it has."""
    (height, width), function = theirs.BLOCK_SIZE, theirs.mask_mod
    columns = -(-keys // width)
    kinds = theirs.kv_indices.new_zeros((*theirs.kv_indices.shape[:-1], columns + 1), dtype=torch.int8)
    for kind, counts, indices in (
        (_PARTIAL, theirs.kv_num_blocks, theirs.kv_indices),
        (_FULL, theirs.full_kv_num_blocks, theirs.full_kv_indices),
    ):
        if counts is not None and indices is not None:
            in_use = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            kinds.scatter_(-1, indices.long().clamp(0, columns).where(in_use, columns), kind)
    kinds = kinds[(None,) * (4 - kinds.dim())]

    def listed(b: Any, h: Any, i: Any, j: Any) -> Any:
        kind = kinds[b, h, i // height, j // width]  # an axis of one element serves every index
        return (kind == _FULL) | ((kind == _PARTIAL) & function(b, h, i, j))

    return ours.block_mask(listed, kinds.shape[0], kinds.shape[1], queries, keys, kinds.device)
