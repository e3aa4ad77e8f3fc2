import copy
import json

import pytest
import torch

import oracle
import quantized_checkpoints as saving
import tilewright as tw
import tiny_models
from quantized_checkpoints import FORMATS, save
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.decoder import Decoder
from tilewright.models.families import read_architecture
from tilewright.models.formats import Scheme
from tilewright.models.loader import WHOLE, Shard
from tilewright.ops.linear.weight import Cut, cut_out
from tiny_models import edit_json, logits_along, their_logits

TOKENS = list(range(40, 58))
DOWN = "model.layers.0.mlp.down_proj"
each_format = pytest.mark.parametrize("format", FORMATS)


def assert_same_logits(folder, model, device="cpu", dtype=torch.float32, tokens=TOKENS, **options):
    ours = logits_along(tw.LLM(folder, device=device, dtype=dtype, **options), tokens, len(tokens) - 2)
    truth, own = (
        their_logits(copy.deepcopy(model).to(each), tokens, len(tokens) - 2) for each in (torch.float64, dtype)
    )
    assert oracle.row_errors(ours, truth).max() <= 2 * oracle.row_errors(own, truth).max()


def loaded(folder, shard=WHOLE, quantize=None):
    checkpoint = Checkpoint(folder)
    architecture = read_architecture(checkpoint, quantize)
    decoder = Decoder(architecture, dtype=torch.float32, device=torch.device("cpu"), max_length=1, shard=shard)
    decoder.load(checkpoint)
    return decoder


@each_format
def test_a_checkpoint_gives_the_unpacked_models_logits(tmp_path, fast_device, format):
    model = save(tmp_path, format, family="qwen2")
    assert_same_logits(tmp_path, model, fast_device, torch.float16 if fast_device == "cuda" else torch.float32)


@pytest.mark.parametrize("format", ["gptq-desc_act", "awq"])
def test_on_the_kernels(tmp_path, kernel_device, format):
    assert_same_logits(tmp_path, save(tmp_path, format), kernel_device, torch.float16, TOKENS[:5])


@each_format
@pytest.mark.parametrize("ranks", [1, 2])
def test_each_rank_holds_its_share_exactly_and_packed(tmp_path, format, ranks):
    theirs = save(tmp_path, format).model.layers[0]
    for shard in (Shard(rank, ranks) for rank in range(ranks)):
        attention, mlp = loaded(tmp_path, shard).layers
        qkv = [getattr(theirs.self_attn, f"{name}_proj").weight.chunk(ranks)[shard.rank] for name in "qkv"]
        assert torch.equal(attention._qkv.data.dequantize(), torch.cat(qkv))
        assert torch.equal(mlp._down.data.dequantize(), theirs.mlp.down_proj.weight[:, shard.of(160)])
        assert all(tensor.is_contiguous() for tensor in mlp._down.data.tensors().values())
        assert attention._qkv.data.nbytes < 1.15 * torch.cat(qkv).numel()


@each_format
def test_projections_saved_as_one_are_each_shared_out(tmp_path, format):
    theirs = save(tmp_path, format, family="phi3", pad_token_id=None, tokenizer=False).model.layers[0]
    attention, mlp = loaded(tmp_path, Shard(1, 2)).layers
    for ours, saved, sizes in (
        (attention._qkv, theirs.self_attn.qkv_proj, [128, 64, 64]),
        (mlp._gate_up, theirs.mlp.gate_up_proj, 160),
    ):
        assert torch.equal(ours.data.dequantize(), torch.cat([each.chunk(2)[1] for each in saved.weight.split(sizes)]))


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
@pytest.mark.parametrize("group_size", [32, 128])
def test_the_memory_planned_for_scattered_groups_counts_their_padding(ranks, group_size):
    weight = tw.quantize(torch.randn(512, 4096), "int4", group_size)
    cut = Cut(512, 4096, slice(0, 512), Shard(0, ranks).of(4096))
    held = cut_out(weight, cut, torch.randperm(4096) // group_size).nbytes
    scheme = Scheme("int4", group_size=group_size, has_zeros=True, scattered=True)
    assert scheme.bytes_of(cut) == pytest.approx(held, rel=0.03)


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        ("gptq", {"dynamic": {r"-:.*\.k_proj": {}, "-:.*down_proj": {}}}),
        ("gptq", {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}),
        ("awq", {"modules_to_not_convert": ["k_proj", DOWN]}),
        ("packed", {"ignore": ["lm_head", "re:.*k_proj$", DOWN]}),
        ("fp8-block", {"ignored_layers": ["model.layers.0.self_attn.k_proj", DOWN]}),
    ],
)
def test_layers_left_out(tmp_path, format, settings):
    assert_same_logits(tmp_path, save(tmp_path, format, settings=settings, makers={"k_proj": None, "down_proj": None}))


def test_gptq_with_other_settings_for_some_projections_and_a_quantized_head(tmp_path):
    settings = {"lm_head": True, "dynamic": {"+:.*up_proj": {"bits": 8, "group_size": 64}}}
    makers = {"up_proj": lambda shape: saving.gptq(shape, 8, group_size=64), "lm_head": saving.gptq}
    assert_same_logits(tmp_path, save(tmp_path, "gptq", settings=settings, makers=makers, vocab_size=264))


@pytest.mark.parametrize(
    ("format", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, format, file, settings):
    model = save(tmp_path, format)
    edit_json(tmp_path / "config.json", quantization_config=None)
    (tmp_path / file).write_text(json.dumps(settings))
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize(("format", "allowed"), [("fp8", True), ("float-channel", True), ("float-tensor", False)])
def test_activations_may_be_fp8_only_where_the_checkpoint_says_so(tmp_path, format, allowed):
    save(tmp_path, format)
    assert loaded(tmp_path).layers[1]._down.fp8_activations == allowed


def test_the_caches_scales_are_read(tmp_path):
    scales = {"k_scale": torch.tensor([0.5, 0.25]), "v_proj.output_scale": torch.tensor(2.0)}
    save(
        tmp_path,
        "fp8",
        edit=lambda tensors: tensors.update({f"model.layers.0.self_attn.{k}": v for k, v in scales.items()}),
    )
    assert loaded(tmp_path).layers[0]._cache_scales == {"k_scale": 0.5, "v_scale": 2.0}


def with_rounded_projections(model, format):
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.weight"):
            parameter.copy_(tw.quantize(parameter, format).dequantize())
    return model


@pytest.mark.parametrize("format", ["fp8", "int8", "int4"])
def test_quantize_rounds_the_layers_of_a_plain_checkpoint(tmp_path, format):
    model = with_rounded_projections(tiny_models.save(tmp_path, intermediate_size=288), format)
    assert_same_logits(tmp_path, model, quantize=format)
    halves = [loaded(tmp_path, Shard(rank, 2), format).layers[1]._down.data.dequantize() for rank in range(2)]
    assert torch.equal(torch.cat(halves, 1), model.model.layers[0].mlp.down_proj.weight)


def test_an_update_is_rounded_too_and_written_in_place(tmp_path):
    tiny_models.save(tmp_path)
    decoder, name, new = loaded(tmp_path, quantize="int4"), "model.layers.0.mlp.up_proj.weight", torch.randn(96, 64)
    weight = decoder.layers[1]._gate_up.data
    gate = weight.dequantize()[:96]
    decoder.weights.check_update(name, new)
    decoder.weights.update(name, new)
    assert torch.equal(weight.dequantize(), torch.cat([gate, tw.quantize(new, "int4").dequantize()]))
    save(tmp_path, "awq")
    with pytest.raises(ValueError, match="comes quantized from the checkpoint"):
        loaded(tmp_path).weights.check_update(name, torch.randn(160, 64))


@pytest.mark.parametrize("format", ["gptq-desc_act", "awq", "fp8-block", "fp8-exponents", "float-tensor", "int8"])
def test_random_weights_follow_the_config(tmp_path, fast_device, format):
    save(tmp_path, format)
    expected = loaded(tmp_path).weights.nbytes
    (tmp_path / "model.safetensors").unlink()
    llm = tw.LLM(tmp_path, weights="random", device=fast_device)
    assert llm._loop.model.decoder.weights.nbytes == pytest.approx(expected, rel=0.02)
    assert 0.5 < logits_along(llm, TOKENS, 17).std() < 2


@pytest.mark.parametrize(
    ("format", "settings", "message"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'; tilewright reads gptq, awq, "),
        ("gptq", {"bits": 3}, "bits 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq", {"group_size": 0}, "group_size 0"),
        ("gptq", {"dynamic": {"+:(": {}}}, "malformed quantization_config"),
        ("awq", {"version": "gemv"}, "version 'gemv'"),
        ("packed", {"format": "nvfp4-pack-quantized"}, "format 'nvfp4-pack-quantized'"),
        ("packed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("packed", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("packed", {"config_groups": {"a": {"targets": ["Embedding"], "weights": {"num_bits": 8}}}}, "'Embedding'"),
        ("fp8", {"fmt": "e5m2"}, "fmt 'e5m2'"),
        ("fp8", {"weight_block_size": [128]}, r"weight_block_size \[128\]"),
    ],
)
def test_another_format_is_refused_before_any_weights_are_needed(tmp_path, format, settings, message):
    config = {"model_type": "llama", "quantization_config": FORMATS[format][0] | settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        tw.LLM(tmp_path, device="cpu")


def spoiled(value):
    return lambda tensor: tensor.float().index_fill(0, torch.tensor(0), value).to(tensor.dtype)


@pytest.mark.parametrize(
    ("format", "suffix", "damage", "message"),
    [
        ("gptq", "qweight", lambda tensor: tensor[1:], r"is I32 of shape \(19, 64\); .* \(20, 64\)"),
        ("gptq", "qzeros", torch.Tensor.float, "is F32 of shape"),
        ("gptq", "scales", spoiled(torch.nan), "NaN"),
        ("gptq", "g_idx", spoiled(5), "a group that is not from 0 to 4"),
        ("gptq", "g_idx", spoiled(-1), "a group that is not from 0 to 4"),
        ("gptq", "g_idx", torch.zeros_like, "a group of more than 32 columns"),
        ("gptq", "bias", spoiled(1), "does not have"),
        ("gptq-desc_act", "g_idx", None, "$"),
        ("awq", "qzeros", None, "$"),
        ("packed", "weight_scale", spoiled(torch.inf), "infinity"),
        ("packed", "weight_shape", lambda tensor: tensor - 1, "shape"),
        ("fp8-block", "weight", spoiled(torch.nan), "NaN"),
        ("fp8-block", "weight", spoiled(-torch.nan), "NaN"),
        ("fp8-block", "weight", torch.Tensor.bfloat16, "is BF16"),
        ("fp8-block", "weight_scale_inv", None, "$"),
        ("fp8-exponents", "weight_scale_inv", spoiled(255), "infinity"),
    ],
)
def test_a_damaged_or_missing_tensor_is_named(tmp_path, format, suffix, damage, message):
    def edit(tensors):
        tensor = tensors.pop(f"{DOWN}.{suffix}")
        if damage:
            tensors[f"{DOWN}.{suffix}"] = damage(tensor)

    save(tmp_path, format, edit=edit)
    with pytest.raises(ValueError, match=f"{DOWN}.{suffix}.*{message}"):
        loaded(tmp_path)


@pytest.mark.parametrize(("quantize", "message"), [("int3", "quantize is 'int3'"), ("fp8", "quantized already")])
def test_a_conversion_that_cannot_be_is_refused(tmp_path, quantize, message):
    save(tmp_path, "awq")
    with pytest.raises(ValueError, match=message):
        tw.LLM(tmp_path, quantize=quantize)
