"""What flash-attn has beside its attention functions, and `install`."""

import importlib.metadata
import sys

import pytest
import torch
from transformers.utils import import_utils

import oracle
import tilewright.compat
from tilewright.compat.flash_attn import bert_padding
from tilewright.compat.flash_attn.layers import rotary
from transformers_models import build, prompts


def test_unpadding_and_padding_undo_each_other():
    x, mask = torch.randn(2, 4, 3, requires_grad=True), torch.tensor([[0, 1, 1, 0], [1, 1, 0, 1]])
    packed, indices, bounds, longest, used = bert_padding.unpad_input(x, mask)
    assert torch.equal(packed, x[mask == 1])
    assert (indices.tolist(), bounds.tolist(), longest, used.tolist()) == ([1, 2, 4, 5, 7], [0, 2, 5], 3, [2, 3])
    assert (bounds.dtype, used.dtype, type(longest)) == (torch.int32, torch.int32, int)
    padded = bert_padding.pad_input(packed, indices, 2, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0], mask[..., None].expand_as(x).float())

    _, _, bounds, longest, used = bert_padding.unpad_input(
        x, mask == 1, torch.tensor([[0, 0, 0, 1], [0, 0, 1, 0]]) == 1
    )
    assert (bounds.tolist(), longest, used.tolist()) == ([0, 3, 7], 4, [2, 3])


def test_unpadding_rows_of_several_sequences():
    lengths = torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    packed, _, bounds, longest = bert_padding.unpad_input_for_concatenated_sequences(
        torch.arange(8).view(2, 4), lengths
    )
    assert (packed.tolist(), bounds.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4)


def tables(device):
    angles = torch.rand(20, 4, device=device) * 6
    return angles.cos(), angles.sin()


@pytest.mark.parametrize(("interleaved", "inplace"), [(False, True), (True, False)])
@pytest.mark.parametrize("offsets", [3, [5, 0]], ids=str)
@pytest.mark.parametrize("packed", [False, True])
def test_rotary(fast_device, packed, offsets, interleaved, inplace):
    x, (cos, sin) = torch.randn(2, 6, 2, 12, device=fast_device, requires_grad=True), tables(fast_device)
    positions = torch.arange(6, device=fast_device) + torch.tensor(offsets, device=fast_device).view(-1, 1)
    expected = oracle.rope(x, cos, sin, positions, interleaved)
    expected = [expected, *torch.autograd.grad(expected.sin().sum(), x)]
    offsets = offsets if isinstance(offsets, int) else torch.tensor(offsets, device=fast_device)
    given, bounds = (x.flatten(0, 1), torch.tensor([0, 6, 12], device=fast_device)) if packed else (x, None)
    out = rotary.apply_rotary_emb(given, cos, sin, interleaved, inplace, offsets, bounds, 6).view_as(x)
    torch.testing.assert_close([out, *torch.autograd.grad(out.sin().sum(), x)], expected)
    assert torch.equal(x, out) == inplace


@pytest.mark.parametrize(
    ("name", "shape", "rotated", "options"),
    [("qkv_", (3, 2), 4, {}), ("qkv_", (6,), 5, {"num_heads_q": 4}), ("kv_", (2, 3), 3, {})],
)
def test_rotary_leaves_packed_values_alone(name, shape, rotated, options):
    x, (cos, sin) = torch.randn(2, 5, *shape, 8, requires_grad=True), tables("cpu")
    heads = x.flatten(2, -2)
    expected = torch.cat([oracle.rope(heads[:, :, :rotated], cos, sin, torch.arange(5)), heads[:, :, rotated:]], 2)
    out = getattr(rotary, f"apply_rotary_emb_{name}")(x, cos, sin, **options)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sin().sum(), x)] for y in (out, expected.view_as(x))))
    assert torch.equal(x, out)


@pytest.fixture
def installed(monkeypatch):
    """After transformers has looked for the real package, and only for one test."""
    import_utils.is_flash_attn_2_available()
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(import_utils, "is_torch_cuda_available", lambda: True)  # it refuses the CPU
    tilewright.compat.install()
    yield
    monkeypatch.undo()
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]
    import_utils.is_flash_attn_2_available.cache_clear()
    import_utils.is_flash_attn_3_available.cache_clear()


def test_install_gives_our_modules_under_their_names(installed):
    for name in ("flash_attn", "flash_attn.layers.rotary", "flash_attn.flash_attn_interface", "flash_attn_interface"):
        assert importlib.import_module(name) is importlib.import_module(f"tilewright.compat.{name}")
    assert importlib.metadata.version("flash-attn") == tilewright.compat.flash_attn.__version__
    assert (
        importlib.metadata.distribution("flash-attn").locate_file("flash_attn").is_dir()
    )  # tools that list packages ask


@torch.no_grad()
def test_transformers_own_flash_attention_runs_on_ours(fast_device, installed):
    (ids, mask), model = prompts(fast_device, "left"), build("mistral", fast_device, "eager")
    expected = model(ids, attention_mask=mask).logits[mask == 1]
    for name in ("flash_attention_2", "flash_attention_3"):
        if fast_device == "cuda":
            model.set_attn_implementation(name)
        else:
            model.config._attn_implementation = name
        assert oracle.row_errors(model(ids, attention_mask=mask).logits[mask == 1], expected.double()).max() < 1e-5
