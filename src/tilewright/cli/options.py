"""The flags that several commands share, made from the fields of `Settings` and `SamplingParams`."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

from tilewright.cli.output import note
from tilewright.engine.params import SamplingParams
from tilewright.engine.settings import Option, Settings, options_of

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Command = Callable[..., None]


def with_settings(**defaults: Any) -> Callable[[Command], Command]:
    """The command's `settings` argument becomes a flag for each of the engine's options."""
    return _with_flags("settings", Settings, Settings, {"model": DEFAULT_MODEL, **defaults})


def with_params(*, without: tuple[str, ...] = (), **defaults: Any) -> Callable[[Command], Command]:
    """Likewise for its `params`."""
    return _with_flags("params", SamplingParams, _sampling_params, defaults, without)


def note_if_greedy(params: SamplingParams) -> None:
    if params.temperature == 0 and (
        params.top_k or params.top_p not in (None, 1) or params.min_p or params.seed is not None
    ):
        note("At temperature 0 nothing is sampled: set --temperature for --top-k, --top-p, --min-p and --seed to act.")


def _sampling_params(**options: Any) -> SamplingParams:
    try:
        return SamplingParams(**{name: value for name, value in options.items() if value not in (None, [])})
    except TypeError as error:  # a flag's JSON can have any shape
        raise ValueError(str(error)) from None


def _flag(option: Option) -> Any:
    if option.kind is dict:
        return Annotated[Any, typer.Option(help=option.help, parser=_json, metavar="JSON")]
    return Annotated[option.kind | None, typer.Option(help=option.help)]


def _json(text: str) -> Any:
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"it is not valid JSON: {error}") from None


TemplateKwargs = Annotated[
    Any, typer.Option(help='For the chat template: {"enable_thinking": false}.', parser=_json, metavar="JSON")
]


def _with_flags(
    argument: str, group: Any, build: Callable[..., Any], defaults: dict[str, Any], without: tuple[str, ...] = ()
) -> Callable[[Command], Command]:
    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=defaults.get(name, None if default == () else default),
            annotation=_flag(option),
        )
        for name, (option, default) in options_of(group).items()
        if option.help and name not in without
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
