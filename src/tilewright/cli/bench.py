from typing import Annotated, Any, Literal

import typer

from tilewright.cli.options import Device, Dtype
from tilewright.cli.output import AsJson, print_json, print_table
from tilewright.runtime.terminal import progress

app = typer.Typer(no_args_is_help=True, help="Measure speed beside the peers.")


@app.command()
def attention(
    dim: Annotated[list[int] | None, typer.Option(min=8, max=256, help="May repeat.  [default: 64, 128, 256]")] = None,
    length: Annotated[list[int] | None, typer.Option(min=1, help="May repeat.  [default: 1024, 4096, 16384]")] = None,
    dtype: Annotated[Literal["bfloat16", "float16"], typer.Option(help="Of q, k and v.")] = "bfloat16",
    sustained: Annotated[bool, typer.Option(help="Also run back to back, until the card throttles.")] = True,
    spread: Annotated[float, typer.Option(min=0, max=100, help="The standard deviation of the logits.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Attention forward against PyTorch's SDPA: 16,384 tokens, hidden size 2,048."""
    import torch

    from tilewright.bench import attention as benchmark
    from tilewright.bench import machine

    card = machine.device_name(machine.require_gpu("attention"))
    cases = benchmark.cases(dim or (64, 128, 256), length or (1024, 4096, 16384))
    results = [
        benchmark.throughput(case, getattr(torch, dtype), sustained, spread) for case in progress(cases, "Measuring")
    ]
    host = benchmark.host_microseconds(getattr(torch, dtype))
    if as_json:
        context = {"device": card, "versions": machine.versions(), "dtype": dtype, "spread": spread}
        print_json({**context, "cases": results, "host_microseconds": host})
        return
    for pace in ("burst", "sustained") if sustained else ("burst",):
        rows = (_attention_row(result, result[f"{pace}_tflops"]) for result in results)
        columns = ("dim", "mask", "length", "tilewright", "cuDNN", "flash", "ratio to the faster")
        print_table(columns, rows, f"{pace.capitalize()} TFLOP/s, {dtype}, {card}")
        print()
    print("Host time a call:", ", ".join(f"{name} {taken:.1f} µs" for name, taken in host.items()))
    print(f"Memory beyond the output: at most {max(result['extra_bytes'] for result in results):,} bytes")


def _attention_row(case: dict[str, Any], tflops: dict[str, float], *also_ours: str) -> tuple[object, ...]:
    peers = [rate for name, rate in tflops.items() if name in ("cudnn", "flash")]
    rates = (f"{tflops[name]:.0f}" if name in tflops else "-" for name in ("tilewright", *also_ours, "cudnn", "flash"))
    ratio = f"{tflops['tilewright'] / max(peers):.3f}" if peers else "-"
    return case["dim"], "causal" if case["causal"] else "full", case["length"], *rates, ratio


@app.command()
def backward(
    dim: Annotated[list[int] | None, typer.Option(min=8, max=256, help="May repeat.  [default: 64, 128]")] = None,
    length: Annotated[list[int] | None, typer.Option(min=2, help="May repeat.  [default: 1024, 4096, 16384]")] = None,
    dtype: Annotated[Literal["bfloat16", "float16"], typer.Option(help="Of q, k and v.")] = "bfloat16",
    sustained: Annotated[bool, typer.Option(help="Also run back to back, until the card throttles.")] = True,
    as_json: AsJson = False,
) -> None:
    """Attention backward against PyTorch's SDPA: 16,384 tokens, hidden size 2,048."""
    import torch

    from tilewright.bench import attention_backward as benchmark
    from tilewright.bench import machine
    from tilewright.bench.attention import cases

    card = machine.device_name(machine.require_gpu("backward"))
    chosen = cases(dim or (64, 128), length or (1024, 4096, 16384))
    results = [benchmark.throughput(case, getattr(torch, dtype), sustained) for case in progress(chosen, "Measuring")]
    if as_json:
        print_json({"device": card, "versions": machine.versions(), "dtype": dtype, "cases": results})
        return
    for pace in ("burst", "sustained") if sustained else ("burst",):
        rows = (_attention_row(result, result[f"{pace}_tflops"], benchmark.DETERMINISTIC) for result in results)
        columns = ("dim", "mask", "length", "tilewright", "deterministic", "cuDNN", "flash", "ratio to the faster")
        print_table(columns, rows, f"{pace.capitalize()} TFLOP/s, backward, {dtype}, {card}")
        print()


@app.command()
def options(as_json: AsJson = False) -> None:
    """Attention with each option against plain attention, and on small shapes against SDPA, at dim 128."""
    from tilewright.bench import attention_options as benchmark
    from tilewright.bench import machine

    card = machine.device_name(machine.require_gpu("options"))
    costs, small = list(benchmark.costs()), list(benchmark.small_shapes())
    if as_json:
        print_json({"device": card, "versions": machine.versions(), "options": costs, "small_shapes": small})
        return
    rows = (
        (cost["case"], f"{ours:.0f}", f"{plain:.0f}", f"{ours / plain:.2f}", f"{cost['speedup']:.2f}")
        for cost in costs
        for ours, plain in [(cost["tflops"], cost["plain_tflops"])]
    )
    print_table(("case", "TFLOP/s", "plain", "ratio", "plain's time / ours"), rows, f"Useful work, burst, {card}")
    print()
    _print_microseconds(small, ("queries", "keys", "heads", "kv_heads"), card)


@app.command()
def cached(as_json: AsJson = False) -> None:
    """Attention over a KV cache against SDPA: one query, 32 heads over 8, dim 128."""
    from tilewright.bench import cached_attention as benchmark
    from tilewright.bench import machine

    card = machine.device_name(machine.require_gpu("cached"))
    results = [benchmark.measure(*shape) for shape in progress(benchmark.SHAPES, "Measuring")]
    if as_json:
        print_json({"device": card, "versions": machine.versions(), "cases": results})
        return
    _print_microseconds(results, ("batch", "length"), card)


@app.command()
def ops(as_json: AsJson = False) -> None:
    """The GEMV, sampling, reductions and sorting against torch."""
    from tilewright.bench import machine, reductions, small_ops

    card = machine.device_name(machine.require_gpu("ops"))
    results = [*small_ops.gemv(), *small_ops.sampling(), *reductions.measure()]
    if as_json:
        print_json({"device": card, "versions": machine.versions(), "cases": results})
        return
    _print_microseconds(results, ("case",), card)


def _print_microseconds(results: list[dict[str, Any]], sizes: tuple[str, ...], card: str) -> None:
    names = list(dict.fromkeys(name for result in results for name in result["seconds"]))
    rows = (
        (
            *(result[size] for size in sizes),
            *(f"{result['seconds'][name] * 1e6:.1f}" if name in result["seconds"] else "-" for name in names),
        )
        for result in results
    )
    print_table((*sizes, *names), rows, f"µs by graph replay, {card}")


@app.command()
def ablation(
    length: Annotated[int, typer.Option(min=1, help="Of each sequence.")] = 4096,
    causal: Annotated[bool, typer.Option("--causal", help="With the causal mask.")] = False,
    as_json: AsJson = False,
) -> None:
    """The mma attention kernel from its plainest config to its best, one field at a time, at dim 128."""
    from tilewright.bench import ablation as benchmark
    from tilewright.bench import machine

    card = machine.device_name(machine.require_gpu("ablation"))
    result = benchmark.measure(length, causal)
    if as_json:
        print_json({"device": card, "versions": machine.versions(), **result})
        return
    flash = result["flash_tflops"]
    rows = [
        (
            step["change"],
            step["registers"],
            step["spill_bytes"],
            f"{step['tflops']:.0f}",
            f"{step['tflops'] / flash:.3f}",
        )
        for step in result["steps"]
    ]
    rows.append(("SDPA's flash backend", "", "", f"{flash:.0f}", "1.000"))
    columns = ("change", "registers", "spilled bytes", "TFLOP/s", "ratio to flash")
    print_table(columns, rows, f"Burst, bfloat16, length {length:,}, {'causal' if causal else 'full'}, {card}")


@app.command()
def tma(as_json: AsJson = False) -> None:
    """The TMA operations on 512 MB, against torch's contiguous copy."""
    from tilewright.bench import machine
    from tilewright.bench import tma as benchmark

    card = machine.device_name(machine.require_gpu("tma"))
    rates = benchmark.measure()
    if as_json:
        print_json({"device": card, "versions": machine.versions(), "bytes_per_second": rates})
        return
    rows = ((name, f"{rate / 1e12:.2f}", f"{rate / rates[benchmark.BASELINE]:.3f}") for name, rate in rates.items())
    print_table(("operation", "TB/s", "ratio to torch's copy"), rows, f"Bytes read and written, bfloat16, {card}")


@app.command()
def deformable(as_json: AsJson = False) -> None:
    """Deformable attention in float16, against deformops if it is installed."""
    from tilewright.bench import deformable as benchmark
    from tilewright.bench import machine

    card = machine.device_name(machine.require_gpu("deformable"))
    results = {name: benchmark.measure(benchmark.SHAPES[name]) for name in progress(benchmark.SHAPES, "Measuring")}
    if as_json:
        print_json({"device": card, "versions": machine.versions(), "seconds": results})
        return
    for direction in ("forward", "backward"):
        names = next(iter(results.values()))[direction]
        rows = ((name, *(f"{result[direction][name] * 1e6:.1f}" for result in results.values())) for name in names)
        print_table(("", *results), rows, f"{direction.capitalize()} µs, {card}")
        print()


@app.command()
def decode(
    model: Annotated[
        list[str] | None,
        typer.Option(
            help="A checkpoint, or a shape with random weights: 135m, 1b or 8b. May repeat.  "
            "[default: 135m, and 1b on a GPU]"
        ),
    ] = None,
    tokens: Annotated[int, typer.Option(min=1, help="New tokens, after a prompt of 32.")] = 256,
    batch: Annotated[int, typer.Option(min=1, help="Requests at once.")] = 1,
    prefill: Annotated[int, typer.Option(min=0, help="Also time reading one prompt of this many tokens.")] = 0,
    peer: Annotated[bool, typer.Option("--peer", help="Also run transformers' generate, greedy.")] = False,
    device: Device = None,
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """Tokens per second through LLM.generate."""
    from tilewright.bench import decode as benchmark
    from tilewright.bench import machine
    from tilewright.engine.placement import choose_device

    models = model or (["135m", "1b"] if choose_device(device).type == "cuda" else ["135m"])
    results = [
        benchmark.measure(name, device=device, dtype=dtype, tokens=tokens, peer=peer, batch=batch, prefill=prefill)
        for name in progress(models, "Measuring")
    ]
    if as_json:
        print_json({"versions": machine.versions(), "models": results})
        return
    rows = (
        (
            result["model"],
            result["dtype"],
            *(f"{rate:.1f}" for rate in result["tokens_per_second"].values()),
            f"{result['share_of_bandwidth']:.0%}" if result["share_of_bandwidth"] else "-",
        )
        for result in results
    )
    columns = ("model", "dtype", *results[0]["tokens_per_second"], "share of bandwidth")
    print_table(columns, rows, f"Tokens/s at batch {batch}, {results[0]['device']}")
