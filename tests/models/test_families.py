"""Each family beyond Llama's kin against transformers, past its sliding window and its original context."""

import copy
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import oracle
import tilewright as tw
import tiny_models
from tilewright.engine import placement
from tilewright.engine.parallel.group import Group, file_store
from tilewright.engine.runner import Sizes
from tilewright.engine.settings import Settings
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.families import read_architecture
from tilewright.models.loader import Shard
from tiny_models import edit_json, logits_along, their_logits

TOKENS = list(range(40, 62))
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
PLAIN, LINEAR = {"rope_type": "default", "rope_theta": 20.0}, {"rope_type": "linear", "rope_theta": 90.0, "factor": 8.0}
MIXED = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
MULTIPLIERS = {"embedding_multiplier": 12, "attention_multiplier": 0.1, "residual_multiplier": 0.22}
GROWTH = {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 4, "mscale": 1.0, "mscale_all_dim": 1.0}
FACTORS = {"short_factor": [1.0, 1.5, 1.1, 2.0, 1.2, 3.0], "long_factor": [2.0, 1.0, 5.0, 9.0, 3.0, 20.0]}
LONG = {"rope_type": "longrope", "rope_theta": 50.0, "partial_rotary_factor": 0.75} | FACTORS
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED = QWEN | {"shared_expert_intermediate_size": 32}
GEMMA4 = MIXED | {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 3.0}
FAMILIES = {  # a name is a `model_type`, and after any space, which of its sizes
    "mixtral": LOCAL | {"sliding_window": 3},
    "qwen2_moe": SHARED | {"mlp_only_layers": [0]},
    "qwen3_moe": QWEN | {"norm_topk_prob": True, "rope_parameters": YARN},
    "granitemoe": LOCAL | MULTIPLIERS | {"logits_scaling": 6.0, "tie_word_embeddings": True},
    "gpt_oss": LOCAL | {"sliding_window": 3, "swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}},
    "phi3 mini": {"head_dim": 16, "partial_rotary_factor": 0.75},
    "gemma4_text small": GEMMA4
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 257, "use_double_wide_mlp": True}
    | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": MIXED["layer_types"] * 2},
    "gemma4_unified_text": MIXED | {"global_head_dim": 64, "attention_k_eq_v": True},
    "gemma4_text large": GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "granite": MULTIPLIERS | {"logits_scaling": 8.0, "attention_bias": True, "mlp_bias": True},
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 3, "rope_parameters": YARN},
    "phi3": {"sliding_window": 3},
    "ministral3": {"rope_parameters": YARN | GROWTH, "max_position_embeddings": 64},
    "olmo2": {"attention_bias": True},
    "olmo3": MIXED | {"rope_parameters": {"sliding_attention": PLAIN, "full_attention": YARN}},
    "gemma2": MIXED | {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": MIXED | {"rope_parameters": {"sliding_attention": PLAIN, "full_attention": LINEAR}},
}
every_family = pytest.mark.parametrize("family", FAMILIES)


def save(folder, family, **changes):
    settings = copy.deepcopy(FAMILIES.get(family, {}) | changes)
    return tiny_models.save(folder, family=family.split()[0], tokenizer=False, pad_token_id=None, **settings)


def choosing_every_expert(family):
    """In half precision, a close choice between experts is a matter of luck, for transformers too."""
    changes = {"num_experts_per_tok": 4, "top_k_experts": 4, "topk_group": 2}
    return {key: value for key, value in changes.items() if key in FAMILIES[family]}


def assert_close(ours, model, dtype, tokens, prompt_length):
    truth = their_logits(copy.deepcopy(model).double(), tokens, prompt_length)
    own = their_logits(copy.deepcopy(model).to(dtype), tokens, prompt_length)
    assert oracle.row_errors(ours, truth).max() <= 2 * oracle.row_errors(own, truth).max()


def assert_same_logits(folder, model, device="cpu", dtype=torch.float32, tokens=TOKENS, prompt_length=18):
    ours = logits_along(tw.LLM(folder, device=device, dtype=dtype), tokens, prompt_length)
    assert_close(ours, model, dtype, tokens, prompt_length)


@every_family
def test_its_logits_are_transformers(tmp_path, fast_device, family, dtype):
    changes = {} if dtype == torch.float32 else choosing_every_expert(family)
    assert_same_logits(tmp_path, save(tmp_path, family, **changes), fast_device, dtype)


@every_family
def test_on_the_kernels(tmp_path, kernel_device, family):
    """Small, for the interpreter's sake."""
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    shape |= {"hidden_size": 32, "head_dim": 16} if family == "phi3 mini" else {"head_dim": 8}
    model = save(tmp_path, family, vocab_size=16, eos_token_id=0, **shape | choosing_every_expert(family))
    assert_same_logits(tmp_path, model, kernel_device, torch.float16, [3, 1, 4, 15, 9, 2], prompt_length=5)


@every_family
@pytest.mark.parametrize("place", tiny_models.PLACES[1:])
def test_in_a_batch_with_chunks_and_a_shared_prefix(tmp_path, place, family):
    model, prompts = save(tmp_path, family), [TOKENS * 2, [7], [*TOKENS, 5]]
    params = tw.SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=True)
    completions = tiny_models.llm_on(place, tmp_path, prefill_chunk=32, max_batch=4).generate(prompts, params)
    for prompt, ours in zip(prompts, completions, strict=True):
        theirs = their_logits(model, prompt + ours.token_ids[:-1], len(prompt)).log_softmax(-1).max(-1)
        assert ours.token_ids == theirs.indices.tolist()
        assert ours.logprobs == pytest.approx(theirs.values.tolist(), abs=1e-4)


def logits_on_ranks(folder, ranks=2, **options):
    plan = placement.Plan.of(Checkpoint(folder), Settings(folder, max_batch=8, **options))
    plan.architecture.require_divisible(ranks)

    def logits(rank):
        group = Group(Shard(rank, ranks), [torch.device("cpu")] * ranks)
        runner = plan.load(Checkpoint(folder), torch.device("cpu"), Sizes(4, 64, 1, 64), group)
        group.connect(file_store(str(folder / "store")))
        return tiny_models.runner_logits(runner, TOKENS, 18)

    with ThreadPoolExecutor(ranks) as pool:
        first, *others = pool.map(logits, range(ranks))
    assert all(torch.equal(first, other) for other in others)
    return first


@every_family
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


def test_gemma3_as_transformers_4_saved_it(tmp_path):
    model = save(tmp_path, "gemma3_text")
    rope = {"rope_theta": 90.0, "rope_local_base_freq": 20.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_json(tmp_path / "config.json", rope_parameters=None, layer_types=None, sliding_window_pattern=2, **rope)
    assert tw.LLM(tmp_path, device="cpu").max_length == 300  # which is the stretched length already
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize(
    ("whole", "family", "tied"),
    [("gemma3", "gemma3_text", True), ("mistral3", "ministral3", True), ("mistral3", "mistral", False)],
)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, whole, family, tied):
    text = save(tmp_path / "text", family, tie_word_embeddings=tied).config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"model_type": "pixtral", "head_dim": 8} if whole == "mistral3" else {}
    config = AutoConfig.for_model(whole, text_config=text, vision_config=vision, tie_word_embeddings=tied)
    model = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(mean=float("norm" in name), std=0.15)
    model.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, model)

    assert "language_model.model.norm.weight" in load_file(tmp_path / "model.safetensors")
    as_in_memory = {name: tensor.clone() for name, tensor in model.named_parameters()}
    save_file(as_in_memory, tmp_path / "model.safetensors")
    assert_same_logits(tmp_path, model)

    tiny_models.byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="'image_url'; tilewright reads only text"):
        tw.LLM(tmp_path, device="cpu").chat([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])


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
