import codecs
import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import oracle
import tilewright as tw
import tiny_models
from tilewright.engine import placement
from tiny_models import edit_json, logits_along, their_logits

TOKENS = list(range(40, 76))
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


def assert_same_logits(folder, model, device="cpu", dtype=torch.float32, tokens=TOKENS, prompt_length=30):
    """transformers takes its rotary angles and norms in float32 whatever the dtype, so that much is noise."""
    ours = logits_along(tw.LLM(folder, device=device, dtype=dtype), tokens, prompt_length)
    truth = their_logits(copy.deepcopy(model).double(), tokens, prompt_length)
    own = oracle.row_errors(their_logits(model.to(dtype), tokens, prompt_length), truth).max()
    assert oracle.row_errors(ours, truth).max() <= 2 * own


def test_a_whole_model_gives_transformers_logits(tmp_path, fast_device, dtype):
    assert_same_logits(tmp_path, tiny_models.save(tmp_path), fast_device, dtype, TOKENS[:18], prompt_length=14)


@pytest.mark.parametrize(
    "options", [{"family": "mistral", "sliding_window": 3}, {"family": "qwen3", "head_dim": 24}], ids=str
)
def test_one_layer_on_the_kernels(tmp_path, kernel_device, options):
    """With and without the heads' norms, which decide whether the GEMV rotates."""
    model = tiny_models.save(tmp_path, num_hidden_layers=1, **options)
    assert_same_logits(tmp_path, model, kernel_device, torch.float16, TOKENS[:6], prompt_length=5)


@pytest.mark.parametrize(
    "options",
    [
        {"tie_word_embeddings": True},
        {"max_shard_size": "60KB"},
        {"attention_bias": True, "mlp_bias": True},
        {"num_key_value_heads": 4, "head_dim": None},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_checkpoints_as_they_are_saved(tmp_path, options):
    assert_same_logits(tmp_path, tiny_models.save(tmp_path, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"family": "mistral", "sliding_window": 9},
        {"family": "qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
        {"family": "qwen3", "head_dim": 24, "tie_word_embeddings": True},
    ],
    ids=lambda options: options["family"],
)
def test_other_families(tmp_path, fast_device, options):
    model = tiny_models.save(tmp_path, **options)
    assert_same_logits(tmp_path, model, fast_device, tokens=TOKENS[:18], prompt_length=15)


@pytest.mark.parametrize(
    ("options", "saved"),
    [
        ({"family": "mistral", "sliding_window": None}, {"head_dim": 32}),
        ({"family": "qwen2", "head_dim": 16}, {"head_dim": None, "layer_types": None, "sliding_window": 4}),
        ({"family": "qwen3", "attention_bias": True}, {"layer_types": None}),
    ],
    ids=str,
)
def test_their_configs_as_they_are_published(tmp_path, options, saved):
    model = tiny_models.save(tmp_path, **options)
    edit_json(tmp_path / "config.json", **saved)
    if options["family"] == "mistral":
        assert json.loads((tmp_path / "config.json").read_text())["sliding_window"] is None
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize("type_key", ["rope_type", "type"])
def test_a_config_saved_by_transformers_4(tmp_path, type_key):
    model = tiny_models.save(tmp_path, rope_parameters={"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3})
    old_style = {"rope_theta": 500.0, "rope_scaling": {type_key: "llama3", **LLAMA3}, "torch_dtype": "float16"}
    edit_json(tmp_path / "config.json", rope_parameters=None, dtype=None, **old_style)
    assert_same_logits(tmp_path, model)
    assert tw.LLM(tmp_path, device="cpu").dtype == torch.float16


def test_a_config_saved_by_a_windows_editor(tmp_path):
    model, path = tiny_models.save(tmp_path), tmp_path / "config.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_same_logits(tmp_path, model)


def test_a_tied_model_saved_under_the_heads_name(tmp_path):
    model, path = tiny_models.save(tmp_path, tie_word_embeddings=True), tmp_path / "model.safetensors"
    tensors = load_file(path)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    assert_same_logits(tmp_path, model)


def test_a_head_that_differs_is_kept_though_the_config_says_tied(tmp_path):
    model = tiny_models.save(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_same_logits(tmp_path, model)


def test_random_weights_need_only_the_config(tmp_path, fast_device):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1})
    )
    llm = tw.LLM(tmp_path, weights="random", device=fast_device)
    (completion,) = llm.generate([[1, 2, 3]], tw.SamplingParams(max_tokens=4, ignore_eos=True, logprobs=True))
    assert (completion.text, len(completion.token_ids)) == ("", 4)
    assert all(-30 < logprob < 0 for logprob in completion.logprobs)
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json is missing"):
        llm.generate("text")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "architecture GPT2LMHeadModel .*'gpt2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_parameters": {"rope_type": "unknown", "rope_theta": 1e4}}, "RoPE type 'unknown'"),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE type 'dynamic'"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "is quantized"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"vocab_size": "257"}, "vocab_size"),
        ({"intermediate_size": 128}, r"mlp.down_proj.weight in model.safetensors .* \(64, 96\).* \(64, 128\)"),
        ({"num_hidden_layers": 1}, "holds model.layers.1.input_layernorm.weight, which the model"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 0}}, "rope_theta 0"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": "2"}}, "factor|not a valid config"),
        ({"rope_parameters": None, "rope_scaling": "linear"}, "RoPE scaling 'linear'"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps -1"),
        ({"num_hidden_layers": 3}, "lack model.layers.2.input_layernorm.weight and 8 more"),
    ],
)
def test_a_config_that_we_cannot_honour_is_named(tmp_path, changes, message):
    tiny_models.save(tmp_path, tokenizer=False)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        tw.LLM(tmp_path, device="cpu")


@pytest.mark.parametrize("pattern", ["config.json", "model-00002-*.safetensors"])
def test_a_missing_file_is_named(tmp_path, pattern):
    tiny_models.save(tmp_path, max_shard_size="60KB")
    path = next(tmp_path.glob(pattern))
    path.unlink()
    with pytest.raises(FileNotFoundError, match=f"{path.name} is missing from {tmp_path}"):
        tw.LLM(tmp_path, device="cpu")


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=f"folder {tmp_path}/absent does not exist"):
        tw.LLM(f"{tmp_path}/absent")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "generation_config.json"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_damaged_file_is_named(tmp_path, name, kept):
    tiny_models.save(tmp_path)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(ValueError, match=f"{name} is (damaged|not valid JSON)"):
        tw.LLM(tmp_path, device="cpu")


def test_weights_that_give_nan_are_no_success(tmp_path):
    model = tiny_models.save(tmp_path)
    model.model.norm.weight[0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="logits are NaN"):
        tw.LLM(tmp_path).generate("a")


def test_a_model_too_large_is_refused_before_its_weights_are_read(tmp_path, fast_device):
    huge = {"model_type": "llama", "hidden_size": 262144, "num_attention_heads": 2048, "num_hidden_layers": 200}
    (tmp_path / "config.json").write_text(json.dumps(huge))
    with pytest.raises(MemoryError, match=r"weights take [\d,.]+ GB in float32, but .* GB free; use a smaller model"):
        tw.LLM(tmp_path, device=fast_device)


def test_the_default_length_shrinks_to_what_fits(tmp_path, monkeypatch):
    weight_bytes = sum(parameter.nbytes for parameter in tiny_models.save(tmp_path).parameters())
    token_bytes = 2 * 2 * 2 * 32 * 4
    monkeypatch.setattr(placement, "free_bytes", lambda device: weight_bytes + 128 * token_bytes)
    assert tw.LLM(tmp_path, device="cpu").max_length == 64
    with pytest.raises(MemoryError, match=r"a cache of 200 tokens .* lower max_length"):
        tw.LLM(tmp_path, device="cpu", max_length=200)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"device": "cuda:99"}, "PyTorch sees"),
        ({"weights": "zeros"}, "weights is 'zeros'"),
        ({"max_length": 301}, "positions for 300 tokens"),
        ({"max_length": 64, "cache_tokens": 32}, "at least max_length"),
    ],
)
def test_bad_options_are_named(tmp_path, options, message):
    tiny_models.save(tmp_path, tokenizer=False)
    with pytest.raises(ValueError, match=message):
        tw.LLM(tmp_path, **options)


def test_tokenizer_files_as_an_editor_saves_them_give_the_same_prompt(tmp_path):
    tiny_models.save(tmp_path)
    messages = [{"role": "user", "content": "Hello"}]
    clean = tw.LLM(tmp_path, device="cpu").encode_chat(messages)
    (tmp_path / "chat_template.jinja").write_text(tiny_models.TEMPLATE, encoding="utf-8-sig")
    tiny_models.edit_json(tmp_path / "tokenizer_config.json", model_max_length="2048")
    assert tw.LLM(tmp_path, device="cpu").encode_chat(messages) == clean
