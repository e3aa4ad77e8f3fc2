import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from tilewright.compat.mmcv import MultiScaleDeformableAttnFunction
from tilewright.compat.transformers import patch_deformable


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


def backbone(stages):
    return transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, out_indices=stages)


def deformable_detr():
    sizes = {"d_model": 64, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 2}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_queries": 10}
    config = transformers.DeformableDetrConfig(backbone_config=backbone([2, 3, 4]), **sizes, **heads)
    return transformers.DeformableDetrForObjectDetection(config), "pred_boxes", 3


def mask2former():
    sizes = {"feature_size": 32, "mask_feature_size": 32, "hidden_dim": 32, "encoder_feedforward_dim": 32}
    sizes |= {"dim_feedforward": 32, "encoder_layers": 1, "decoder_layers": 2, "num_attention_heads": 2}
    config = transformers.Mask2FormerConfig(backbone_config=backbone([1, 2, 3, 4]), num_queries=5, **sizes)
    return transformers.Mask2FormerModel(config), "pixel_decoder_last_hidden_state", 1


@pytest.mark.parametrize("make", [deformable_detr, mask2former])
def test_a_patched_model_gives_the_same_outputs_and_gradients(fast_device, make, monkeypatch):
    model, output, layers = make()
    model = model.eval().to(fast_device)
    for name, parameter in model.named_parameters():  # they start at zero, which puts every point on a pixel's edge
        if "sampling_offsets" in name or "attention_weights" in name or "bbox_embed" in name:
            parameter.data.normal_(std=0.1)
    patched, images = copy.deepcopy(model), torch.randn(2, 3, 96, 128, device=fast_device)
    assert patch_deformable(patch_deformable(patched)) is patched
    assert list(patched.state_dict()) == list(model.state_dict())

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    results = []
    for each in (model, patched):
        with Operators() as operators:
            out = getattr(each(images), output)
        out.square().sum().backward()
        results.append([out.flatten(), torch.cat([p.grad.flatten() for p in each.parameters() if p.grad is not None])])
        assert operators.seen.count(torch.ops.tilewright.deformable_attention.default) == (
            layers if each is patched else 0
        )
    for expected, found in zip(*results, strict=True):
        assert (found - expected).norm() < 1e-4 * expected.norm()


def test_a_model_with_nothing_to_patch_is_refused():
    with pytest.raises(ValueError, match="Linear has no deformable attention"):
        patch_deformable(torch.nn.Linear(1, 1))


def test_the_mmcv_function_passes_gradcheck_in_float64(fast_device):
    shapes, starts = torch.tensor([[3, 2], [2, 1]], device=fast_device), torch.tensor([0, 6], device=fast_device)
    sizes = (1, 8, 1, 2), (1, 2, 1, 2, 2, 2), (1, 2, 1, 2, 2)
    value, locations, weights = (torch.rand(x, dtype=torch.float64, device=fast_device).requires_grad_() for x in sizes)
    arguments = (value, shapes, starts, locations, weights, 2)
    assert torch.autograd.gradcheck(MultiScaleDeformableAttnFunction.apply, arguments, nondet_tol=1e-12)
