import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from tilewright.bench.table import Run
from tilewright.bench.tables import tables
from tilewright.cli.options import Device, Dtype
from tilewright.cli.output import AsJson, note, print_json, print_table, require_extra

app = typer.Typer(no_args_is_help=True, help="Measure speed beside the peers and the roofline.")

Lengths = Annotated[list[int] | None, typer.Option(min=1, help="May repeat.  [default: 1024, 4096, 16384]")]
Half = Annotated[Literal["bfloat16", "float16"], typer.Option(help="Of q, k and v.")]
Sustained = Annotated[bool, typer.Option(help="Also run back to back, until the card throttles.")]
Models = typer.Option(
    help="A checkpoint, or a shape with random weights: 135m, 1b or 8b. May repeat.  [default: 135m, and 1b on a GPU]"
)
Served = typer.Option(help="A checkpoint, or a shape with random weights: 135m, 1b or 8b.  [default: 1b; CPU: 135m]")


@app.command(name="all")
def everything(
    out: Annotated[Path, typer.Option(help="The folder for results.json and the plots.")] = Path("bench-results"),
    as_json: AsJson = False,
) -> None:
    """Every benchmark, in some minutes. One that fails does not stop the others."""
    require_extra("plots", "serve")
    from tilewright.bench import suites

    benchmarks = suites.everything()
    out.mkdir(parents=True, exist_ok=True)
    runs, failures = [], []
    for name, measure in benchmarks:
        note(f"Measuring {name}")
        try:
            runs.append(measure())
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
    print("\n\n".join(pages)) if markdown else _print(runs)
    if plots:
        _draw(runs, plots)


@app.command()
def attention(
    dim: Annotated[list[int] | None, typer.Option(min=8, max=256, help="May repeat.  [default: 64, 128, 256]")] = None,
    length: Lengths = None,
    dtype: Half = "bfloat16",
    sustained: Sustained = True,
    spread: Annotated[float, typer.Option(min=0, max=100, help="The standard deviation of the logits.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Attention forward against PyTorch's SDPA: 16,384 tokens, hidden size 2,048."""
    from tilewright.bench import suites

    _show(suites.attention(dim, length, dtype, sustained, spread), as_json)


@app.command()
def backward(
    dim: Annotated[list[int] | None, typer.Option(min=8, max=256, help="May repeat.  [default: 64, 128]")] = None,
    length: Annotated[list[int] | None, typer.Option(min=2, help="May repeat.  [default: 1024, 4096, 16384]")] = None,
    dtype: Half = "bfloat16",
    sustained: Sustained = True,
    as_json: AsJson = False,
) -> None:
    """Attention backward against PyTorch's SDPA: 16,384 tokens, hidden size 2,048."""
    from tilewright.bench import suites

    _show(suites.backward(dim, length, dtype, sustained), as_json)


@app.command()
def options(as_json: AsJson = False) -> None:
    """Attention with each option against plain attention, and on small shapes against SDPA, at dim 128."""
    from tilewright.bench import suites

    _show(suites.options(), as_json)


@app.command()
def cached(as_json: AsJson = False) -> None:
    """Attention over a KV cache against SDPA: one query, 32 heads over 8, dim 128."""
    from tilewright.bench import suites

    _show(suites.cached(), as_json)


@app.command()
def ablation(
    length: Annotated[int, typer.Option(min=1, help="Of each sequence.")] = 4096,
    causal: Annotated[bool, typer.Option("--causal", help="With the causal mask.")] = False,
    as_json: AsJson = False,
) -> None:
    """The mma attention kernel from its plainest config to its best, one field at a time, at dim 128."""
    from tilewright.bench import suites

    _show(suites.ablation(length, causal), as_json)


@app.command()
def deformable(as_json: AsJson = False) -> None:
    """Deformable attention in float16, against deformops if it is installed."""
    from tilewright.bench import suites

    _show(suites.deformable(), as_json)


@app.command()
def tma(as_json: AsJson = False) -> None:
    """The TMA operations on 512 MB, against torch's copies."""
    from tilewright.bench import suites

    _show(suites.tma(), as_json)


@app.command()
def ops(as_json: AsJson = False) -> None:
    """The GEMV, the row ops, sampling, reductions and sorting against torch."""
    from tilewright.bench import suites

    _show(suites.ops(), as_json)


@app.command()
def decode(
    model: Annotated[list[str] | None, Models] = None,
    tokens: Annotated[int, typer.Option(min=1, help="New tokens, after a prompt of 32.")] = 256,
    batch: Annotated[int, typer.Option(min=1, help="Requests at once.")] = 1,
    prefill: Annotated[int, typer.Option(min=0, help="Also time reading one prompt of this many tokens.")] = 0,
    peer: Annotated[bool, typer.Option("--peer", help="Also run transformers' generate, for up to 64 tokens.")] = False,
    device: Device = None,
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """Tokens per second through LLM.generate."""
    from tilewright.bench import suites

    run = suites.decode(model, tokens=tokens, batch=batch, prefill=prefill, peer=peer, device=device, dtype=dtype)
    _show(run, as_json)


@app.command()
def serve(
    model: Annotated[str | None, Served] = None,
    clients: Annotated[int | None, typer.Option(min=1, help="Streams at once.  [default: 64; CPU: 4]")] = None,
    tokens: Annotated[int | None, typer.Option(min=2, help="After a prompt of 32.  [default: 256; CPU: 8]")] = None,
    requests: Annotated[int | None, typer.Option(min=1, help="From each client.  [default: 10; CPU: 2]")] = None,
    device: Device = None,
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """The server's throughput and latency, beside LLM.generate's rate."""
    require_extra("serve")
    from tilewright.bench import suites

    _show(suites.serve(model, clients=clients, tokens=tokens, requests=requests, device=device, dtype=dtype), as_json)


def _show(run: Run, as_json: bool) -> None:
    print_json(run) if as_json else _print([run])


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
