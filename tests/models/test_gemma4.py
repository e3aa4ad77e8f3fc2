"""Gemma 4 against transformers. test_families.py has what all families must do."""

import pytest
import torch

import quantized_checkpoints
from family_models import FAMILIES, assert_same_logits, save


@pytest.mark.parametrize("size", ["gemma4_text small", "gemma4_unified_text"])
def test_a_quantized_checkpoint(tmp_path, size):
    own = dict.fromkeys(["per_layer_input_gate", "per_layer_projection"], quantized_checkpoints.FORMATS["awq"][1])
    shape = {"family": size.split()[0], "num_hidden_layers": 2, "tie_word_embeddings": False} | FAMILIES[size]
    shape |= {"hidden_size_per_layer_input": 32} if "small" in size else {}
    assert_same_logits(tmp_path, quantized_checkpoints.save(tmp_path, "awq", makers=own, **shape))


@pytest.mark.gpu
def test_the_published_heads_in_half_precision(tmp_path):
    model = save(tmp_path, "gemma4_text small", head_dim=256, global_head_dim=512, sliding_window=70)
    assert_same_logits(tmp_path, model, "cuda", torch.bfloat16, list(range(40, 200)), prompt_length=150)
