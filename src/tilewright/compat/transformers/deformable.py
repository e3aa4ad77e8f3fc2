"""Switches the deformable attention of a transformers detector to our kernel."""

import functools
import types
from typing import Any, TypeVar

import torch

from tilewright.ops.deformable.api import deformable_attention

Model = TypeVar("Model", bound=torch.nn.Module)
_SAMPLER_MODULE = "MultiScaleDeformableAttention"  # in the detectors
_SAMPLER_FUNCTION = "multi_scale_deformable_attention"  # in Mask2Former and OneFormer


class DeformableSampler(torch.nn.Module):
    """Takes what transformers' `MultiScaleDeformableAttention` does."""

    def forward(
        self,
        value: torch.Tensor,
        value_spatial_shapes: torch.Tensor,
        value_spatial_shapes_list: list[tuple[int, int]],
        level_start_index: torch.Tensor,
        sampling_locations: torch.Tensor,
        attention_weights: torch.Tensor,
        im2col_step: int,
    ) -> torch.Tensor:
        return deformable_attention(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def patch_deformable(model: Model) -> Model:
    """Changes this model in place, and no other. Its parameters and their names stay as they are."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child).__name__ == _SAMPLER_MODULE and not any(child.children()):
                setattr(module, name, DeformableSampler())
        if _calls_the_function(module) and not _is_patched(module):
            module.__class__ = _with_our_function(type(module))  # type: ignore[arg-type]
    if not any(map(_is_patched, model.modules())):
        raise ValueError(
            f"{type(model).__name__} has no deformable attention that tilewright can replace; it takes that of "
            "Deformable DETR, Grounding DINO, RT-DETR (not v2), Mask2Former and their like"
        )
    return model


def _calls_the_function(module: torch.nn.Module) -> bool:
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and _SAMPLER_FUNCTION in code.co_names


def _is_patched(module: torch.nn.Module) -> bool:
    seen = getattr(type(module).forward, "__globals__", {})
    return isinstance(module, DeformableSampler) or seen.get(_SAMPLER_FUNCTION) is deformable_attention


@functools.cache
def _with_our_function(kind: Any) -> Any:
    """A subclass whose `forward` is the same code, but finds our function under that global name."""
    original = kind.forward
    names = original.__globals__ | {_SAMPLER_FUNCTION: deformable_attention}
    forward = types.FunctionType(
        original.__code__, names, original.__name__, original.__defaults__, original.__closure__
    )
    return type(kind.__name__, (kind,), {"forward": forward})
