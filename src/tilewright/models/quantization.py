"""From a checkpoint's quantization settings, or `quantize=`, to the scheme of each projection."""

import functools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from tilewright.models import formats
from tilewright.models.checkpoint import CONFIG, QUANTIZE_CONFIGS, Checkpoint
from tilewright.models.formats import Scheme
from tilewright.models.tensors import spellings

Settings = dict[str, Any]
Rule = tuple[str, Scheme | None]  # a pattern for the start of a projection's name; None leaves it plain
LAYERS, ALL = r"model\.layers\.", ""
CONVERSIONS = {
    "fp8": Scheme("fp8", fp8_activations=True),
    "int8": Scheme("int8"),
    "int4": Scheme("int4", group_size=128, has_zeros=True),
}


@dataclass(frozen=True)
class Quantization:
    rules: tuple[Rule, ...] = ()  # the first that matches holds

    def scheme_of(self, name: str) -> Scheme | None:
        names = spellings(name)
        return next((scheme for pattern, scheme in _compile(self.rules) for each in names if pattern.match(each)), None)


@functools.lru_cache(1)
def _compile(rules: tuple[Rule, ...]) -> list[tuple[re.Pattern[str], Scheme | None]]:
    """Some checkpoints list more modules than `re` remembers."""
    return [(re.compile(pattern), scheme) for pattern, scheme in rules]


PLAIN = Quantization()


def read_quantization(checkpoint: Checkpoint, quantize: str | None) -> Quantization:
    if quantize is not None and str(quantize) not in CONVERSIONS:
        raise ValueError(f"quantize is {quantize!r}; it must be {', '.join(CONVERSIONS)} or None")
    source, settings = _find_settings(checkpoint)
    if not settings:
        return Quantization(((LAYERS, CONVERSIONS[quantize]),)) if quantize else PLAIN
    if quantize:
        raise ValueError(f"{checkpoint.name} is quantized already, as its {source} says; leave out quantize")
    try:
        rules = tuple(METHODS[_choice(settings, "quant_method", METHODS)](settings))
        _compile(rules)
    except ValueError as error:
        raise ValueError(f"{checkpoint.name} is quantized, and its {source} {error}") from None
    except (AttributeError, TypeError, re.error) as error:
        raise ValueError(f"{checkpoint.name} has a malformed {source}: {error}") from None
    return Quantization(rules)


def _find_settings(checkpoint: Checkpoint) -> tuple[str, Settings]:
    """With their key or file. GPTQ's and AWQ's tools write a file of their own, and early versions only that."""
    config = checkpoint.read_json(CONFIG)
    key = "quantization_config" if config.get("quantization_config") else "compression_config"
    settings = config.get(key) or {}
    if not isinstance(settings, dict):
        raise ValueError(f"{CONFIG} of {checkpoint.name} has {key} {settings!r}; it must be an object")
    for file, method in QUANTIZE_CONFIGS.items():
        if checkpoint.has(file) and settings.get("quant_method", method) == method:
            return key if settings else file, {"quant_method": method} | checkpoint.read_json(file) | settings
    return key, settings


def _gptq(settings: Settings) -> list[Rule]:
    version = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    layout = {"gptq": formats.GPTQ, "gptq_v2": formats.GPTQ_V2}[_choice(settings, version, ("gptq", "gptq_v2"), "gptq")]
    _choice(settings, "pack_dtype", ("int32",), "int32")
    _require_unset(settings, "is_marlin_format", "adapter")

    def scheme(own: Settings) -> Scheme:
        return Scheme(
            f"int{_choice(own, 'bits', (4, 8))}",
            layout=layout,
            group_size=_group_size(own, "group_size", -1),
            has_zeros=not own.get("sym", True),
            scattered=bool(own.get("desc_act")),
        )

    rules: list[Rule] = [
        (pattern[2:], None) if pattern.startswith("-:") else (pattern.removeprefix("+:"), scheme(settings | changes))
        for pattern, changes in (settings.get("dynamic") or {}).items()
    ]
    rules = rules if settings.get("lm_head") else [("lm_head", None), *rules]
    return [*rules, (ALL, scheme(settings))]


def _awq(settings: Settings) -> list[Rule]:
    settings = {"bits": settings.get("w_bit"), "group_size": settings.get("q_group_size")} | settings
    for key in ("version", "format", "checkpoint_format"):
        _choice(settings, key, ("gemm",), "gemm")
    _choice(settings, "bits", (4,), 4)
    if settings.get("backend") == "llm-awq":
        raise ValueError("has backend 'llm-awq'; tilewright reads AutoAWQ's layout")
    scheme = Scheme("int4", layout=formats.AWQ, group_size=_group_size(settings, "group_size", 128), has_zeros=True)
    return [*_left_out(settings), (LAYERS, scheme)]


def _fp8(settings: Settings) -> list[Rule]:
    _choice(settings, "fmt", ("e4m3",), "e4m3")
    if settings.get("weight_block_size") is None:
        scheme = Scheme("fp8", layout=formats.FP8, block_rows=None, fp8_activations=True)
    else:
        rows, columns = _block(settings, "weight_block_size")
        scheme = Scheme("fp8-block", layout=formats.FP8, group_size=columns, block_rows=rows, fp8_activations=True)
    return [*_left_out(settings), (LAYERS, scheme)]


def _mxfp4(settings: Settings) -> list[Rule]:
    return [*_left_out(settings), (r".*\.experts\.", Scheme("mxfp4", layout=formats.MXFP4, group_size=32))]


def _left_out(settings: Settings) -> list[Rule]:
    """Each names some whole parts of a module's dotted name, and may be a pattern."""
    names = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or []
    return [(rf"(.*\.)?(?:{name.strip('.')})(\.|$)", None) for name in names]


def _compressed_tensors(settings: Settings) -> list[Rule]:
    _require_unset(settings, "transform_config")
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise ValueError(f"has the sparsity_config {sparsity!r}; tilewright reads dense weights")

    def pattern(target: str) -> str:
        return ALL if target == "Linear" else target[3:] if target.startswith("re:") else f"{re.escape(target)}$"

    targets = {
        target: _compressed_scheme({"format": group.get("format") or settings.get("format")}, group)
        for group in (settings.get("config_groups") or {}).values()
        for target in group.get("targets")
    }
    if targets.get("Embedding"):
        raise ValueError("has the target 'Embedding'; tilewright reads only plain embeddings")
    by_priority = sorted(targets, key=lambda target: (target == "Linear", target.startswith("re:"), target))
    ignored: list[Rule] = [(pattern(target), None) for target in settings.get("ignore") or []]
    return ignored + [(pattern(target), targets[target]) for target in by_priority]


def _compressed_scheme(saved_as: Settings, group: Settings) -> Scheme | None:
    weights, inputs = group.get("weights"), group.get("input_activations") or {}
    if not weights:
        return None
    names = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")
    packed = _choice(saved_as, "format", names) == "pack-quantized"
    is_float = _choice(weights, "type", ("int",) if packed else ("int", "float"), "int") == "float"
    bits = _choice(weights, "num_bits", (8,) if is_float else (4, 8), 8)
    implied = "tensor" if weights.get("group_size") is None else "group"
    strategy = _choice(weights, "strategy", ("tensor", "channel", "group", "block"), implied)
    rows, columns = _block(weights, "block_structure") if strategy == "block" else (1, None)
    return Scheme(
        ("fp8-block" if strategy == "block" else "fp8") if is_float else f"int{bits if packed else 8}",
        layout=formats.COMPRESSED_PACKED if packed else formats.COMPRESSED,
        group_size=_group_size(weights, "group_size", None) if strategy == "group" else columns,
        block_rows=None if strategy == "tensor" else rows,
        has_zeros=not _choice(weights, "symmetric", (True,) if is_float else (True, False), True),
        scattered=weights.get("actorder") in ("group", "dynamic", True),
        fp8_activations=is_float and (inputs.get("type"), inputs.get("num_bits", 8)) == ("float", 8),
    )


METHODS: dict[str, Callable[[Settings], list[Rule]]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
}


def _choice(settings: Settings, key: str, allowed: Collection[Any], default: Any = None) -> Any:
    value = default if settings.get(key) is None else settings[key]
    for choice in allowed:
        if str(choice).lower() == str(value).lower():
            return choice
    raise ValueError(f"has {key} {value!r}; tilewright reads {', '.join(map(str, allowed))}")


def _require_unset(settings: Settings, *keys: str) -> None:
    for key in filter(settings.get, keys):
        raise ValueError(f"has {key}, which tilewright does not implement")


def _group_size(settings: Settings, key: str, default: int | None) -> int | None:
    size = default if settings.get(key) is None else settings[key]
    if type(size) is not int or (size < 1 and size != -1):
        raise ValueError(f"has {key} {size!r}; it must be a positive integer, or -1 for a whole row")
    return None if size == -1 else size


def _block(settings: Settings, key: str) -> tuple[int, int]:
    match settings.get(key):
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise ValueError(f"has {key} {settings.get(key)!r}; it must be two positive integers")
