"""Properties of the readers of packed weights, in every tool's format."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from quantized_checkpoints import FORMATS
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.quantization import read_quantization
from tilewright.models.tensors import Naming, SavedTensors
from tilewright.ops.linear.weight import Cut

NAME = "model.layers.0.mlp.down_proj"
SIDES = st.integers(1, 40).map(lambda words: 8 * words)


def spans(size):
    ends = st.lists(st.integers(0, size) | st.sampled_from(range(0, size + 1, 32)), min_size=2, max_size=2, unique=True)
    return ends.map(lambda pair: slice(*sorted(pair)))


def read(folder, format, tensors, cut):
    (folder / "config.json").write_text(json.dumps({"quantization_config": FORMATS[format][0]}))
    save_file({f"{NAME}.{suffix}": x.contiguous() for suffix, x in tensors.items()}, folder / "model.safetensors")
    checkpoint = Checkpoint(folder)
    scheme, saved = read_quantization(checkpoint, None).scheme_of(NAME), SavedTensors(checkpoint, Naming())
    plan = scheme.expected(saved, NAME, cut)
    return scheme.read(saved, plan, {role: saved.read(each.name) for role, each in plan.items()}, [cut])[0]


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=6)
@given(features=SIDES, width=SIDES, data=st.data())
def test_any_cut_of_any_shape_is_read_exactly(tmp_path_factory, format, features, width, data):
    """Sides that end in mid-group, and cuts that start in mid-word."""
    torch.manual_seed(features + width)
    tensors, values = FORMATS[format][1]((features, width))
    cut = Cut(features, width, data.draw(spans(features)), data.draw(spans(width)))
    weight = read(tmp_path_factory.mktemp("packed"), format, tensors, cut)
    assert torch.equal(weight.dequantize(), values[cut.rows, cut.columns])
