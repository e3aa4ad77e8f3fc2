"""Experts as each tool saves them, with random weights, and in a real model."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import quantized_checkpoints as saving
import tilewright as tw
from family_models import TOKENS, assert_close, assert_same_logits, choosing_every_expert, logits_on_ranks, save
from tilewright.ops.moe import reference
from tiny_models import edit_json, logits_along, their_logits

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def quantized(folder, family, format, *, plain=("gate", "router", "embed", "lm_head", "shared_expert_gate"), **changes):
    """Rewrites the projections under the names that transformers saved. Returns its model of their values."""
    save(folder, family, **changes)
    settings, make = saving.FORMATS[format]
    path, tensors, values = folder / "model.safetensors", {}, {}
    for name, tensor in load_file(path).items():
        module = name.removesuffix(".weight")
        if tensor.dim() == 2 and "embed" not in name and not module.endswith(plain):
            own, values[name] = make(tensor.shape)
            tensors |= {f"{module}.{suffix}": each.contiguous() for suffix, each in own.items() if suffix != "bias"}
        else:
            tensors[name] = values[name] = tensor
    save_file(values, path)
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    save_file(tensors, path)
    edit_json(folder / "config.json", quantization_config=settings)
    return model


@pytest.mark.parametrize("format", saving.FORMATS)
def test_a_tensor_for_each_expert_in_each_format(tmp_path, format):
    model = quantized(tmp_path, "mixtral", format, num_hidden_layers=1, intermediate_size=128)
    assert_close(logits_on_ranks(tmp_path), model, torch.float32, TOKENS, 18)
    llm = tw.LLM(tmp_path, device="cpu")
    experts = llm._loop.model.decoder.layers[1]._mixture.gate_up.data
    assert isinstance(experts, torch.Tensor if "desc_act" in format else tw.QuantizedWeight)


@pytest.mark.parametrize(
    ("family", "format"), [("qwen2_moe", "awq"), ("deepseek_v3", "fp8-block"), ("qwen3_next", "fp8-block")]
)
def test_with_a_shared_expert(tmp_path, fast_device, family, format):
    model = quantized(tmp_path, family, format, **choosing_every_expert(family))
    assert_same_logits(tmp_path, model, fast_device, torch.float16 if format == "awq" else torch.float32)


@pytest.mark.parametrize("plain", [("lm_head",), ("lm_head", "gate", "experts.1.up_proj")], ids=["router", "mixed"])
def test_a_router_that_is_quantized_and_an_expert_that_is_not(tmp_path, plain):
    assert_same_logits(tmp_path, quantized(tmp_path, "qwen3_moe", "packed", plain=plain))


def test_stacks_in_fp8(tmp_path):
    model, path = save(tmp_path, "granitemoe"), tmp_path / "model.safetensors"
    tensors = load_file(path)
    for i, layer in enumerate(model.model.layers):
        for name, stack in zip(("input", "output"), layer.block_sparse_moe.experts.parameters(), strict=True):
            saved, values = saving.fp8((stack.shape[0] * stack.shape[1], stack.shape[2]), (1, 1024))
            stack.copy_(values.view_as(stack))
            for role in ("weight", "weight_scale"):
                key = f"model.layers.{i}.block_sparse_moe.{name}_linear.{role}"
                tensors[key] = saved[role].unflatten(0, stack.shape[:2])
    save_file(tensors, path)
    edit_json(tmp_path / "config.json", quantization_config=saving.FORMATS["float-channel"][0])
    assert_same_logits(tmp_path, model)


def in_mxfp4(folder, **changes):
    model, path = save(folder, "gpt_oss", intermediate_size=96, **changes), folder / "model.safetensors"
    tensors = load_file(path)
    for name, stack in model.named_parameters():
        if name.endswith("_proj"):
            experts, width, features = stack.shape
            blocks = torch.randint(256, (experts, features, width // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
            stack.copy_(convert_moe_packed_tensors(blocks, scales).cpu())
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, path)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})
    return model


def test_gpt_oss_as_published(tmp_path, fast_device):
    model = in_mxfp4(tmp_path, **choosing_every_expert("gpt_oss"))
    assert_same_logits(tmp_path, model, fast_device, torch.bfloat16)


def test_mxfp4_on_two_ranks_and_with_random_weights(tmp_path):
    model = in_mxfp4(tmp_path)
    assert_close(logits_on_ranks(tmp_path), model, torch.float32, TOKENS, 18)
    llms = [tw.LLM(tmp_path, device="cpu", weights=each) for each in ("checkpoint", "random")]
    loaded, random = (llm._loop.model.decoder for llm in llms)
    assert loaded.layers[1]._mixture.down.data.format == random.layers[1]._mixture.down.data.format == "mxfp4"
    assert loaded.weights.nbytes == random.weights.nbytes == loaded.architecture.weight_bytes(torch.float32)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda tensors, name: tensors[f"{name}_scales"][1].fill_(255), "gate_up_proj_scales .* is damaged"),
        (lambda tensors, name: tensors.update({f"{name}_blocks": tensors[f"{name}_blocks"][:3]}), r"lack .*experts\.3"),
        (lambda tensors, name: tensors.update({f"{name}_bias": torch.zeros(5, 192)}), "holds .*gate_up_proj_bias"),
    ],
)
def test_a_damaged_stack_is_named(tmp_path, damage, words):
    in_mxfp4(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    damage(tensors, "model.layers.0.mlp.experts.gate_up_proj")
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=words):
        tw.LLM(tmp_path, device="cpu")


def test_with_random_weights_each_token_has_experts_of_its_own(tmp_path, monkeypatch):
    config = {"model_type": "qwen3_moe", "hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    config |= {"num_hidden_layers": 24, "num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 512, "norm_topk_prob": True}))
    route, chosen = reference.route, []
    monkeypatch.setattr(reference, "route", lambda *arguments: chosen.append(route(*arguments)) or chosen[-1])
    llm = tw.LLM(tmp_path, device="cpu", weights="random", max_length=256)
    logits_along(llm, list(range(128)), 128)
    assert len(chosen) == 24
    assert max(experts.flatten().bincount().max() for experts, _ in chosen) < 32  # 8 is even, and 128 is every token


@pytest.mark.real_weights
def test_granites_real_weights():
    llm = tw.LLM(GRANITE, device="cpu", dtype="float32", max_length=256)
    prompt = llm.encode_chat([{"role": "user", "content": "What is the capital of France?"}])
    (ours,) = llm.generate([prompt], tw.SamplingParams(max_tokens=10, temperature=0, logprobs=True))
    llm.close()
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32, experts_implementation="eager")
    theirs = their_logits(model, prompt + ours.token_ids[:-1], len(prompt)).log_softmax(-1).max(-1)
    assert "Paris" in ours.text
    assert ours.token_ids == theirs.indices.tolist()
    assert ours.logprobs == pytest.approx(theirs.values.tolist(), abs=1e-4)
