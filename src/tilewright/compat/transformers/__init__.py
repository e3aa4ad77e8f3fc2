"""Switches transformers' models to our kernels."""

from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from tilewright.compat.transformers import masks
from tilewright.compat.transformers.attention import attend
from tilewright.compat.transformers.deformable import patch_deformable

__all__ = ["patch_deformable", "register"]


def register() -> None:
    """Enables `attn_implementation="tilewright"`."""
    AttentionInterface.register(masks.NAME, attend)
    AttentionMaskInterface.register(masks.NAME, masks.make_mask)  # without one, transformers drops the padding
    masking_utils._preprocess_mask_arguments = masks.mask_arguments
