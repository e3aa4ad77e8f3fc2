"""`tilewright chat`."""

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import typer

from tilewright.cli import options
from tilewright.cli.generate import Printer
from tilewright.cli.output import note
from tilewright.engine.params import SamplingParams
from tilewright.engine.settings import Settings

HELP = "Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves."


@options.with_settings(max_batch=1)
@options.with_params(without=("n",), max_tokens=1024)
def chat(
    system: Annotated[str | None, typer.Option(help="Instructions that open the conversation.")] = None,
    template_kwargs: options.TemplateKwargs = None,
    *,
    params: SamplingParams,
    settings: Settings,
) -> None:
    """Talk with a model, a message a line."""
    from tilewright.engine.llm import LLM

    with LLM(**vars(settings)) as llm:
        if not llm.has_chat_template:
            raise ValueError(f"{settings.model} has no chat template; `tilewright generate` can continue a prompt")
        if params.temperature is None and "temperature" not in llm.sampling_defaults:
            params = replace(params, temperature=0)
        options.note_if_greedy(params)
        note(HELP)
        opening = [] if system is None else [{"role": "system", "content": system}]
        messages = opening
        for line in _lines():
            if line.strip() == "/clear":
                messages = opening
                continue
            if re.fullmatch(r"/[a-z?]+", line.strip()):
                note(HELP)
                continue
            asked = [*messages, {"role": "user", "content": line}]
            printer = Printer()
            try:
                prompt = llm.encode_chat(asked, template_kwargs=template_kwargs, limit=llm.max_length)
                stream = llm.stream(prompt, params, on_thought=printer.thought)
            except ValueError as error:  # the conversation stands as it was
                note(f"error: {error}; /clear starts afresh")
                continue
            pieces = []
            with contextlib.suppress(KeyboardInterrupt), contextlib.closing(stream):
                for piece in stream:
                    pieces.append(piece)
                    printer.text(piece)
            print(flush=True)
            if stream.completion and stream.completion.finish_reason == "length":
                note("(cut off at the length limit)")
            messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _lines() -> Iterator[str]:
    at_a_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_a_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` its line editing)
    while True:
        try:
            line = input("> " if at_a_terminal else "").removeprefix("\ufeff").removesuffix("\r")  # a file may be piped
        except EOFError:
            return
        except KeyboardInterrupt:
            if not at_a_terminal:
                raise
            print()  # drops the line, as a shell does
            continue
        if line.strip() == "/exit":
            return
        if line.strip():
            yield line
