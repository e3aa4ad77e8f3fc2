from typing import Annotated

import typer

from tilewright.cli.options import Device, Dtype
from tilewright.cli.output import AsJson, print_json, print_table
from tilewright.cli.serve import require_extra

Model = typer.Option(help="A checkpoint, or a shape with random weights: 135m, 1b or 8b.  [default: 1b; CPU: 135m]")


def bench_serve(
    model: Annotated[str | None, Model] = None,
    clients: Annotated[int | None, typer.Option(min=1, help="Streams at once.  [default: 64; CPU: 4]")] = None,
    tokens: Annotated[
        int | None, typer.Option(min=2, help="New tokens, after a prompt of 32.  [default: 256; CPU: 8]")
    ] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, help="From each client, one after another.  [default: 10; CPU: 2]")
    ] = None,
    device: Device = None,
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """The server's throughput and latency, beside LLM.generate's rate."""
    require_extra()
    from tilewright.bench import machine
    from tilewright.bench import serve as benchmark
    from tilewright.engine.placement import choose_device

    on_gpu = choose_device(device).type == "cuda"
    result = benchmark.measure(
        model or ("1b" if on_gpu else "135m"),
        device=device,
        dtype=dtype,
        clients=clients or (64 if on_gpu else 4),
        tokens=tokens or (256 if on_gpu else 8),
        requests=requests or (10 if on_gpu else 2),
    )
    if as_json:
        print_json({"versions": machine.versions(), **result})
        return
    served, offline = (f"{result['tokens_per_second'][way]:,.1f}" for way in ("served", "offline"))
    title = f"Tokens/s, {result['model']} in {result['dtype']}, {result['clients']} clients, {result['device']}"
    print_table(("served", "offline", "share"), [(served, offline, f"{result['share_of_offline']:.1%}")], title)
    print()
    rows = (
        (name.replace("_", " "), f"{seconds['median'] * 1e3:,.2f}", f"{seconds['p99'] * 1e3:,.2f}")
        for name, seconds in result["seconds"].items()
    )
    print_table(("ms", "median", "99th percentile"), rows)
