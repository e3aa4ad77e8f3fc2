"""GPU kernels for transformers, compiled at run time. Names load on first use, so importing this is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright import planner as planner
    from tilewright import tma as tma
    from tilewright.engine.llm import LLM as LLM
    from tilewright.engine.params import SamplingParams as SamplingParams
    from tilewright.engine.request import Completion as Completion
    from tilewright.engine.request import ToolCall as ToolCall
    from tilewright.ops.attention.api import attention as attention
    from tilewright.ops.attention.api import attention_cached as attention_cached
    from tilewright.ops.attention.api import attention_varlen as attention_varlen
    from tilewright.ops.attention.hopper.config import HopperAttentionConfig as HopperAttentionConfig
    from tilewright.ops.attention.mma.config import FlashForwardKernelConfig as FlashForwardKernelConfig
    from tilewright.ops.attention.mma.rules import autotune_configs as autotune_configs
    from tilewright.ops.attention.mma.rules import should_autotune_config as should_autotune_config
    from tilewright.ops.attention.score.block_mask import BlockMask as BlockMask
    from tilewright.ops.attention.score.block_mask import block_mask as block_mask
    from tilewright.ops.cache.api import append_to_cache as append_to_cache
    from tilewright.ops.deformable.api import deformable_attention as deformable_attention
    from tilewright.ops.deformable.budget import DeformableTmaConfig as DeformableTmaConfig
    from tilewright.ops.delta.api import gated_delta_rule as gated_delta_rule
    from tilewright.ops.delta.api import gated_delta_step as gated_delta_step
    from tilewright.ops.linear.api import linear as linear
    from tilewright.ops.linear.quantized import QuantizedWeight as QuantizedWeight
    from tilewright.ops.linear.rounding import quantize as quantize
    from tilewright.ops.moe.api import moe as moe
    from tilewright.ops.moe.api import route as route
    from tilewright.ops.norm.api import rms_norm as rms_norm
    from tilewright.ops.reduce.api import Monoid as Monoid
    from tilewright.ops.reduce.api import argmax as argmax
    from tilewright.ops.reduce.api import reduce as reduce
    from tilewright.ops.reduce.api import scan as scan
    from tilewright.ops.rope.api import rope as rope
    from tilewright.ops.sample.api import sample as sample
    from tilewright.ops.sort.api import sort as sort
    from tilewright.ops.sort.api import topk as topk
    from tilewright.ops.swiglu.api import swiglu as swiglu
    from tilewright.runtime.device import reserve_sms as reserve_sms
    from tilewright.runtime.kernel import Kernel as Kernel
    from tilewright.runtime.tuning.tunable import explain as explain
    from tilewright.runtime.tuning.tuner import tune as tune

__version__ = "0.1.0"

_MODULES = ("compat", "planner", "tma")
_HOMES = {
    "LLM": "engine.llm",
    "Completion": "engine.request",
    "ToolCall": "engine.request",
    "SamplingParams": "engine.params",
    "argmax": "ops.reduce.api",
    "attention": "ops.attention.api",
    "attention_cached": "ops.attention.api",
    "attention_varlen": "ops.attention.api",
    "HopperAttentionConfig": "ops.attention.hopper.config",
    "FlashForwardKernelConfig": "ops.attention.mma.config",
    "autotune_configs": "ops.attention.mma.rules",
    "should_autotune_config": "ops.attention.mma.rules",
    "BlockMask": "ops.attention.score.block_mask",
    "block_mask": "ops.attention.score.block_mask",
    "append_to_cache": "ops.cache.api",
    "deformable_attention": "ops.deformable.api",
    "DeformableTmaConfig": "ops.deformable.budget",
    "gated_delta_rule": "ops.delta.api",
    "gated_delta_step": "ops.delta.api",
    "linear": "ops.linear.api",
    "quantize": "ops.linear.rounding",
    "QuantizedWeight": "ops.linear.quantized",
    "moe": "ops.moe.api",
    "route": "ops.moe.api",
    "rms_norm": "ops.norm.api",
    "reduce": "ops.reduce.api",
    "scan": "ops.reduce.api",
    "Monoid": "ops.reduce.api",
    "rope": "ops.rope.api",
    "sample": "ops.sample.api",
    "sort": "ops.sort.api",
    "swiglu": "ops.swiglu.api",
    "topk": "ops.sort.api",
    "explain": "runtime.tuning.tunable",
    "Kernel": "runtime.kernel",
    "reserve_sms": "runtime.device",
    "tune": "runtime.tuning.tuner",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"tilewright.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"tilewright.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, *_MODULES, "__version__"]
