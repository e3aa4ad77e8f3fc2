"""The command line. Commands parse and print, and import what is slow only when they run."""

import io
import sys
from typing import Annotated

import typer

import tilewright
from tilewright.cli import bench, chat, generate, info, plan, serve, tune
from tilewright.cli.output import note

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(info.info)
app.add_typer(plan.app, name="plan")
app.add_typer(tune.app, name="tune")
app.add_typer(bench.app, name="bench")


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """GPU kernels for transformers, and an LLM engine that runs on them."""
    if version:
        print(tilewright.__version__)
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model's text need not fit the terminal's encoding
    try:
        app(arguments, prog_name="tilewright")
    except (ValueError, OSError, MemoryError, RuntimeError) as error:  # the last is how GPU libraries fail
        note(f"error: {' '.join(str(error).split()) or type(error).__name__}")
        sys.exit(1)
