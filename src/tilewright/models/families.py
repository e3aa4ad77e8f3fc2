"""From a checkpoint's config to its layers. Whatever would change the result is either applied here or refused."""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from tilewright.models.checkpoint import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, Checkpoint
from tilewright.models.decoder import Architecture
from tilewright.models.layers import Attention, Layer, Mlp
from tilewright.models.quantization import read_quantization
from tilewright.models.rotary import ROPE_TYPES, Rotary
from tilewright.ops.attention.call import LARGEST_DIM

Config = Any  # transformers', with its defaults filled in


def _llama(config: Config, i: int) -> list[Layer]:
    attention = _attention(config, i, qkv_bias=config.attention_bias, out_bias=config.attention_bias)
    if not getattr(config, "use_sliding_window", True):  # as a Qwen that is relabelled has
        attention.window = None
    if attention.window is not None:  # transformers would apply it when it decodes, and not to a prompt
        raise ValueError(
            f"config.json has sliding_window {attention.window}, which a Llama does not take; "
            "remove it to attend to all tokens, or relabel the model as a Mistral to apply it"
        )
    return [attention, _mlp(config, i, bias=config.mlp_bias)]


def _mistral(config: Config, i: int) -> list[Layer]:
    return [_attention(config, i), _mlp(config, i)]


def _qwen2(config: Config, i: int) -> list[Layer]:
    return [_attention(config, i, qkv_bias=True), _mlp(config, i)]


def _qwen3(config: Config, i: int) -> list[Layer]:
    bias = config.attention_bias
    return [_attention(config, i, qkv_bias=bias, out_bias=bias, head_norms=True), _mlp(config, i)]


class Family(NamedTuple):
    causal_lm: str  # its name in a config's `architectures`
    block: Callable[[Config, int], list[Layer]]  # the layers under `model.layers.{i}`


FAMILIES = {  # by `model_type`
    "llama": Family("LlamaForCausalLM", _llama),
    "mistral": Family("MistralForCausalLM", _mistral),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3),
}

# Settings that change what a model computes and that no layer implements, each with the values that change nothing.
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
    quantization, config = read_quantization(checkpoint, quantize), checkpoint.config
    blocks = [family.block(config, i) for i in range(_size(config, "num_hidden_layers"))]
    return Architecture(
        vocab_size=_size(config, "vocab_size"),
        hidden_size=_size(config, "hidden_size"),
        layers=tuple(layer for block in blocks for layer in block),
        eps=_number("rms_norm_eps", config.rms_norm_eps),
        tied=bool(config.tie_word_embeddings),
        context_length=_context_length(config),
        dtype=config.dtype,
        quantization=quantization,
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
    family = FAMILIES.get(str(model_type))
    if family is None or (classes and family.causal_lm not in classes):
        found = f"{', '.join(classes)} " if classes else ""
        supported = ", ".join(family.causal_lm for family in FAMILIES.values())
        raise ValueError(f"{name} has the architecture {found}(model_type {model_type!r}); tilewright runs {supported}")
    if saved.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"{name} has the activation {saved['hidden_act']!r} (hidden_act); tilewright implements silu")
    _refuse_unimplemented(checkpoint, CONFIG, UNIMPLEMENTED)
    if checkpoint.has(GENERATION_CONFIG):
        _refuse_unimplemented(checkpoint, GENERATION_CONFIG, UNIMPLEMENTED_IN_GENERATION)
    _rope_type(saved.get("rope_scaling") or saved.get("rope_parameters") or {})
    return family


def _refuse_unimplemented(checkpoint: Checkpoint, file: str, harmless: Mapping[str, tuple[Any, ...]]) -> None:
    for key, value in checkpoint.read_json(file).items():
        if key in harmless and value not in harmless[key]:
            raise ValueError(
                f"{file} of {checkpoint.name} has {key} {value!r:.80}, which tilewright does not implement"
            )


def _attention(config: Config, i: int, **options: bool) -> Attention:
    heads, kv_heads = _size(config, "num_attention_heads"), _size(config, "num_key_value_heads")
    if heads % kv_heads:
        raise ValueError(
            f"config.json has num_attention_heads {heads}; it must be a multiple of num_key_value_heads, {kv_heads}"
        )
    return Attention(
        name=f"model.layers.{i}.self_attn",
        norm_name=f"model.layers.{i}.input_layernorm",
        hidden_size=config.hidden_size,
        eps=config.rms_norm_eps,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=_head_dim(config),
        rotary=_rotary(config),
        window=_window(config, i),
        **options,
    )


def _mlp(config: Config, i: int, *, bias: bool = False) -> Mlp:
    return Mlp(
        name=f"model.layers.{i}.mlp",
        norm_name=f"model.layers.{i}.post_attention_layernorm",
        hidden_size=config.hidden_size,
        eps=config.rms_norm_eps,
        intermediate_size=_size(config, "intermediate_size"),
        bias=bias,
    )


def _head_dim(config: Config) -> int:
    dim = getattr(config, "head_dim", None)
    if dim is None:
        dim = _size(config, "hidden_size") // _size(config, "num_attention_heads")
    if not isinstance(dim, int) or dim % 2 or not 0 < dim <= LARGEST_DIM:
        raise ValueError(f"config.json has head_dim {dim!r}; it must be even and from 2 to {LARGEST_DIM}")
    return dim


def _window(config: Config, i: int) -> int | None:
    """`sliding_window` holds for the layers that `layer_types` names, or else for all."""
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    if kinds and kinds[i] not in ("full_attention", "sliding_attention"):
        raise ValueError(f"config.json has {kinds[i]!r} in layer_types; tilewright implements full and sliding layers")
    slides = kinds[i] == "sliding_attention" if kinds else window is not None
    return window if slides and _size(config, "sliding_window") < _context_length(config) else None


def _context_length(config: Config) -> int:
    return _rotary(config).context_length(_size(config, "max_position_embeddings"))


def _rotary(config: Config) -> Rotary:
    parameters = config.rope_parameters
    if parameters.get("partial_rotary_factor") not in (None, 1):
        raise ValueError("config.json has a partial_rotary_factor; tilewright rotates whole heads")
    kind = _rope_type(parameters)
    numbers = {field.name: _number(field.name, parameters.get(field.name)) for field in fields(kind)[1:]}
    return kind(_head_dim(config), **numbers)


def _rope_type(parameters: Any) -> type[Rotary]:
    if not isinstance(parameters, Mapping) or any(isinstance(value, Mapping) for value in parameters.values()):
        raise ValueError(
            f"config.json has the RoPE scaling {parameters!r}; "
            "rope_parameters or rope_scaling must be one object with a rope_type, for all the layers"
        )
    name = parameters.get("rope_type", parameters.get("type", "default"))
    if str(name) not in ROPE_TYPES:
        raise ValueError(f"config.json has the RoPE type {name!r}; tilewright implements {', '.join(ROPE_TYPES)}")
    return ROPE_TYPES[name]


def _size(config: Config, name: str) -> int:
    value = getattr(config, name, None)
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"config.json has {name} {value!r}; it must be a positive integer")
    return value


def _number(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"config.json has {name} {value!r}; it must be a positive number")
    return value
