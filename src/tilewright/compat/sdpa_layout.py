"""How PyTorch lays out the result of its SDPA, which decides what `.view` of it is allowed."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch._C import _SDPBackend as Backend

pytorch_sdpa = torch._C._nn.scaled_dot_product_attention  # the public name may have been patched with ours

_MATH, _FLASH, _EFFICIENT = Backend.MATH.value, Backend.FLASH_ATTENTION.value, Backend.EFFICIENT_ATTENTION.value
_CONTIGUOUS, _HEADS_INSIDE = (4, 3, 2, 1), (4, 2, 3, 1)


def result_strides(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, options: dict[str, Any]
) -> tuple[int, ...]:
    """Four strides in the order of the result's, as (batch, heads, sequence, dim). `options` are SDPA's keywords."""
    axes = query.dim()
    if not axes == key.dim() == value.dim() or not (axes == 4 or (axes == 3 and _FUSES_THREE_AXES)):
        return _CONTIGUOUS
    if axes == 3:
        query, key, value = query[None], key[None], value[None]
        mask = mask[None] if mask is not None and mask.dim() == 3 else mask
    backend = _backend(query, key, value, mask, options)
    if backend == _EFFICIENT:
        return _HEADS_INSIDE
    is_padded = query.is_cuda and query.shape[3] % 8 != 0
    return _CONTIGUOUS if backend == _MATH or is_padded else query.stride()


def _backend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, options: dict[str, Any]
) -> int:
    """The one that PyTorch would choose. It cannot be asked while compiling or under vmap."""
    if not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()):
        return torch._fused_sdp_choice(query, key, value, mask, **options)
    broadcasts = key.shape[0] != query.shape[0] or (key.shape[1] != query.shape[1] and not options["enable_gqa"])
    if broadcasts or key.shape[:2] != value.shape[:2] or not query.stride(3) == key.stride(3) == value.stride(3) == 1:
        return _MATH
    if query.is_cuda:
        unfused = _EFFICIENT if key.shape[1] == query.shape[1] else _MATH
        return _FLASH if query.dtype != torch.float32 else unfused
    takes_mask = mask is None or (mask.dim() in (2, 4) and not mask.requires_grad)
    is_fused = takes_mask and not options["dropout_p"] and query.shape[3] == value.shape[3]
    return _FLASH if is_fused else _MATH


def _fuses_three_axes() -> bool:
    """Newer versions of PyTorch do, and the result then lies like the query."""
    x = torch.zeros(2, 2, 8, dtype=torch.float32, device="cpu").transpose(0, 1)
    return not pytorch_sdpa(x, x, x).is_contiguous()


# In a thread of its own: if this one had started OpenMP's workers, a forked child would wait for them for ever.
with ThreadPoolExecutor(1) as _thread:
    _FUSES_THREE_AXES = _thread.submit(_fuses_three_axes).result()
