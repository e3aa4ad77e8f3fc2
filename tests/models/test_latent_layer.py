"""Latent attention against transformers, by both of its ways. Every layer's MLP is dense."""

import copy
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import oracle
import quantized_checkpoints
import tilewright as tw
import tiny_models
from attention_cases import kernels_launched
from family_models import assert_generates_in_half_precision
from tilewright.models import latent
from tiny_models import logits_along, their_logits

TOKENS = list(range(40, 76))
SHAPE = {"family": "deepseek_v3", "tokenizer": False, "num_key_value_heads": 4, "first_k_dense_replace": 2}
SHAPE |= {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
PUBLISHED = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


def save(folder, save=tiny_models.save, **changes):
    shape = copy.deepcopy(SHAPE | changes)
    return save(folder, head_dim=shape["qk_rope_head_dim"], **shape)


def assert_close(llm, model, dtype=torch.float32, tokens=TOKENS):
    truth, own = (
        their_logits(copy.deepcopy(model).to(each), tokens, len(tokens) - 2) for each in (torch.float64, dtype)
    )
    ours = logits_along(llm, tokens, len(tokens) - 2)
    assert oracle.row_errors(ours, truth).max() <= 2 * oracle.row_errors(own, truth).max()


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}, "attention_bias": True},
        {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "rms_norm_eps": 0.1},
    ],
)
def test_its_options(tmp_path, changes):
    model = save(tmp_path, **changes)
    assert_close(tw.LLM(tmp_path, device="cpu"), model)


def test_on_the_kernels(tmp_path, kernel_device):
    model = save(tmp_path, hidden_size=16, intermediate_size=16, num_hidden_layers=1, vocab_size=16, eos_token_id=0)
    assert_close(tw.LLM(tmp_path, device=kernel_device, dtype=torch.float16), model, torch.float16, [3, 1, 4, 15, 9])


@pytest.mark.parametrize("expands", [False, True])
@pytest.mark.parametrize("place", tiny_models.PLACES)
def test_chunks_after_cached_tokens_beside_decoding(tmp_path, monkeypatch, place, expands):
    monkeypatch.setattr(latent.LatentAttention, "_expands", lambda _, queries, step: expands and queries > 0)
    monkeypatch.setattr(latent, "EXPANDED_BYTES", 20_000)  # from one head at a time to all
    model, prompts = save(tmp_path), [[7], TOKENS * 2, TOKENS[::-1], [*TOKENS, 5]]
    params = tw.SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=True)
    completions = tiny_models.llm_on(place, tmp_path, prefill_chunk=29, max_batch=4).generate(prompts, params)
    for prompt, ours in zip(prompts, completions, strict=True):
        theirs = their_logits(model, prompt + ours.token_ids[:-1], len(prompt)).log_softmax(-1).max(-1)
        assert ours.token_ids == theirs.indices.tolist()
        assert ours.logprobs == pytest.approx(theirs.values.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("queries", "keys", "expands"), [(5, 5, True), (256, 9000, True), (100, 9000, False), (4096, 200_000, False)]
)
def test_a_chunk_goes_the_cheaper_way(queries, keys, expands):
    layer = mock.Mock(kv_rank=512, nope_dim=128, v_dim=128)
    step = mock.Mock(prefill_keys=keys, query_bounds=[0, queries])
    assert latent.LatentAttention._expands(layer, queries, step) == expands


@pytest.mark.parametrize("format", ["fp8-block", "awq"])
def test_a_quantized_checkpoint(tmp_path, format):
    makers = {"kv_a_proj_with_mqa": quantized_checkpoints.FORMATS[format][1]}
    sizes = {"q_lora_rank": 160, "kv_lora_rank": 160, "qk_nope_head_dim": 32}
    model = save(tmp_path, quantized_checkpoints.save, format=format, makers=makers, **sizes)
    assert_close(tw.LLM(tmp_path, device="cpu", dtype=torch.float32), model)


def test_an_fp8_cache(tmp_path, fast_device):
    model, path = save(tmp_path), tmp_path / "model.safetensors"
    save_file(load_file(path) | {f"model.layers.0.self_attn.{x}_scale": torch.tensor(1e-4) for x in "kv"}, path)
    ours = logits_along(tw.LLM(tmp_path, device=fast_device, cache_dtype="fp8"), TOKENS, 30)
    assert 1e-4 < oracle.row_errors(ours, their_logits(model, TOKENS, 30).double()).max() < 2**-3  # e4m3's epsilon


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_published_sizes_decode_on_the_latent_kernel(tmp_path):
    model = save(tmp_path, **PUBLISHED)
    llm = tw.LLM(tmp_path, dtype=torch.bfloat16)
    assert_close(llm, model, torch.bfloat16, TOKENS * 8)
    assert {"hopper_attention", "latent_attention"} <= set(kernels_launched(lambda: logits_along(llm, TOKENS * 8, 287)))
    assert_generates_in_half_precision(tmp_path, model)
