"""Switches transformers' models to our kernels."""

from transformers import AttentionInterface, AttentionMaskInterface

from tilewright.compat.transformers.attention import attend
from tilewright.compat.transformers.deformable import patch_deformable
from tilewright.compat.transformers.masks import make_mask

__all__ = ["patch_deformable", "register"]


def register() -> None:
    """Enables `attn_implementation="tilewright"`."""
    AttentionInterface.register("tilewright", attend)
    AttentionMaskInterface.register("tilewright", make_mask)  # without one, transformers drops the padding
