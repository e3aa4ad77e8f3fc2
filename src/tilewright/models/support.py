"""Whether a checkpoint can run. Whatever would change the result is either applied by its family or refused here."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tilewright.models.checkpoint import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, MULTIMODAL, Checkpoint
from tilewright.models.config import Config, rope_type
from tilewright.models.layers import Layer


class Family(NamedTuple):
    causal_lm: str  # its name in a config's `architectures`
    block: Callable[[Config, int], list[Layer]]  # the layers under `model.layers.{i}`
    ends: Callable[[Config], dict[str, Any]] = lambda _: {}  # the `Architecture`'s fields for its embedding and head
    applies: tuple[str, ...] = ()  # of the settings in `UNIMPLEMENTED`
    only: Mapping[str, tuple[Any, ...]] = {}  # the values that it takes of some further settings
    activation: tuple[str, ...] = ("hidden_act", "silu", "swish")  # the key, and then its names
    rope_by_layer_type: bool = False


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
    "llama_4_scaling_beta": (None, 0),  # among RoPE's parameters, as are the next
    "partial_rotary_factor": (None, 1),
    **dict.fromkeys(("long_factor", "short_mscale", "long_mscale"), (None,)),
    **dict.fromkeys(("rope_interleaved", "use_bidirectional_attention"), (None, False)),
}
# Those of generation_config.json that change even a greedy answer in transformers.
UNIMPLEMENTED_IN_GENERATION: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("begin_suppress_tokens", "bad_words_ids", "stop_strings"), (None, [])),
    "sequence_bias": (None, [], {}),
    "no_repeat_ngram_size": (None, 0),
}


def supported_family(checkpoint: Checkpoint, families: Mapping[str, Family]) -> Family:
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
        family = families.get(str(model_type := saved.get("model_type", text_type)))
    else:
        family = families.get(str(model_type))
        wanted = family.causal_lm if family else ""
    if family is None or (classes and wanted not in classes):
        found = f"{', '.join(classes)} " if classes else ""
        supported = ", ".join(
            [each.causal_lm for each in families.values()] + [each for each, _ in MULTIMODAL.values()]
        )
        raise ValueError(f"{name} has the architecture {found}(model_type {model_type!r}); tilewright runs {supported}")
    key, *activations = family.activation
    if saved.get(key, activations[0]) not in activations:
        raise ValueError(f"{name} has the activation {saved[key]!r} ({key}); tilewright implements {activations[0]}")
    rope = saved.get("rope_scaling") or saved.get("rope_parameters") or {}
    is_nested = family.rope_by_layer_type and not saved.get("rope_scaling") and isinstance(rope, dict)
    if is_nested and not all(isinstance(each, dict) for each in rope.values()):  # transformers would pass over them
        raise ValueError(f"{CONFIG} of {name} has rope_parameters {rope!r:.80}; each layer type must have its own")
    harmless = {key: values for key, values in UNIMPLEMENTED.items() if key not in family.applies} | {**family.only}
    for each in rope.values() if is_nested and rope else [rope]:
        rope_type(each)
        _refuse_unimplemented(f"{CONFIG} of {name}", each, harmless)
    _refuse_unimplemented(f"{CONFIG} of {name}", saved, harmless)
    if checkpoint.has(GENERATION_CONFIG):
        generation = checkpoint.read_json(GENERATION_CONFIG)
        _refuse_unimplemented(f"{GENERATION_CONFIG} of {name}", generation, UNIMPLEMENTED_IN_GENERATION)
    return family


def _refuse_unimplemented(file: str, settings: Mapping[str, Any], harmless: Mapping[str, tuple[Any, ...]]) -> None:
    for key, value in settings.items():
        if key in harmless and value not in harmless[key]:
            raise ValueError(f"{file} has {key} {value!r:.80}, which tilewright does not implement for this model")
