"""From a config's keys to the layers that most families share, with a message for each value that makes no sense."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

import torch

from tilewright.models.attention import Attention
from tilewright.models.delta_net import DeltaNet
from tilewright.models.experts import Experts
from tilewright.models.layers import Mlp
from tilewright.models.rotary import ROPE_TYPES, LongRotary, ProportionalRotary, Rotary, YarnRotary
from tilewright.ops.attention.call import LARGEST_FORWARD_DIM
from tilewright.ops.delta.api import LARGEST_DIM, WIDEST_CONVOLUTION

Config = Any  # with transformers' defaults filled in
_DELTA_LIMITS = {
    "linear_key_head_dim": LARGEST_DIM,
    "linear_value_head_dim": LARGEST_DIM,
    "linear_conv_kernel_dim": WIDEST_CONVOLUTION,
}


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
        rotary=rotary(config, i, _head_dim(config)),
        **layer_fields(config, i, "self_attn", norm, **options),
    )


def delta_net(config: Config, i: int, **options: Any) -> DeltaNet:
    key_heads, heads = size(config, "linear_num_key_heads"), size(config, "linear_num_value_heads")
    if heads % key_heads:
        raise ValueError(
            f"config.json has linear_num_value_heads {heads}; linear_num_key_heads, {key_heads}, must divide it"
        )
    for key, most in _DELTA_LIMITS.items():
        if size(config, key) > most:
            raise ValueError(f"config.json has {key} {size(config, key)}; it must be at most {most}")
    if set(config.layer_types) == {"linear_attention"}:
        raise ValueError("config.json has only linear_attention in layer_types; some layer must be full_attention")
    return DeltaNet(
        key_heads=key_heads,
        value_heads=heads,
        key_dim=size(config, "linear_key_head_dim"),
        value_dim=size(config, "linear_value_head_dim"),
        conv_width=size(config, "linear_conv_kernel_dim"),
        **layer_fields(config, i, "linear_attn", "input_layernorm", **options),
    )


def mlp(config: Config, i: int, norm: str | None = "post_attention_layernorm", **options: Any) -> Mlp:
    return Mlp(intermediate_size=size(config, "intermediate_size"), **layer_fields(config, i, "mlp", norm, **options))


def experts(config: Config, i: int, count: str, inner: str, **options: Any) -> Experts:
    """`count` and `inner` are the keys of how many there are, and of the size of one."""
    return Experts(
        **expert_sizes(config, count, inner), **layer_fields(config, i, "mlp", "post_attention_layernorm", **options)
    )


def expert_sizes(config: Config, count: str, inner: str, top_k: str = "num_experts_per_tok") -> dict[str, Any]:
    if size(config, top_k) > size(config, count):
        raise ValueError(f"config.json has {top_k} {size(config, top_k)}, but only {size(config, count)} {count}")
    return {"experts": size(config, count), "top_k": size(config, top_k), "intermediate_size": size(config, inner)}


def layer_fields(
    config: Config, i: int, name: str, norm: str | None, result_norm: str | None = None, **options: Any
) -> dict[str, Any]:
    names = {"name": name, "norm_name": norm, "result_norm_name": result_norm}
    options |= {field: name and f"model.layers.{i}.{name}" for field, name in names.items()}
    return options | {"hidden_size": config.hidden_size, "eps": config.rms_norm_eps}


def _head_dim(config: Config) -> int:
    dim = getattr(config, "head_dim", None)
    if dim is None:
        dim = size(config, "hidden_size") // size(config, "num_attention_heads")
    if not isinstance(dim, int) or dim % 2 or not 0 < dim <= LARGEST_FORWARD_DIM:
        raise ValueError(f"config.json has head_dim {dim!r}; it must be even and from 2 to {LARGEST_FORWARD_DIM}")
    return dim


def _window(config: Config, i: int) -> int | None:
    """`sliding_window` holds for the layers that `layer_types` names, or else for all."""
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    if kinds and kinds[i] not in ("full_attention", "sliding_attention"):
        raise ValueError(f"config.json has {kinds[i]!r} in layer_types; tilewright implements full and sliding layers")
    slides = kinds[i] == "sliding_attention" if kinds else window is not None
    if not slides:
        return None
    context = rotary(config, i, _head_dim(config)).context_length(size(config, "max_position_embeddings"))
    return window if size(config, "sliding_window") < context else None


def rotary(config: Config, i: int, head_dim: int) -> Rotary:
    parameters, kinds = config.rope_parameters, getattr(config, "layer_types", None)
    parameters = dict(parameters.get(kinds[i], parameters) if kinds else parameters)
    kind, share = rope_type(parameters), parameters.get("partial_rotary_factor")
    share = 1 if share is None else number("partial_rotary_factor", share)
    dim = head_dim if kind is ProportionalRotary else int(head_dim * share)
    if share > 1 or dim % 2 or not dim:
        raise ValueError(
            f"config.json has partial_rotary_factor {share}; it must give whole pairs of {head_dim} channels"
        )
    if kind in (LongRotary, YarnRotary) and not parameters.get("factor"):
        original = number(key := "original_max_position_embeddings", parameters.get(key))
        parameters["factor"] = size(config, "max_position_embeddings") / original
    values: dict[str, Any] = {}
    for field in fields(kind)[1:]:
        value = parameters.get(field.name)
        if field.type is bool:
            values[field.name] = bool(parameters.get(field.name, field.default))
        elif field.type == tuple[float, ...]:
            if not isinstance(value, list) or len(value) != dim // 2:
                raise ValueError(f"config.json has {field.name} {value!r:.80}; it must be a list of {dim // 2} numbers")
            values[field.name] = tuple(float(number(field.name, each)) for each in value)
        elif value or field.default is MISSING:
            values[field.name] = number(field.name, value)
    return kind(dim, **values)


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


def of_layer(config: Config, name: str, i: int) -> Any:
    if len(values := getattr(config, name)) <= i:
        raise ValueError(f"config.json has fewer {name} than num_hidden_layers")
    return values[i]


def dtype(config: Config) -> torch.dtype | None:
    found = getattr(torch, config.dtype, None) if config.dtype else None
    if config.dtype and not isinstance(found, torch.dtype):
        raise ValueError(f"config.json has dtype {config.dtype!r}; it must be one of PyTorch's, such as 'bfloat16'")
    return found


def size(config: Config, name: str) -> int:
    value = getattr(config, name, None)
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"config.json has {name} {value!r}; it must be a positive integer")
    return value


def number(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"config.json has {name} {value!r}; it must be a positive number")
    return value
