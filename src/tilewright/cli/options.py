"""The flags that several commands share, made from the fields of `Settings` and `SamplingParams`."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tilewright.cli.output import note
from tilewright.engine.request import SamplingParams
from tilewright.engine.settings import Settings, options_of

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Command = Callable[..., None]


def with_settings(**defaults: Any) -> Callable[[Command], Command]:
    """The command's `settings` argument becomes a flag for each of the engine's options."""
    return _with_flags("settings", Settings, Settings, {"model": DEFAULT_MODEL, **defaults})


def with_params(**defaults: Any) -> Callable[[Command], Command]:
    """Likewise for its `params`. A command is greedy unless told otherwise."""
    return _with_flags("params", SamplingParams, _sampling_params, {"temperature": 0.0, "stop": None, **defaults})


def _sampling_params(stop: list[str] | None, **options: Any) -> SamplingParams:
    params = SamplingParams(stop=stop or (), **options)
    if params.temperature == 0 and (params.top_k or params.top_p < 1 or params.min_p or params.seed is not None):
        note("At temperature 0 nothing is sampled: set --temperature for --top-k, --top-p, --min-p and --seed to act.")
    return params


def _with_flags(
    argument: str, group: type[Any], build: Callable[..., Any], defaults: dict[str, Any]
) -> Callable[[Command], Command]:
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=defaults.get(name, default),
            annotation=Annotated[option.kind | None, typer.Option(help=option.help)],
        )
        for name, (option, default) in options_of(group).items()
        if option.help
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_flags(**given: Any) -> None:
            built = build(**{flag.name: given.pop(flag.name) for flag in flags})
            command(**given, **{argument: built})

        own = [other for name, other in inspect.signature(command).parameters.items() if name != argument]
        vars(with_flags)["__signature__"] = inspect.Signature([*own, *flags])
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags)}
        return with_flags

    return decorate
