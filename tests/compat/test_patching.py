"""Our functions can be patched over torch's, which their references must then not call."""

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.compat.sdpa import scaled_dot_product_attention

PATCHES = {
    "sdpa": (F, "scaled_dot_product_attention", scaled_dot_product_attention, lambda f, x: f(x, x, x, is_causal=True)),
    "sdpa in float64": (
        F,
        "scaled_dot_product_attention",
        scaled_dot_product_attention,
        lambda f, x: f(*[x.double()] * 3),
    ),
    "linear": (F, "linear", tw.linear, lambda f, x: f(x, x[0, 0], x[0, 0, :, 0])),
    "sort": (torch, "sort", tw.sort, lambda f, x: f(x, dim=2, descending=True, stable=True)),
    "Tensor.sort": (torch.Tensor, "sort", tw.sort, lambda f, x: f(x, -1, True)),
    "topk": (torch, "topk", tw.topk, lambda f, x: f(x, 3, -1, False, True)),
    "Tensor.topk": (torch.Tensor, "topk", tw.topk, lambda f, x: f(x, 3)),
    "argmax": (torch, "argmax", tw.argmax, lambda f, x: f(x, dim=1, keepdim=True)),
    "Tensor.argmax": (torch.Tensor, "argmax", tw.argmax, lambda f, x: f(x, -1)),
    "rms_norm": (
        torch,
        "rms_norm",
        lambda x, _, w, eps: tw.rms_norm(x, w, eps),
        lambda f, x: f(x, [16], x[0, 0, 0], 1e-5),
    ),
}


@pytest.mark.parametrize("case", PATCHES)
def test_a_patched_function_gives_torchs_result(fast_device, case, monkeypatch):
    owner, name, ours, call = PATCHES[case]
    x = torch.randn(2, 2, 5, 16, device=fast_device)
    expected = call(getattr(owner, name), x)
    monkeypatch.setattr(owner, name, ours, raising=False)
    torch.testing.assert_close(call(getattr(owner, name), x), expected)


def test_torchs_own_layer_trains_with_both_patches(fast_device, monkeypatch):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 16, dropout=0.0, device=fast_device)
    x = torch.randn(5, 2, 32, device=fast_device, requires_grad=True)
    expected = torch.autograd.grad(layer(x).sin().sum(), x)
    monkeypatch.setattr(F, "scaled_dot_product_attention", scaled_dot_product_attention)
    monkeypatch.setattr(F, "linear", tw.linear)
    torch.testing.assert_close(torch.autograd.grad(layer(x).sin().sum(), x), expected)
