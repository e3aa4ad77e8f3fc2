"""Each family beyond Llama's kin against transformers, past its sliding window and its original context."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import oracle
import tilewright as tw
import tiny_models
from family_models import (
    FACTORS,
    FAMILIES,
    GROWTH,
    LINEAR,
    LONG,
    MIXED,
    TOKENS,
    YARN,
    assert_close,
    assert_same_logits,
    choosing_every_expert,
    logits_on_ranks,
    next_logits,
    save,
)
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.families import read_architecture
from tiny_models import edit_json, logits_along, their_logits

every_family = pytest.mark.parametrize("family", FAMILIES)


@every_family
def test_its_logits_are_transformers(tmp_path, fast_device, family):
    model = save(tmp_path, family, **choosing_every_expert(family))
    assert_same_logits(tmp_path, model, fast_device, torch.bfloat16, list(range(40, 80)))


@pytest.mark.parametrize(
    "family", ["olmo2", "phi3 mini", "qwen3_5_text", "gemma4_text small", "gemma4_text large", "gpt_oss"]
)
def test_on_the_kernels(tmp_path, kernel_device, family):
    """Those that take other paths through them. Small, for the interpreter's sake."""
    shape = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = save(tmp_path, family, head_dim=16, vocab_size=16, eos_token_id=0, **shape | choosing_every_expert(family))
    decoded = [2, 6, 5, 3] if family == "qwen3_5_text" else [2]  # its rows' errors vary too much for two to tell
    assert_same_logits(tmp_path, model, kernel_device, torch.float16, [3, 1, 4, 15, 9, *decoded], prompt_length=5)


@every_family
@pytest.mark.parametrize("place", tiny_models.PLACES[1:])
def test_alone_in_chunks_after_a_prefix_hit_and_in_a_batch_that_is_preempted(tmp_path, place, family):
    model, long = save(tmp_path, family), list(range(100, 131))
    llm = tiny_models.llm_on(place, tmp_path, prefill_chunk=7, max_batch=4, max_length=64, cache_tokens=64)

    def checked(prompts, tokens):
        params = tw.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, logprobs=True)
        completions = llm.generate(prompts, params)
        for prompt, ours in zip(prompts, completions, strict=True):
            theirs = next_logits(model, prompt + ours.token_ids[:-1], len(prompt)).log_softmax(-1).max(-1)
            assert ours.token_ids == theirs.indices.tolist()
            assert ours.logprobs == pytest.approx(theirs.values.tolist(), abs=1e-4)
        return completions

    (first,) = checked([long], 3)
    second, _ = checked([[*long, *first.token_ids, 5, 6], [9]], 3)  # a short prompt that is alone reuses nothing
    assert second.cached_tokens >= 32
    checked([TOKENS[:14], [7], TOKENS[3:12], long[:5]], 20)
    assert llm._loop.scheduler.preemptions > 0


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_moe_text", "deepseek_v3", "gemma4_text large", "granite"])
def test_on_two_ranks(tmp_path, family):
    model = save(tmp_path, family)
    assert_close(logits_on_ranks(tmp_path), model, torch.float32, TOKENS, 18)


@pytest.mark.parametrize("family", ["gpt_oss", "olmo2", "phi3"])
def test_ranks_may_outnumber_the_key_value_heads_and_have_unequal_shares_of_q(tmp_path, family):
    model = save(tmp_path, family, num_attention_heads=6, hidden_size=96)
    assert_close(logits_on_ranks(tmp_path, 4), model, torch.float32, TOKENS, 18)


@every_family
def test_quantized_on_two_ranks_it_is_the_model_with_rounded_weights(tmp_path, family):
    model = save(tmp_path, family)
    for name, weight in model.model.layers.named_parameters():
        if weight.dim() > 1 and not re.search(r"router|\.gate\.|expert_gate|conv1d|kv_b_proj|bias", name):
            weight = weight.mT if family == "gpt_oss" and "experts" in name else weight
            weight.copy_(tw.quantize(weight.data, "int8").dequantize(torch.float32))
    assert_close(logits_on_ranks(tmp_path, quantize="int8"), model, torch.float32, TOKENS, 18)


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        *(
            (family, None)
            for family in ("gemma3_text", "phi3", "mixtral", "granitemoe", "gpt_oss", "gemma4_text large")
        ),
        *((family, "int4") for family in ("phi3", "qwen2_moe", "gpt_oss")),
    ],
)
def test_new_weights_act_as_if_they_were_loaded(tmp_path, family, quantize):
    save(tmp_path / "old", family)
    trained = save(tmp_path / "new", family)
    old, new = (tw.LLM(tmp_path / name, device="cpu", quantize=quantize) for name in ("old", "new"))
    old.update_weights(trained.state_dict().items())
    assert torch.equal(logits_along(old, TOKENS, 20), logits_along(new, TOKENS, 20))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"truncate": False, "beta_fast": 2.0, "beta_slow": 0.5},
        {"attention_factor": 0.8, "beta_fast": None},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
        {"mscale": 2.0},
    ],
    ids="+".join,
)
def test_yarn(tmp_path, changes):
    model = save(tmp_path, "qwen3", max_position_embeddings=16, rope_parameters=YARN | changes)
    assert tw.LLM(tmp_path, device="cpu").max_length == 64
    assert_same_logits(tmp_path, model)


def test_yarn_without_a_factor_takes_it_from_the_lengths(tmp_path):
    model = save(tmp_path, "qwen3", max_position_embeddings=64, rope_parameters=YARN)
    edit_json(tmp_path / "config.json", rope_parameters=YARN | {"factor": None})
    assert_same_logits(tmp_path, model)


def test_longrope_as_transformers_4_saved_it(tmp_path):
    model = save(tmp_path, "phi3 mini")
    rope = {"rope_theta": 50.0, "partial_rotary_factor": 0.75, "rope_scaling": {"type": "longrope"} | FACTORS}
    edit_json(tmp_path / "config.json", rope_parameters=None, **rope)
    assert_same_logits(tmp_path, model)


def test_a_long_prompt_does_not_reuse_keys_that_longrope_rotated_for_a_short_one(tmp_path):
    model, prompt = save(tmp_path, "phi3 mini", original_max_position_embeddings=40), list(range(100, 150))
    llm, params = tw.LLM(tmp_path, device="cpu"), tw.SamplingParams(max_tokens=1, temperature=0, logprobs=True)
    for length, cached in ((36, 0), (50, 0), (38, 32), (45, 32)):
        ours, _ = llm.generate([prompt[:length], [7]], params)
        theirs = their_logits(model, prompt[:length], length).log_softmax(-1).max()
        assert (ours.logprobs, ours.cached_tokens) == ([pytest.approx(theirs.item(), abs=1e-4)], cached)


def test_a_layer_that_borrows_an_fp8_cache_takes_its_scales(tmp_path):
    save(tmp_path, "gemma4_text small")
    path, plain = (
        tmp_path / "model.safetensors",
        logits_along(tw.LLM(tmp_path, device="cpu", cache_dtype="fp8"), TOKENS, 18),
    )
    scales = {f"model.layers.{i}.self_attn.{side}_scale": torch.tensor(0.25) for i in (0, 1) for side in "kv"}
    save_file(load_file(path) | scales, path)  # a power of two changes only the rounding of the smallest values
    scaled = logits_along(tw.LLM(tmp_path, device="cpu", cache_dtype="fp8"), TOKENS, 18)
    assert 0 < oracle.row_errors(scaled, plain.double()).max() < 0.1


def test_gemma3_as_transformers_4_saved_it(tmp_path):
    model = save(tmp_path, "gemma3_text")
    rope = {"rope_theta": 90.0, "rope_local_base_freq": 20.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_json(tmp_path / "config.json", rope_parameters=None, layer_types=None, sliding_window_pattern=2, **rope)
    assert tw.LLM(tmp_path, device="cpu").max_length == 300  # which is the stretched length already
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize(
    ("whole", "family", "tied"),
    [
        ("gemma3", "gemma3_text", True),
        ("mistral3", "ministral3", True),
        ("mistral3", "mistral", False),
        ("gemma4", "gemma4_text small", True),
        ("qwen3_5", "qwen3_5_text", True),
        ("qwen3_5_moe", "qwen3_5_moe_text", False),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, whole, family, tied):
    text = save(tmp_path / "text", family, tie_word_embeddings=tied).config.to_dict() | {"pad_token_id": 0}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"model_type": "pixtral", "head_dim": 8} if whole == "mistral3" else {}
    vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 64} if whole.startswith("qwen") else {}
    config = AutoConfig.for_model(whole, text_config=text, vision_config=vision, tie_word_embeddings=tied)
    model = tiny_models.randomized(AutoModelForImageTextToText.from_config(config, experts_implementation="eager"))
    model.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, model)

    assert any("language_model." in name for name in load_file(tmp_path / "model.safetensors"))
    as_in_memory = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    as_in_memory["mtp.fc.weight"] = torch.zeros(1)
    save_file(as_in_memory, tmp_path / "model.safetensors")
    assert_same_logits(tmp_path, model)

    tiny_models.byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny_models.TEMPLATE}))
    llm = tw.LLM(tmp_path, device="cpu")
    assert len(llm.encode_chat([{"role": "user", "content": "Hi"}])) == len("[user]Hi>")
    with pytest.raises(ValueError, match="'image_url'; tilewright reads only text"):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])


@pytest.mark.parametrize(
    ("family", "spare"), [("deepseek_v3", "2.eh_proj.weight"), ("gemma4_text small", "3.self_attn.k_norm.weight")]
)
def test_tensors_that_a_family_is_published_with_and_does_not_need(tmp_path, family, spare):
    model, path = save(tmp_path, family), tmp_path / "model.safetensors"
    save_file(load_file(path) | {f"model.layers.{spare}": torch.zeros(1)}, path)
    assert_same_logits(tmp_path, model)


def test_suppressed_tokens_are_never_written(tmp_path):
    """As Gemma 4's 12B has them."""
    model, suppressed = save(tmp_path, "gemma4_unified_text"), list(range(3, 400))
    edit_json(tmp_path / "generation_config.json", suppress_tokens=suppressed)
    theirs = model.generate(torch.tensor([TOKENS]), max_new_tokens=4, do_sample=False, suppress_tokens=suppressed)
    (ours,) = tw.LLM(tmp_path, device="cpu").generate([TOKENS], tw.SamplingParams(max_tokens=4, temperature=0))
    assert ours.token_ids == theirs[0, len(TOKENS) :].tolist()
    edit_json(tmp_path / "generation_config.json", suppress_tokens="3")
    with pytest.raises(ValueError, match="suppress_tokens '3'"):
        tw.LLM(tmp_path, device="cpu")


def test_gemma4_with_the_keys_that_it_is_published_with(tmp_path):
    model = save(tmp_path, "gemma4_text large")
    keys = {"global_head_dim": 64, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
    edit_json(tmp_path / "config.json", per_layer_config=None, **keys)
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize("prefix", ["language_model.model", "model.language_model"])
def test_quantization_settings_may_name_a_text_models_layers_in_either_way(tmp_path, prefix):
    settings = {"quant_method": "fp8", "modules_to_not_convert": [f"{prefix}.layers.0"]}
    config = {"model_type": "gemma3", "text_config": {"num_hidden_layers": 6}, "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    scheme_of = read_architecture(Checkpoint(tmp_path)).quantization.scheme_of
    assert [scheme_of(f"model.layers.{i}.mlp.up_proj") is None for i in (0, 1)] == [True, False]


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("mistral", {"rope_parameters": LONG | {"partial_rotary_factor": 1}}, "long_factor"),
        ("mistral", {"partial_rotary_factor": 0.75}, "partial_rotary_factor"),
        ("phi3", {"partial_rotary_factor": 0.01}, "partial_rotary_factor"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok 9, but only 8"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("glm4_moe_lite", {"n_group": 3}, "n_group 3"),
        ("gemma4_text", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "rms_norm_eps"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_next", {"linear_num_key_heads": 5}, "linear_num_key_heads"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 9}, "linear_conv_kernel_dim 9"),
        ("qwen3_5_text", {}, "only linear_attention in layer_types"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ("phi3", MIXED, "layer_types"),
        ("granite", {"sliding_window": 9}, "sliding_window"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("olmo2", {"clip_qkv": 8.0}, "clip_qkv"),
        ("olmo3", {"rope_parameters": {"full_attention": {"rope_type": "dynamic"}}}, "RoPE type 'dynamic'"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers|not a valid config"),
        ("mistral", {"rope_parameters": YARN | GROWTH}, "llama_4_scaling_beta"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": LINEAR}, "rope_parameters"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "mistral4"),
    ],
)
def test_what_a_family_does_not_apply_is_named(tmp_path, family, changes, words):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, "num_hidden_layers": 2} | changes))
    with pytest.raises(ValueError, match=words):
        tw.LLM(tmp_path, device="cpu")
