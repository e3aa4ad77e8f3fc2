"""From a config's keys to the layers that most families share, with a message for each value that makes no sense."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from tilewright.models.layers import Attention, Mlp
from tilewright.models.rotary import ROPE_TYPES, Rotary
from tilewright.ops.attention.call import LARGEST_DIM

Config = Any  # transformers', with its defaults filled in


def attention(config: Config, i: int, norm: str | None = "input_layernorm", **options: Any) -> Attention:
    heads, kv_heads = size(config, "num_attention_heads"), size(config, "num_key_value_heads")
    if heads % kv_heads:
        raise ValueError(
            f"config.json has num_attention_heads {heads}; it must be a multiple of num_key_value_heads, {kv_heads}"
        )
    return Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=_head_dim(config),
        window=_window(config, i),
        rotary=_rotary(config, i),
        **_layer(config, i, "self_attn", norm, **options),
    )


def mlp(config: Config, i: int, norm: str | None = "post_attention_layernorm", **options: Any) -> Mlp:
    return Mlp(intermediate_size=size(config, "intermediate_size"), **_layer(config, i, "mlp", norm, **options))


def _layer(
    config: Config, i: int, name: str, norm: str | None, result_norm: str | None = None, **options: Any
) -> dict[str, Any]:
    names = {"name": name, "norm_name": norm, "result_norm_name": result_norm}
    options |= {field: name and f"model.layers.{i}.{name}" for field, name in names.items()}
    return options | {"hidden_size": config.hidden_size, "eps": config.rms_norm_eps}


def _head_dim(config: Config) -> int:
    dim = getattr(config, "head_dim", None)
    if dim is None:
        dim = size(config, "hidden_size") // size(config, "num_attention_heads")
    if not isinstance(dim, int) or dim % 2 or not 0 < dim <= LARGEST_DIM:
        raise ValueError(f"config.json has head_dim {dim!r}; it must be even and from 2 to {LARGEST_DIM}")
    return dim


def _window(config: Config, i: int) -> int | None:
    """`sliding_window` holds for the layers that `layer_types` names, or else for all."""
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    if kinds and kinds[i] not in ("full_attention", "sliding_attention"):
        raise ValueError(f"config.json has {kinds[i]!r} in layer_types; tilewright implements full and sliding layers")
    slides = kinds[i] == "sliding_attention" if kinds else window is not None
    return window if slides and size(config, "sliding_window") < context_length(config) else None


def context_length(config: Config) -> int:
    """The least of any layer."""
    rotaries = {_rotary(config, i) for i in range(size(config, "num_hidden_layers"))}
    return min(rotary.context_length(size(config, "max_position_embeddings")) for rotary in rotaries)


def _rotary(config: Config, i: int) -> Rotary:
    parameters, kinds = config.rope_parameters, getattr(config, "layer_types", None)
    parameters = parameters.get(kinds[i], parameters) if kinds else parameters
    kind = rope_type(parameters)
    if parameters.get("partial_rotary_factor") not in (None, 1):
        raise ValueError("config.json has a partial_rotary_factor; tilewright rotates whole heads")
    values: dict[str, Any] = {}
    for field in fields(kind)[1:]:
        value = parameters.get(field.name)
        if field.type is bool:
            values[field.name] = bool(parameters.get(field.name, field.default))
        elif value or field.default is MISSING:
            values[field.name] = number(field.name, value)
    return kind(_head_dim(config), **values)


def rope_type(parameters: Any) -> type[Rotary]:
    if not isinstance(parameters, Mapping) or any(isinstance(value, Mapping) for value in parameters.values()):
        raise ValueError(
            f"config.json has the RoPE scaling {parameters!r}; "
            "rope_parameters or rope_scaling must be one object with a rope_type, for all the layers"
        )
    name = parameters.get("rope_type", parameters.get("type", "default"))
    if str(name) not in ROPE_TYPES:
        raise ValueError(f"config.json has the RoPE type {name!r}; tilewright implements {', '.join(ROPE_TYPES)}")
    return ROPE_TYPES[name]


def size(config: Config, name: str) -> int:
    value = getattr(config, name, None)
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"config.json has {name} {value!r}; it must be a positive integer")
    return value


def number(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"config.json has {name} {value!r}; it must be a positive number")
    return value
