"""The command line. Commands parse and print, and import what is slow only when they run."""

import io
import logging
import sys
from typing import Annotated

import typer

import tilewright
from tilewright.cli import bench, chat, generate, plan, serve, tune
from tilewright.cli.output import AsJson, note, print_json, print_table
from tilewright.runtime.terminal import visible

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(serve.serve)
app.add_typer(plan.app, name="plan")
app.add_typer(tune.app, name="tune")
app.add_typer(bench.app, name="bench")


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """GPU kernels for transformers, and an LLM engine that runs on them."""
    if version:
        print(tilewright.__version__)
        raise typer.Exit


@app.command()
def info(as_json: AsJson = False) -> None:
    """Show the versions, the GPUs and where compiled kernels are kept."""
    from tilewright.bench import machine

    found = machine.describe()
    if as_json:
        print_json(found)
        return
    rows = [(name, version or "not available") for name, version in found["versions"].items()]
    rows.append(("cache", found["cache_dir"]))
    for index, gpu in enumerate(found["gpus"]):
        support = "supported" if gpu["supported"] else "too old for the kernels, which need 8.0"
        size = f"{gpu['sm_count']} SMs, {gpu['memory_bytes'] / 1e9:.0f} GB at {gpu['bytes_per_second'] / 1e12:.2f} TB/s"
        rows.append((f"GPU {index}", f"{gpu['name']}: {size}, compute capability {gpu['capability']} ({support})"))
    if not found["gpus"]:
        rows.append(("GPU", "none; everything runs on the CPU"))
    print_table(("", ""), rows)


class _VisibleFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return visible(super().format(record))


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model's text need not fit the terminal's encoding
    if logging.lastResort:  # which prints the library's warnings, and they quote files' names
        logging.lastResort.setFormatter(_VisibleFormatter())
    try:
        app(arguments, prog_name="tilewright")
    except (ValueError, OSError, MemoryError, RuntimeError) as error:  # the last is how GPU libraries fail
        note(f"error: {' '.join(str(error).split()) or type(error).__name__}")
        sys.exit(1)
