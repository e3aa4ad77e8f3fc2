"""The kernels inside vLLM, as peers where it is installed: FlashAttention-3, CUTLASS in FP8, Marlin and Machete."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tilewright.ops.linear.quantized import QuantizedWeight, unpack
from tilewright.runtime.device import gpu_of
from tilewright.runtime.timing import Work

INSTALLED = importlib.util.find_spec("vllm") is not None
FLASH_ATTENTION = "FlashAttention-3"


class Projection(NamedTuple):
    """`product(*inputs(x), *weight)` is `linear` of x. Only `product` is timed."""

    weight: tuple[Any, ...]
    product: Callable[..., torch.Tensor]
    inputs: Callable[[torch.Tensor], tuple[torch.Tensor, ...]] = lambda x: (x,)


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, causal: bool) -> dict[str, Work]:
    """This build takes only packed sequences."""
    if not (INSTALLED and gpu_of(q.device).is_hopper):
        return {}
    flash, (batch, length, *_) = _module("vllm_flash_attn"), q.shape
    bounds = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * length
    packed = {"q": q.flatten(0, 1), "k": k.flatten(0, 1), "v": v.flatten(0, 1)}
    lengths = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": length, "max_seqlen_k": length}
    return {
        FLASH_ATTENTION: lambda: flash.flash_attn_varlen_func(**packed, **lengths, causal=causal, fa_version=3).view_as(
            q
        )
    }


def projections(weight: QuantizedWeight, dtype: torch.dtype) -> dict[str, Projection]:
    """Of the same values: FP8 with a scale for each row, or int4 in groups without zero points."""
    gpu = gpu_of(weight.device)
    if not INSTALLED:
        return {}
    if weight.format == "fp8":
        return {"CUTLASS": _cutlass(weight, dtype)} if gpu.capability >= (8, 9) else {}
    kernels = {"Marlin": _marlin} | ({"Machete": _machete} if gpu.is_hopper else {})
    return {
        name: prepare(_as_gptq(weight), weight.scales.T.to(dtype).contiguous()) for name, prepare in kernels.items()
    }


def _module(name: str) -> Any:
    with contextlib.redirect_stdout(sys.stderr):  # which its log then keeps to
        return importlib.import_module(f"vllm.{name}")


def _cutlass(weight: QuantizedWeight, dtype: torch.dtype) -> Projection:
    """It takes x in FP8 too, and is spared the time of that."""
    ops = _module("_custom_ops")
    return Projection(
        (weight.data.T, weight.scales.float()),
        lambda x, x_scales, data, scales: ops.cutlass_scaled_mm(x, data, x_scales, scales, dtype),
        lambda x: ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True),
    )


def _as_gptq(weight: QuantizedWeight) -> torch.Tensor:
    """(width / 8, features), with eight columns' codes in each word."""
    codes = unpack(weight.data).to(torch.uint8)
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32).T


def _marlin(words: torch.Tensor, scales: torch.Tensor) -> Projection:
    ops, marlin = _module("_custom_ops"), _module("model_executor.layers.quantization.utils.marlin_utils")
    width, features, nothing = 8 * words.shape[0], words.shape[1], words.new_empty(0)
    settings = {
        "weight_zp": nothing,
        "g_idx": nothing,
        "g_idx_sort_indices": nothing,
        "workspace": marlin.marlin_make_workspace_new(words.device),
        "wtype": _module("scalar_type").scalar_types.uint4b8,
        "output_size_per_partition": features,
        "input_size_per_partition": width,
        "is_k_full": True,
    }
    data = ops.gptq_marlin_repack(words.contiguous(), nothing, width, features, 4)
    return Projection(
        (data, marlin.marlin_permute_scales(scales, width, features, width // len(scales))),
        lambda x, data, scales: marlin.apply_gptq_marlin_linear(x, data, scales, **settings),
    )


def _machete(words: torch.Tensor, scales: torch.Tensor) -> Projection:
    ops, kind = _module("_custom_ops"), _module("scalar_type").scalar_types.uint4b8
    group_size = 8 * len(words) // len(scales)
    return Projection(
        (ops.machete_prepack_B(words, scales.dtype, kind, scales.dtype), scales),
        lambda x, data, scales: ops.machete_mm(x, data, kind, b_group_scales=scales, b_group_size=group_size),
    )
