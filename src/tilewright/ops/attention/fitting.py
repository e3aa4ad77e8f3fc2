"""Copies those of a call's tensors that the CUDA kernels cannot read as they lie."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from tilewright.ops.attention.call import Call
from tilewright.runtime import tensor_map

Copy = Callable[[torch.Tensor], torch.Tensor]
DIM_MULTIPLE = 8  # both kernels read 16 bytes at a time


def copies(call: Call) -> dict[str, Copy]:
    """By the field that needs it. Usually there are none."""
    needed: dict[str, Copy] = {}
    for name in ("q", "k", "v"):
        tensor = getattr(call, name)
        if tensor.shape[3] % DIM_MULTIPLE or not tensor_map.can_describe(tensor):
            needed[name] = _with_whole_chunks
    for name in ("query_bounds", "key_bounds", "lengths", "starts", "block_table"):
        if not _is_plain(getattr(call, name), torch.int32):
            needed[name] = _as_int32
    for name in ("alibi_slopes", "sinks"):
        if not _is_plain(getattr(call, name), torch.float32):
            needed[name] = lambda tensor: tensor.float().contiguous()
    if call.mask is not None and not _comes_in_pairs(call.mask, call.capacity):
        needed["mask"] = partial(_in_pairs, keys=call.capacity)
    return needed


def run_on_copies(
    attention: Callable[..., list[torch.Tensor]], needed: dict[str, Copy], call: Call
) -> list[torch.Tensor]:
    copied = {name: copy(getattr(call, name)) for name, copy in needed.items()}
    out, *lse = attention(*call._replace(scale=call.softmax_scale, **copied))  # type: ignore[arg-type]
    return [out[..., : call.v.shape[3]].contiguous(), *lse]


def _is_plain(tensor: torch.Tensor | None, dtype: torch.dtype) -> bool:
    return tensor is None or (tensor.dtype == dtype and (tensor.shape[-1] <= 1 or tensor.stride(-1) == 1))


def _as_int32(indices: torch.Tensor) -> torch.Tensor:
    return indices.clamp(-1, 2**31 - 1).int().contiguous()


def _with_whole_chunks(tensor: torch.Tensor) -> torch.Tensor:
    return F.pad(tensor, (0, -tensor.shape[3] % DIM_MULTIPLE)).contiguous()


def _comes_in_pairs(mask: torch.Tensor, keys: int) -> bool:
    strides = (stride for size, stride in zip(mask.shape[:3], mask.stride(), strict=False) if size > 1)
    offsets = (mask.shape[3], mask.data_ptr() // mask.element_size(), *strides)
    return mask.shape[3] >= keys and mask.stride(3) == 1 and all(offset % 2 == 0 for offset in offsets)


def _in_pairs(mask: torch.Tensor, keys: int) -> torch.Tensor:
    distinct = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:3])]
    return F.pad(distinct.expand(-1, -1, -1, keys), (0, keys % 2)).contiguous()
