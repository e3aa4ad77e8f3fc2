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
    """Models that the decoder runs alike. A new one is a row of `FAMILIES`, under its config's `model_type`."""

    causal_lm: str  # the name in a config's `architectures`


FAMILIES = {"llama": Family("LlamaForCausalLM")}


@dataclass(frozen=True)
class Architecture:
    """The fields are named as in transformers' configs."""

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
    attention_bias: bool
    mlp_bias: bool
    dtype: torch.dtype | None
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
    values = {field.name: getattr(config, field.name) for field in fields(Architecture) if field.name != "rotary"}
    for field in fields(Architecture):
        if field.type in (int, float):
            require_positive(field.name, values[field.name], (int,) if field.type is int else (int, float))
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError(
            f"config.json has num_attention_heads {config.num_attention_heads}; "
            f"it must be a multiple of num_key_value_heads, {config.num_key_value_heads}"
        )
    if config.head_dim % 2 or config.head_dim > LARGEST_DIM:
        raise ValueError(f"config.json has head_dim {config.head_dim}; it must be even and at most {LARGEST_DIM}")
    return Architecture(**values, rotary=Rotary(config.head_dim, config.rope_parameters))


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
