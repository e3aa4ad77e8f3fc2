import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

import oracle
import tilewright as tw
import tiny_models

TOKENS, PROMPT = list(range(40, 62)), 19
SCALES = [(0.003, 0.7), (0.41, 0.002)]  # of each layer's k and v; the small ones make many numbers saturate


def logits_with_rounding(model, scales):
    class Rounding(DynamicCache):
        def update(self, k, v, layer, *_, **__):
            pairs = zip((k, v), scales[layer], strict=True)
            return [(x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype) * scale for x, scale in pairs]

    with torch.no_grad():
        return model.double()(torch.tensor([TOKENS]), None, None, Rounding()).logits[0, PROMPT - 1 :]


@pytest.mark.parametrize("spelling", [None, "{0}_scale", "{0}_proj.output_scale"])
def test_a_model_attends_to_its_keys_and_values_rounded_by_the_checkpoints_scales(tmp_path, device, spelling):
    model, scales = tiny_models.save(tmp_path), SCALES if spelling else [(1, 1)] * 2
    if spelling:
        saved = load_file(tmp_path / "model.safetensors")
        for layer, pair in enumerate(scales):
            for side, scale in zip("kv", pair, strict=True):
                saved[f"model.layers.{layer}.self_attn.{spelling.format(side)}"] = torch.tensor([scale])
        save_file(saved, tmp_path / "model.safetensors")
    llm = tw.LLM(tmp_path, device=device, dtype=torch.float32, cache_dtype="fp8", max_length=32)
    truth, unrounded = logits_with_rounding(model, scales), tiny_models.their_logits(model, TOKENS, PROMPT)
    # Float32's noise may tip a number over a tie, so the yardstick is all that the rounding changes.
    error = oracle.row_errors(tiny_models.logits_along(llm, TOKENS, PROMPT), truth).max()
    assert error < oracle.row_errors(unrounded, truth).min() / 20
