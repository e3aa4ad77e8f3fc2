"""From a checkpoint's config to its layers. Whatever would change the result is either applied here or refused."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tilewright.models.checkpoint import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, MULTIMODAL, Checkpoint
from tilewright.models.config import Config, attention, context_length, mlp, number, rope_type, size
from tilewright.models.decoder import Architecture
from tilewright.models.layers import Attention, Layer
from tilewright.models.quantization import read_quantization
from tilewright.models.rotary import NoRotary, QueryGrowth


def _llama(config: Config, i: int) -> list[Layer]:
    return [_without_window(config, attention(config, i, **_biases(config))), mlp(config, i, bias=config.mlp_bias)]


def _mistral(config: Config, i: int) -> list[Layer]:
    return [attention(config, i), mlp(config, i)]


def _qwen2(config: Config, i: int) -> list[Layer]:
    return [attention(config, i, qkv_bias=True), mlp(config, i)]


def _qwen3(config: Config, i: int) -> list[Layer]:
    return [attention(config, i, head_norms=True, **_biases(config)), mlp(config, i)]


def _granite(config: Config, i: int) -> list[Layer]:
    scale, result_scale = _factor(config, "attention_multiplier"), _factor(config, "residual_multiplier")
    return [
        _without_window(config, attention(config, i, scale=scale, result_scale=result_scale, **_biases(config))),
        mlp(config, i, bias=config.mlp_bias, result_scale=result_scale),
    ]


def _granite_ends(config: Config) -> dict[str, Any]:
    scale, divisor = _factor(config, "embedding_multiplier"), _factor(config, "logits_scaling")
    return {"embedding_scale": scale, "logit_divisor": divisor}


def _smollm3(config: Config, i: int) -> list[Layer]:
    first = attention(config, i, **_biases(config))
    if len(config.no_rope_layers) <= i:
        raise ValueError("config.json has fewer no_rope_layers than num_hidden_layers")
    if not config.no_rope_layers[i]:  # despite its name, 1 is a layer with RoPE
        first.rotary = NoRotary(first.head_dim, first.rotary.rope_theta)
    return [first, mlp(config, i, bias=config.mlp_bias)]


def _phi3(config: Config, i: int) -> list[Layer]:
    return [attention(config, i, saved_stacked=True), mlp(config, i, saved_stacked=True)]


def _ministral3(config: Config, i: int) -> list[Layer]:
    keys, rope = ("llama_4_scaling_beta", "original_max_position_embeddings"), config.rope_parameters
    growth = QueryGrowth(*(number(key, rope.get(key)) for key in keys)) if rope.get(keys[0]) else None
    return [attention(config, i, query_growth=growth), mlp(config, i)]


def _olmo(config: Config, i: int) -> list[Layer]:
    first = attention(config, i, None, result_norm="post_attention_layernorm", wide_norms=True, **_biases(config))
    return [
        _without_window(config, first) if config.model_type == "olmo2" else first,
        mlp(config, i, None, result_norm="post_feedforward_layernorm"),
    ]


def _gemma(config: Config, i: int) -> list[Layer]:
    scores = {"scale": _factor(config, "query_pre_attn_scalar") ** -0.5, "softcap": _cap(config, "attn")}
    norms = {"result_norm": "post_attention_layernorm", "head_norms": config.model_type != "gemma2"}
    return [
        attention(config, i, norm_offset=1, **norms, **scores, **_biases(config)),
        mlp(config, i, "pre_feedforward_layernorm", result_norm="post_feedforward_layernorm", norm_offset=1, gelu=True),
    ]


def _gemma_ends(config: Config) -> dict[str, Any]:
    return {"embedding_scale": config.hidden_size**0.5, "norm_offset": 1, "logit_softcap": _cap(config, "final")}


def _biases(config: Config) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "out_bias": config.attention_bias}


def _factor(config: Config, key: str) -> float:
    return float(number(key, getattr(config, key)))


def _cap(config: Config, which: str) -> float | None:
    return _factor(config, key) if getattr(config, key := f"{which}_logit_softcapping") else None


def _without_window(config: Config, layer: Attention) -> Attention:
    if not getattr(config, "use_sliding_window", True):  # as a Qwen that is relabelled has
        layer.window = None
    if layer.window is not None:  # transformers would apply it when it decodes, and not to a prompt
        advice = ", or relabel the model as a Mistral to apply it" * (config.model_type == "llama")
        raise ValueError(
            f"config.json has sliding_window {layer.window}, which {config.model_type} does not take; "
            f"remove it to attend to all tokens{advice}"
        )
    return layer


class Family(NamedTuple):
    causal_lm: str  # its name in a config's `architectures`
    block: Callable[[Config, int], list[Layer]]  # the layers under `model.layers.{i}`
    ends: Callable[[Config], dict[str, Any]] = lambda _: {}  # the `Architecture`'s fields for its embedding and head
    applies: tuple[str, ...] = ()  # of the settings in `UNIMPLEMENTED`
    refuses: tuple[str, ...] = ()  # beyond those
    activation: tuple[str, ...] = ("hidden_act", "silu", "swish")  # the key, and then its names
    rope_by_layer_type: bool = False


_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_SCALAR, _CAPS = ("query_pre_attn_scalar",), ("attn_logit_softcapping", "final_logit_softcapping")
_GELU = ("hidden_activation", "gelu_pytorch_tanh")
FAMILIES = {  # by `model_type`
    "llama": Family("LlamaForCausalLM", _llama),
    "mistral": Family("MistralForCausalLM", _mistral),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3),
    "granite": Family("GraniteForCausalLM", _granite, _granite_ends, _MULTIPLIERS),
    "smollm3": Family("SmolLM3ForCausalLM", _smollm3, applies=("no_rope_layers",)),
    "phi3": Family("Phi3ForCausalLM", _phi3, refuses=("layer_types",)),
    "ministral3": Family(
        "Ministral3ForCausalLM", _ministral3, applies=("llama_4_scaling_beta",), refuses=("layer_types",)
    ),
    "olmo2": Family("Olmo2ForCausalLM", _olmo),
    "olmo3": Family("Olmo3ForCausalLM", _olmo, rope_by_layer_type=True),
    "gemma2": Family("Gemma2ForCausalLM", _gemma, _gemma_ends, _SCALAR + _CAPS, activation=_GELU),
    "gemma3_text": Family("Gemma3ForCausalLM", _gemma, _gemma_ends, _SCALAR, activation=_GELU, rope_by_layer_type=True),
}

# Settings that change what a model computes and are refused unless its family applies them, with harmless values.
UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "per_layer_config": (None, {}),
    "configuration_files": (None,),  # other configs, for other versions of transformers
    "attention_chunk_size": (None,),
    "num_kv_shared_layers": (None, 0),
    "kv_sharing_modes": (None,),
    # Those of related families, which a checkpoint keeps when it is relabelled as one of ours.
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "no_rope_layers"), (None, 0)),
    **dict.fromkeys(("logit_scale", "logits_scaling", "embedding_multiplier", "residual_multiplier"), (None, 1)),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "scale_emb", "scale_depth"), (None,)),
    "llama_4_scaling_beta": (None, 0),  # among RoPE's parameters
    **dict.fromkeys(("rope_interleaved", "use_bidirectional_attention"), (None, False)),
}
# Those of generation_config.json that change even a greedy answer in transformers.
UNIMPLEMENTED_IN_GENERATION: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "stop_strings"), (None, [])),
    "sequence_bias": (None, [], {}),
    "no_repeat_ngram_size": (None, 0),
}


def read_architecture(checkpoint: Checkpoint, quantize: str | None = None) -> Architecture:
    family = _supported_family(checkpoint)  # first, since transformers takes seconds to import
    quantization, whole = read_quantization(checkpoint, quantize), checkpoint.config
    config = whole.text_config if checkpoint.is_multimodal else whole
    blocks = [family.block(config, i) for i in range(size(config, "num_hidden_layers"))]
    return Architecture(
        vocab_size=size(config, "vocab_size"),
        hidden_size=size(config, "hidden_size"),
        layers=tuple(layer for block in blocks for layer in block),
        eps=number("rms_norm_eps", config.rms_norm_eps),
        tied=bool(config.tie_word_embeddings or checkpoint.read_json(CONFIG).get("tie_word_embeddings")),
        context_length=context_length(config),
        dtype=whole.dtype or config.dtype,
        quantization=quantization,
        **family.ends(config),
    )


def _supported_family(checkpoint: Checkpoint) -> Family:
    name = checkpoint.name
    if checkpoint.has(ADAPTER_CONFIG):
        raise ValueError(
            f"{name} has a LoRA or other PEFT adapter ({ADAPTER_CONFIG}), which tilewright does not apply; "
            "merge it with PEFT's merge_and_unload(), and save the result in a new folder"
        )
    saved = checkpoint.read_json(CONFIG)
    model_type, classes = saved.get("model_type"), saved.get("architectures")
    classes = list(map(str, classes)) if isinstance(classes, list) else classes and [str(classes)]
    if checkpoint.is_multimodal:
        wanted, text_type = MULTIMODAL[str(model_type)]
        if not isinstance(saved.get("text_config"), dict):
            raise ValueError(f"{CONFIG} of {name} has no text_config")
        saved = saved["text_config"]
        family = FAMILIES.get(str(model_type := saved.get("model_type", text_type)))
    else:
        family = FAMILIES.get(str(model_type))
        wanted = family.causal_lm if family else ""
    if family is None or (classes and wanted not in classes):
        found = f"{', '.join(classes)} " if classes else ""
        supported = ", ".join(
            [each.causal_lm for each in FAMILIES.values()] + [each for each, _ in MULTIMODAL.values()]
        )
        raise ValueError(f"{name} has the architecture {found}(model_type {model_type!r}); tilewright runs {supported}")
    key, *activations = family.activation
    if saved.get(key, activations[0]) not in activations:
        raise ValueError(f"{name} has the activation {saved[key]!r} ({key}); tilewright implements {activations[0]}")
    rope = saved.get("rope_scaling") or saved.get("rope_parameters") or {}
    is_nested = family.rope_by_layer_type and not saved.get("rope_scaling") and isinstance(rope, dict)
    if is_nested and not all(isinstance(each, dict) for each in rope.values()):  # transformers would pass over them
        raise ValueError(f"{CONFIG} of {name} has rope_parameters {rope!r:.80}; each layer type must have its own")
    for each in rope.values() if is_nested else [rope]:
        rope_type(each)
    harmless = {key: values for key, values in UNIMPLEMENTED.items() if key not in family.applies}
    _refuse_unimplemented(f"{CONFIG} of {name}", rope | saved, harmless | dict.fromkeys(family.refuses, (None,)))
    if checkpoint.has(GENERATION_CONFIG):
        generation = checkpoint.read_json(GENERATION_CONFIG)
        _refuse_unimplemented(f"{GENERATION_CONFIG} of {name}", generation, UNIMPLEMENTED_IN_GENERATION)
    return family


def _refuse_unimplemented(file: str, settings: Mapping[str, Any], harmless: Mapping[str, tuple[Any, ...]]) -> None:
    for key, value in settings.items():
        if key in harmless and value not in harmless[key]:
            raise ValueError(f"{file} has {key} {value!r:.80}, which tilewright does not implement for this model")
