"""What the decoder needs to know about a model, read from its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from tilewright.models.checkpoint import Checkpoint
from tilewright.models.rotary import Rotary, require_positive
from tilewright.ops.attention.problem import LARGEST_DIM


@dataclass(frozen=True)
class Family:
    """How a family of models departs from the plainest decoder. A bias is fixed, or named by a field of the config."""

    causal_lm: str  # the name in a config's `architectures`
    qkv_bias: bool | str = False
    out_bias: bool | str = False
    mlp_bias: bool | str = False
    head_norms: bool = False  # each head of q and k is normed before it is turned
    sliding: bool = False  # `sliding_window` holds for the layers that `layer_types` names, or else for all


FAMILIES = {  # by `model_type`
    "llama": Family("LlamaForCausalLM", "attention_bias", "attention_bias", "mlp_bias"),
    "mistral": Family("MistralForCausalLM", sliding=True),
    "qwen2": Family("Qwen2ForCausalLM", qkv_bias=True, sliding=True),
    "qwen3": Family("Qwen3ForCausalLM", "attention_bias", "attention_bias", head_norms=True, sliding=True),
}
_BIASES = ("qkv_bias", "out_bias", "mlp_bias")


@dataclass(frozen=True)
class Architecture:
    """The fields down to `dtype` are named as in transformers' configs."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    dtype: torch.dtype | None
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    head_norms: bool
    windows: tuple[int | None, ...]  # for each layer, how many earlier tokens a token sees; None is all
    rotary: Rotary


def read_config(checkpoint: Checkpoint) -> Any:
    """transformers' view of config.json, which is the same whether version 4 or 5 saved it."""
    saved = checkpoint.read_json("config.json")
    _refuse_unsupported(saved, checkpoint.name)
    from transformers import AutoConfig  # takes seconds, so the quick refusals come first

    try:
        return AutoConfig.for_model(**saved)
    except Exception as error:  # transformers' validation raises many types, some of them its own
        raise ValueError(f"{checkpoint.path('config.json')} is not a valid config: {error}") from error


def describe(config: Any) -> Architecture:
    family = FAMILIES[config.model_type]
    values: dict[str, Any] = {field.name: getattr(config, field.name, None) for field in fields(Architecture)}
    if values["head_dim"] is None:
        values["head_dim"] = config.hidden_size // max(config.num_attention_heads, 1)
    for field in fields(Architecture):
        if field.type in (int, float):
            require_positive(field.name, values[field.name], (int,) if field.type is int else (int, float))
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError(
            f"config.json has num_attention_heads {config.num_attention_heads}; "
            f"it must be a multiple of num_key_value_heads, {config.num_key_value_heads}"
        )
    head_dim = values["head_dim"]
    if head_dim % 2 or head_dim > LARGEST_DIM:
        raise ValueError(f"config.json has head_dim {head_dim}; it must be even and at most {LARGEST_DIM}")
    for name in _BIASES:
        bias = getattr(family, name)
        values[name] = getattr(config, bias) if isinstance(bias, str) else bias
    values |= {"head_norms": family.head_norms, "windows": _windows(config, family)}
    values["rotary"] = Rotary(head_dim, config.rope_parameters)
    return Architecture(**values)


def _windows(config: Any, family: Family) -> tuple[int | None, ...]:
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"config.json has the layer type {unknown.pop()!r}; tilewright implements full and sliding")
    if not family.sliding or config.sliding_window is None:
        return (None,) * config.num_hidden_layers
    require_positive("sliding_window", config.sliding_window, (int,))
    return tuple(config.sliding_window - 1 if kind == "sliding_attention" else None for kind in kinds)


def _refuse_unsupported(saved: Mapping[str, Any], name: str) -> None:
    model_type, classes = saved.get("model_type"), saved.get("architectures")
    classes = list(map(str, classes)) if isinstance(classes, list) else classes and [str(classes)]
    family = FAMILIES.get(str(model_type))
    if family is None or (classes and family.causal_lm not in classes):
        found = f"{', '.join(classes)} " if classes else ""
        supported = ", ".join(family.causal_lm for family in FAMILIES.values())
        raise ValueError(f"{name} has the architecture {found}(model_type {model_type!r}); tilewright runs {supported}")
    if saved.get("quantization_config"):
        raise ValueError(f"{name} is quantized (its config has quantization_config); tilewright runs plain weights")
    if saved.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"{name} has the activation {saved['hidden_act']!r}; tilewright implements 'silu'")
    Rotary.require_known(saved.get("rope_scaling") or saved.get("rope_parameters") or {})
