"""In place of `mmcv.ops.multi_scale_deform_attn`'s function. mmcv itself is not needed."""

import torch

from tilewright.ops.deformable.api import deformable_attention


class MultiScaleDeformableAttnFunction:
    @staticmethod
    def apply(
        value: torch.Tensor,
        value_spatial_shapes: torch.Tensor,
        value_level_start_index: torch.Tensor,
        sampling_locations: torch.Tensor,
        attention_weights: torch.Tensor,
        im2col_step: int | torch.Tensor = 64,
    ) -> torch.Tensor:
        """The levels lie one after another, so their starts follow from the shapes. Any batch goes in one launch."""
        return deformable_attention(value, value_spatial_shapes, sampling_locations, attention_weights)
