"""Whatever in a checkpoint changes the result is applied as transformers applies it, or refused by name."""

import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import tilewright as tw
import tiny_models
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.families import read_architecture
from tiny_models import edit_json

PROMPT = list(range(40, 76))
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def assert_as_transformers_loads_it(folder, prompt=PROMPT):
    params = tw.SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=True)
    (ours,) = tw.LLM(folder, device="cpu").generate([prompt], params)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([prompt + ours.token_ids[:-1]])).logits
    theirs = logits[0, -3:].log_softmax(-1).max(-1)
    assert ours.token_ids == theirs.indices.tolist()
    assert ours.logprobs == pytest.approx(theirs.values.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"is_causal": True, "pretraining_tp": 2, "use_cache": False, "attention_dropout": 0.5}),
        ("llama", {"rope_interleaved": False, "logit_scale": 1.0, "partial_rotary_factor": 1.0, "trainer": "mine"}),
        ("llama", {"sliding_window": 4096}),  # which is past its context
        ("llama", {"sliding_window": 9, "use_sliding_window": False}),
        ("llama", {"sliding_window": 9, "layer_types": ["full_attention"] * 2}),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "absent.Model"}}),  # as without trust_remote_code
        ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 200}}),
        ("llama", {"rope_parameters": LLAMA3, "original_max_position_embeddings": 16}),
        ("llama", {"rope_parameters": LLAMA3 | {"low_freq_factor": 4.0, "high_freq_factor": 1.0}}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 50.0}),  # beside rope_parameters
        ("mistral", {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen2", {"sliding_window": 9, "use_sliding_window": False, "max_window_layers": 0, "layer_types": None}),
        ("qwen3", {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 1, "layer_types": None}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_a_setting_has_the_effect_that_it_has_in_transformers(tmp_path, family, changes):
    tiny_models.save(tmp_path, family=family, tokenizer=False)
    edit_json(tmp_path / "config.json", **changes)
    assert_as_transformers_loads_it(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"is_causal": False},
        {"use_bidirectional_attention": True},
        {"partial_rotary_factor": 0.5},
        {"rope_interleaved": True},
        {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
        {"layer_types": ["full_attention", "chunked_attention"]},
        {"sliding_window": 9},
        {"attention_chunk_size": 8},
        {"per_layer_config": {"1": {"sliding_window": 9}}},
        {"configuration_files": ["config.4.0.0.json"]},
        {"compression_config": {"format": "int-quantized"}},
        {"logits_scaling": 8.0},
        {"final_logit_softcapping": 30.0},
        {"attention_multiplier": 0.01},
        {"hidden_act": "gelu"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_setting_that_is_not_implemented_is_named_before_weights_are_needed(tmp_path, changes):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 2} | changes))
    with pytest.raises(ValueError, match=next(iter(changes))):
        tw.LLM(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("key", "value", "harmless"),
    [("begin_suppress_tokens", [5], []), ("bad_words_ids", [[5, 6]], None), ("no_repeat_ngram_size", 3, 0)],
)
def test_a_ban_in_the_generation_config_is_named(tmp_path, key, value, harmless):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1}))
    (tmp_path / "generation_config.json").write_text(json.dumps({key: harmless, "max_length": 20}))
    read_architecture(Checkpoint(tmp_path))
    edit_json(tmp_path / "generation_config.json", **{key: value})
    with pytest.raises(ValueError, match=f"generation_config.json of .* has {key}"):
        tw.LLM(tmp_path, device="cpu")


@pytest.mark.parametrize("with_base_weights", [True, False])
def test_an_adapter_is_named(tmp_path, with_base_weights):
    if with_base_weights:
        tiny_models.save(tmp_path, tokenizer=False)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    with pytest.raises(ValueError, match=r"adapter_config\.json.*merge"):
        tw.LLM(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("name", "matters"),
    [
        ("lm_head.bias", True),
        ("model.layers.0.self_attn.q_proj.bias", True),
        ("base_model.model.model.layers.0.mlp.up_proj.lora_A.weight", True),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", False),
        ("v_head.summary.weight", False),
    ],
)
def test_a_spare_tensor_is_named_if_it_is_part_of_the_model(tmp_path, name, matters):
    tiny_models.save(tmp_path, tokenizer=False)
    path = tmp_path / "model.safetensors"
    save_file({key: value.clone() for key, value in load_file(path).items()} | {name: torch.ones(257)}, path)
    if matters:
        with pytest.raises(ValueError, match=f"holds {name}"):
            tw.LLM(tmp_path, device="cpu")
    else:
        assert_as_transformers_loads_it(tmp_path)


def test_the_weights_file_that_the_config_names_is_read(tmp_path):
    tiny_models.save(tmp_path, tokenizer=False)
    (tmp_path / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    tiny_models.save(tmp_path, tokenizer=False)
    edit_json(tmp_path / "config.json", transformers_weights="tuned.safetensors")
    assert_as_transformers_loads_it(tmp_path)


def test_linear_rope_extends_the_context_by_its_factor(tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.5}
    tiny_models.save(tmp_path, tokenizer=False, max_position_embeddings=16, rope_parameters=rope)
    assert tw.LLM(tmp_path, device="cpu").max_length == 40
    assert_as_transformers_loads_it(tmp_path)


@pytest.mark.parametrize(
    ("config", "generation", "expected"), [(None, 0, {0}), (None, None, set()), (5, [0, 7], {0, 5, 7})]
)
def test_stop_tokens_are_only_those_in_the_files(tmp_path, config, generation, expected):
    model = tiny_models.save(tmp_path, tokenizer=False)
    model.model.embed_tokens.weight.fill_(100)
    model.lm_head.weight.zero_()[2] = 1  # so it always writes 2, at which a LlamaConfig ends by default
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", eos_token_id=config)
    edit_json(tmp_path / "generation_config.json", eos_token_id=generation)
    assert Checkpoint(tmp_path).stop_tokens() == expected
    (completion,) = tw.LLM(tmp_path, device="cpu").generate([[1]], tw.SamplingParams(max_tokens=3, temperature=0))
    assert (completion.token_ids, completion.finish_reason) == ([2, 2, 2], "length")


def test_without_a_dtype_in_the_config_it_is_that_of_the_weights(tmp_path):
    tiny_models.save(tmp_path, tokenizer=False).bfloat16().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", dtype=None)
    assert (
        tw.LLM(tmp_path, device="cpu").dtype == AutoModelForCausalLM.from_pretrained(tmp_path).dtype == torch.bfloat16
    )


def test_the_config_has_the_name_that_it_was_loaded_by(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "_name_or_path": "its/parent"}))
    assert Checkpoint(tmp_path).config.name_or_path == str(tmp_path)


def test_an_architecture_can_be_sent_to_another_rank_after_it_is_used(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", "num_hidden_layers": 1}))
    architecture = read_architecture(Checkpoint(tmp_path))
    assert architecture.weight_bytes(torch.float32) == 2 * architecture.weight_bytes(torch.bfloat16)
    assert pickle.loads(pickle.dumps(architecture)) == architecture
