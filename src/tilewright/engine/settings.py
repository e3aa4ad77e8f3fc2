"""The engine's options, listed once for `LLM` and the commands. The command line reads this, so it needs no torch."""

import functools
import math
import numbers
import os
import sys
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, cast

if TYPE_CHECKING:
    import torch

LARGEST_BATCH = 4096


class Option(NamedTuple):
    """Annotates a field of a dataclass. With `help`, the field is also a flag of the commands."""

    kind: Any  # what a flag parses; an int, float or bool is also checked
    help: str = ""
    lowest: float = 0
    highest: float = math.inf

    def checked(self, name: str, value: Any) -> Any:
        """As a plain Python value. A bool is no number here, and nothing else is a bool."""
        is_bool = type(value).__name__ in ("bool", "bool_")  # NumPy's too
        if self.kind is bool:
            if not is_bool:
                raise TypeError(f"{name} is {value!r:.60}; it must be True or False")
            return bool(value)
        if self.kind not in (int, float):
            return value
        if is_bool or not isinstance(value, numbers.Integral if self.kind is int else numbers.Real):
            raise TypeError(f"{name} is {value!r:.60}; it must be {'an integer' if self.kind is int else 'a number'}")
        if not self.lowest <= cast(float, value) <= min(self.highest, sys.float_info.max):
            bounded = self.highest < math.inf
            allowed = f"from {self.lowest} to {self.highest}" if bounded else f"at least {self.lowest}, and finite"
            raise ValueError(f"{name} is {value!s:.60}; it must be {allowed}")
        return self.kind(value)


@functools.cache
def options_of(group: Any) -> dict[str, tuple[Option, Any]]:
    """Each annotated field's option and default."""
    notes = ((field, note) for field in fields(group) for note in getattr(field.type, "__metadata__", ()))
    return {field.name: (note, field.default) for field, note in notes}


def check_options(group: Any) -> None:
    for name, (option, default) in options_of(group.__class__).items():
        if (value := getattr(group, name)) is not default:
            object.__setattr__(group, name, option.checked(name, value))


@dataclass(frozen=True)
class Settings:
    model: Annotated[str | os.PathLike[str], Option(str, "A Hugging Face name or a folder.")]
    _: KW_ONLY
    dtype: Annotated["str | torch.dtype", Option(str, "auto (the checkpoint's), bfloat16, float16 or float32.")] = (
        "auto"
    )
    revision: Annotated[str | None, Option(str, "The branch, tag or commit of a Hugging Face model.")] = None
    quantize: Annotated[str | None, Option(str, "Quantize a plain checkpoint as it loads: fp8, int8 or int4.")] = None
    chat_template: Annotated[
        str | os.PathLike[str] | None, Option(str, "A Jinja template, or its file, in place of the checkpoint's.")
    ] = None
    device: Annotated[
        "str | torch.device | None", Option(str, "cpu, cuda or cuda:N.  [default: the GPU, if there is one]")
    ] = None
    max_length: Annotated[int | None, Option(int, "The most tokens of prompt and answer together.", 2)] = None
    cache_tokens: Annotated[int | None, Option(int, "The size of the KV cache, which all requests share.", 2)] = None
    cache_dtype: Annotated[str, Option(str, "auto (the model's) or fp8, which halves the cache.")] = "auto"
    gpu_memory_share: Annotated[
        float | None, Option(float, "Grow the cache until the engine has this share of a GPU's free memory.", 0.01, 1)
    ] = None
    weights: Literal["checkpoint", "random"] = "checkpoint"  # "random" needs only config.json, for benchmarks
    max_batch: Annotated[int, Option(int, "The most completions in a step.", 1, LARGEST_BATCH)] = 256
    prefill_chunk: Annotated[int, Option(int, "The most tokens of prompts in a step.", 1)] = 4096
    prefix_caching: Annotated[bool, Option(bool, "Reuse the starts of prompts that are still in the cache.")] = True
    tensor_parallel: Annotated[int, Option(int, "Split the model over this many GPUs, or processes on a CPU.", 1)] = 1
    speculate: Annotated[
        str | os.PathLike[str] | Literal[False] | None,
        Option(str, "Guess tokens ahead: lookup, a draft model's name or folder, or off."),
    ] = "lookup"

    def __post_init__(self) -> None:
        check_options(self)
        if self.cache_dtype not in ("auto", "fp8"):
            raise ValueError(f"cache_dtype is {self.cache_dtype!r}; it must be 'auto' or 'fp8'")
        if self.speculate is None or str(self.speculate).lower() in ("off", "false"):
            object.__setattr__(self, "speculate", False)
        elif not isinstance(self.speculate, str | os.PathLike) or self.speculate == "":
            kind = ValueError if self.speculate == "" else TypeError
            raise kind(f"speculate is {self.speculate!r:.60}; it must be 'lookup', a draft model, or False")
        if self.weights not in ("checkpoint", "random"):
            raise ValueError(f"weights is {self.weights!r}; it must be 'checkpoint' or 'random'")
