"""`tilewright bench`: a command for each benchmark, made from its module, and two that span them all."""

import inspect
import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tilewright.bench import BENCHMARKS, load, tables
from tilewright.bench.table import Run
from tilewright.cli.output import AsJson, note, print_json, print_table, require_extra
from tilewright.runtime.terminal import visible


class _Benchmarks(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """A benchmark gets its options only once it is named, since reading them imports torch."""
        if args[0] in BENCHMARKS:
            self.commands[args[0]] = _command(args[0])
        return super().resolve_command(ctx, args)


app = typer.Typer(cls=_Benchmarks, no_args_is_help=True, help="Measure speed beside the peers and the roofline.")


@app.command(name="all")
def everything(
    out: Annotated[Path, typer.Option(help="The folder for results.json and the plots.")] = Path("bench-results"),
    skip: Annotated[list[str] | None, typer.Option(help="A benchmark to leave out. May repeat.")] = None,
    as_json: AsJson = False,
) -> None:
    """Every benchmark, in some minutes. One that fails does not stop the others."""
    require_extra("plots", "serve")
    from tilewright.bench import machine

    machine.require_gpu("full")
    skipped = list(map(load, skip or ()))
    out.mkdir(parents=True, exist_ok=True)
    runs, failures = [], []
    for benchmark in map(load, BENCHMARKS):
        for name, options in benchmark.SUITE.items() if benchmark not in skipped else ():
            note(f"Measuring {name}")
            try:
                runs.append(benchmark.measure(**options))
            except Exception as error:  # a card too small for it, say, or any fault of a peer's
                note(f"It failed: {error!r}")
                failures.append(name)
            else:
                (out / "results.json").write_text(json.dumps(runs, indent=1) + "\n")
    print_json(runs) if as_json else _print(runs)
    if runs:
        _draw(runs, out)
    if failures:
        raise RuntimeError(f"these could not be measured: {', '.join(failures)}")


@app.command()
def report(
    results: Annotated[Path, typer.Argument(help="What `bench all` wrote, or any benchmark's --json.")],
    plots: Annotated[Path | None, typer.Option(help="Also draw plots, into this folder.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the tables as Markdown.")] = False,
) -> None:
    """Show saved results again. It needs no GPU."""
    if plots:
        require_extra("plots")
    try:
        saved = json.loads(results.read_bytes())
        runs = saved if isinstance(saved, list) and saved else [saved]
        pages = [f"{table.title}\n\n{table.markdown()}" for table in tables(runs)]
    except (ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise ValueError(f"{results} does not hold a benchmark's results: {error!r}") from None
    print(visible("\n\n".join(pages))) if markdown else _print(runs)
    if plots:
        _draw(runs, plots)


for _name, _summary in BENCHMARKS.items():
    app.command(_name, help=_summary)(lambda: None)  # for the list of commands; see `resolve_command`


def _command(name: str) -> Any:
    """With the options of the benchmark's `measure`, and --json."""
    benchmark = load(name)

    def run(*, as_json: AsJson = False, **options: Any) -> None:
        require_extra(*getattr(benchmark, "EXTRAS", ()))
        measured = benchmark.measure(**options)
        print_json(measured) if as_json else _print([measured])

    parameters = [
        *inspect.signature(benchmark.measure).parameters.values(),
        inspect.signature(run).parameters["as_json"],
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    single.command(name, help=BENCHMARKS[name])(run)
    return typer.main.get_command(single)


def _print(runs: list[Run]) -> None:
    for table in tables(runs):
        heading, *rows = table.cells()
        print_table(heading, rows, f"{table.title}, {runs[0]['device']}")
        print()


def _draw(runs: list[Run], folder: Path) -> None:
    from tilewright.bench import plots

    folder.mkdir(parents=True, exist_ok=True)
    plots.draw(tables(runs), runs[0]["device"], folder)
    note(f"The plots are in {folder}")
