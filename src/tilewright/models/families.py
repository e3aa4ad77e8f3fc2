"""From a checkpoint's config to its layers: a function for each family, and the table of them."""

from typing import Any

from tilewright.models import gemma4
from tilewright.models.attention import Attention
from tilewright.models.checkpoint import CONFIG, Checkpoint
from tilewright.models.config import Config, attention, delta_net, dtype, experts, mlp, number, of_layer, size
from tilewright.models.decoder import Architecture
from tilewright.models.latent import latent_attention
from tilewright.models.layers import Layer
from tilewright.models.quantization import read_quantization
from tilewright.models.rotary import LongRotary, NoRotary, QueryGrowth, Rotary
from tilewright.models.support import Family, supported_family
from tilewright.models.tensors import Naming


def _llama(config: Config, i: int) -> list[Layer]:
    return [_without_window(config, attention(config, i, **_biases(config))), mlp(config, i, bias=config.mlp_bias)]


def _mistral(config: Config, i: int) -> list[Layer]:
    return [attention(config, i), mlp(config, i)]


def _mixtral(config: Config, i: int) -> list[Layer]:
    return [attention(config, i), experts(config, i, "num_local_experts", "intermediate_size")]


def _qwen2(config: Config, i: int) -> list[Layer]:
    return [attention(config, i, qkv_bias=True), mlp(config, i)]


def _qwen3(config: Config, i: int) -> list[Layer]:
    return [attention(config, i, head_norms=True, **_biases(config)), mlp(config, i)]


def _qwen2_moe(config: Config, i: int) -> list[Layer]:
    return [attention(config, i, qkv_bias=config.qkv_bias), _qwen_experts(config, i, shared=True)]


def _qwen3_moe(config: Config, i: int) -> list[Layer]:
    return [attention(config, i, head_norms=True, **_biases(config)), _qwen_experts(config, i, shared=False)]


def _qwen3_next(config: Config, i: int) -> list[Layer]:
    return [_qwen_mixer(config, i, saved_stacked=True), _qwen_experts(config, i, shared=True, norm_offset=1)]


def _qwen3_5(config: Config, i: int) -> list[Layer]:
    return [_qwen_mixer(config, i), mlp(config, i, norm_offset=1)]


def _qwen3_5_moe(config: Config, i: int) -> list[Layer]:
    second = experts(config, i, "num_experts", "moe_intermediate_size", norm_offset=1, **_gated_shared_expert(config))
    return [_qwen_mixer(config, i), second]


def _qwen_mixer(config: Config, i: int, **of_delta_net: Any) -> Layer:
    if config.layer_types[i] == "linear_attention":
        return delta_net(config, i, norm_offset=1, **of_delta_net)
    return _without_window(config, attention(config, i, gated=True, head_norms=True, norm_offset=1, **_biases(config)))


def _qwen_experts(config: Config, i: int, *, shared: bool, **options: Any) -> Layer:
    if i in config.mlp_only_layers or not config.num_experts or (i + 1) % size(config, "decoder_sparse_step"):
        return mlp(config, i, **options)
    options |= _gated_shared_expert(config) if shared else {}
    return experts(config, i, "num_experts", "moe_intermediate_size", renormalize=config.norm_topk_prob, **options)


def _gated_shared_expert(config: Config) -> dict[str, Any]:
    inner = size(config, "shared_expert_intermediate_size")
    return {"shared_name": "shared_expert", "shared_gate_name": "shared_expert_gate", "shared_size": inner}


def _gpt_oss(config: Config, i: int) -> list[Layer]:
    limit = float(number("swiglu_limit", getattr(config, "swiglu_limit", 7.0)))
    return [
        attention(config, i, sinks=True, **_biases(config)),
        experts(config, i, "num_local_experts", "intermediate_size", router_name="router", bias=True, limit=limit),
    ]


def _gpt_oss_ends(config: Config) -> dict[str, Any]:
    return {"naming": Naming(alternating_experts=True)}


def _deepseek(config: Config, i: int) -> list[Layer]:
    dense = config.first_k_dense_replace
    if not isinstance(dense, int):
        raise ValueError(f"config.json has first_k_dense_replace {dense!r}; it must be an integer")
    return [latent_attention(config, i), mlp(config, i) if i < dense else _deepseek_experts(config, i)]


def _glm4_moe_lite(config: Config, i: int) -> list[Layer]:
    is_sparse = of_layer(config, "mlp_layer_types", i) == "sparse"
    return [latent_attention(config, i), _deepseek_experts(config, i) if is_sparse else mlp(config, i)]


def _deepseek_experts(config: Config, i: int) -> Layer:
    layer = experts(
        config,
        i,
        "n_routed_experts",
        "moe_intermediate_size",
        sigmoid=True,
        renormalize=bool(config.norm_topk_prob),
        groups=size(config, "n_group"),
        top_groups=size(config, "topk_group"),
        routed_scale=_factor(config, "routed_scaling_factor"),
        shared_name="shared_experts",
        shared_size=size(config, "n_shared_experts") * size(config, "moe_intermediate_size"),
    )
    each, spare = divmod(layer.experts, layer.groups)
    if spare or each < 2 or layer.top_groups > layer.groups or layer.top_k > each * layer.top_groups:
        raise ValueError(
            f"config.json has n_group {layer.groups} and topk_group {layer.top_groups}; "
            f"{layer.top_k} of {layer.experts} experts cannot be chosen so"
        )
    return layer


def _deepseek_ends(config: Config) -> dict[str, Any]:
    """After the last block, the files have one that predicts further tokens."""
    return {"naming": Naming(unused=rf"model\.layers\.{config.num_hidden_layers}\.")}


def _granite(config: Config, i: int) -> list[Layer]:
    scale, result_scale = _factor(config, "attention_multiplier"), _factor(config, "residual_multiplier")
    return [
        _without_window(config, attention(config, i, scale=scale, result_scale=result_scale, **_biases(config))),
        experts(config, i, "num_local_experts", "intermediate_size", router_name="router", routed_scale=result_scale)
        if config.model_type == "granitemoe"
        else mlp(config, i, bias=config.mlp_bias, result_scale=result_scale),
    ]


def _granite_ends(config: Config) -> dict[str, Any]:
    scale, divisor = _factor(config, "embedding_multiplier"), _factor(config, "logits_scaling")
    return {"embedding_scale": scale, "logit_divisor": divisor}


def _smollm3(config: Config, i: int) -> list[Layer]:
    first = attention(config, i, **_biases(config))
    if not of_layer(config, "no_rope_layers", i):  # despite its name, 1 is a layer with RoPE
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


def _gemma4_ends(config: Config) -> dict[str, Any]:
    return _gemma_ends(config) | {"norm_offset": 0, "naming": gemma4.naming(config)}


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


_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_SCALAR, _CAPS = ("query_pre_attn_scalar",), ("attn_logit_softcapping", "final_logit_softcapping")
_GELU = ("hidden_activation", "gelu_pytorch_tanh")
_DEEPSEEK = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,), "index_topk": (None,)}
_HYBRID: dict[str, Any] = {
    "ends": lambda _: {"norm_offset": 1},
    "applies": ("partial_rotary_factor",),
    "only": {"attn_output_gate": (True,), "output_gate_type": (None, "swish", "silu")},
}
_ONE_KIND = {"layer_types": (None,)}
_GEMMA4 = Family(
    "Gemma4ForCausalLM",
    gemma4.block,
    _gemma4_ends,
    ("final_logit_softcapping", "partial_rotary_factor", "per_layer_config", "num_kv_shared_layers"),
    only={"use_bidirectional_attention": (None, "vision")},
    activation=_GELU,
    rope_by_layer_type=True,
)
FAMILIES = {  # by `model_type`
    "llama": Family("LlamaForCausalLM", _llama),
    "mistral": Family("MistralForCausalLM", _mistral),
    "mixtral": Family("MixtralForCausalLM", _mixtral, only=_ONE_KIND),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2),
    "qwen2_moe": Family("Qwen2MoeForCausalLM", _qwen2_moe),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _qwen3_moe),
    "qwen3_next": Family("Qwen3NextForCausalLM", _qwen3_next, **_HYBRID),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", _qwen3_5, **_HYBRID),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", _qwen3_5_moe, **_HYBRID),
    "gpt_oss": Family("GptOssForCausalLM", _gpt_oss, _gpt_oss_ends, only={"swiglu_alpha": (1.702,)}),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", _deepseek, _deepseek_ends, only=_DEEPSEEK),
    "glm4_moe_lite": Family("Glm4MoeLiteForCausalLM", _glm4_moe_lite, _deepseek_ends, only=_DEEPSEEK),
    "granite": Family("GraniteForCausalLM", _granite, _granite_ends, _MULTIPLIERS),
    "granitemoe": Family("GraniteMoeForCausalLM", _granite, _granite_ends, _MULTIPLIERS),
    "smollm3": Family("SmolLM3ForCausalLM", _smollm3, applies=("no_rope_layers",)),
    "phi3": Family("Phi3ForCausalLM", _phi3, applies=("partial_rotary_factor", "long_factor"), only=_ONE_KIND),
    "ministral3": Family("Ministral3ForCausalLM", _ministral3, applies=("llama_4_scaling_beta",), only=_ONE_KIND),
    "olmo2": Family("Olmo2ForCausalLM", _olmo),
    "olmo3": Family("Olmo3ForCausalLM", _olmo, rope_by_layer_type=True),
    "gemma2": Family("Gemma2ForCausalLM", _gemma, _gemma_ends, _SCALAR + _CAPS, activation=_GELU),
    # Caps are refused, since transformers applies the last to the text model alone, and not inside a multimodal one.
    "gemma3_text": Family("Gemma3ForCausalLM", _gemma, _gemma_ends, _SCALAR, activation=_GELU, rope_by_layer_type=True),
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4._replace(causal_lm="Gemma4UnifiedForCausalLM"),
}


def read_architecture(checkpoint: Checkpoint, quantize: str | None = None) -> Architecture:
    family = supported_family(checkpoint, FAMILIES)  # first, since transformers takes seconds to import
    quantization, config = read_quantization(checkpoint, quantize), checkpoint.read_config()
    layers = tuple(layer for i in range(size(config, "num_hidden_layers")) for layer in family.block(config, i))
    rotaries: set[Rotary] = {layer.rotary for layer in layers if hasattr(layer, "rotary")}
    positions = size(config, "max_position_embeddings")
    return Architecture(
        vocab_size=size(config, "vocab_size"),
        hidden_size=size(config, "hidden_size"),
        layers=layers,
        eps=number("rms_norm_eps", config.rms_norm_eps),
        tied=bool(config.tie_word_embeddings or checkpoint.read_json(CONFIG).get("tie_word_embeddings")),
        context_length=min(
            (each.context_length(positions) for each in rotaries if type(each) is not NoRotary), default=positions
        ),
        rope_switch=next((each.switch for each in rotaries if isinstance(each, LongRotary)), None),
        dtype=dtype(config),
        quantization=quantization,
        suppressed=tuple(token for token in checkpoint.suppressed_tokens() if 0 <= token < config.vocab_size),
        **family.ends(config),
    )
