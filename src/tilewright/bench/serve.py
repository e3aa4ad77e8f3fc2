"""The server under streaming clients, beside `LLM.generate` on the same engine with the same batch and lengths."""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Annotated, Any

import numpy
import typer

from tilewright.bench import decode, sampling, serve_clients
from tilewright.bench.method import new_run
from tilewright.bench.serve_clients import Load, Timing
from tilewright.bench.table import Row, Run, Suite, Table, scaled
from tilewright.engine.llm import LLM
from tilewright.engine.placement import choose_device

SUITE: Suite = {"the server": {}}
EXTRAS = ["serve"]  # to measure; the tables need none
CLIENTS_A_PROCESS, MOST_PROCESSES = 16, 8


def measure(
    model: Annotated[str | None, typer.Option(help=f"{decode.MODEL_HELP}  [default: 1b; CPU: 135m]")] = None,
    clients: Annotated[int | None, typer.Option(min=1, help="Streams at once.  [default: 64; CPU: 4]")] = None,
    tokens: Annotated[int | None, typer.Option(min=2, help="After a prompt of 32.  [default: 256; CPU: 8]")] = None,
    requests: Annotated[int | None, typer.Option(min=1, help="From each client.  [default: 10; CPU: 2]")] = None,
    device: decode.Device = None,
    dtype: decode.Dtype = "auto",
) -> Run:
    place = choose_device(device)
    if place.type == "cuda":
        model, clients, tokens, requests = model or "1b", clients or 64, tokens or 256, requests or 10
    else:
        model, clients, tokens, requests = model or "135m", clients or 4, tokens or 8, requests or 2
    with decode.folder_of(model) as source:
        if model in decode.SHAPES:
            sampling.write_tokenizer(source)
        with decode.load(model, source, device=place, dtype=dtype, max_batch=clients) as llm:
            about = {"model": model, "dtype": str(llm.dtype).removeprefix("torch.")}
            return new_run("serve", place) | about | _compare(llm, clients, tokens, requests)


def tables(run: Run) -> Iterator[Table]:
    row = Row(f"{run['model']}, {run['clients']} clients", run["tokens_per_second"])
    yield Table("serve", f"The server's throughput, {run['dtype']}", "tokens/s", [row], ("served",))
    rows = [Row(name.replace("_", " "), scaled(seconds, 1e3)) for name, seconds in run["seconds"].items()]
    yield Table("serve-latency", "The server's latency", "ms", rows, ("median", "p99"))


def _compare(llm: LLM, clients: int, tokens: int, requests: int) -> dict[str, Any]:
    """Both sample at temperature 1. The served rate runs from the first request to the end of the last."""
    from tilewright.serve.options import Options, listen
    from tilewright.serve.server import Server

    engine = llm._engine
    if decode.PROMPT_TOKENS + tokens > llm.max_length:
        raise ValueError(f"this model has room for {llm.max_length:,} tokens; lower --tokens")
    engine.warm_up()
    generate = partial(decode.generate, llm, batch=clients, tokens=tokens, temperature=1)
    offline = decode.tokens_per_second({"offline": generate})["offline"]
    with (
        listen("127.0.0.1", 0) as listener,
        Server(engine, Options("bench")).in_background(listener),
        _client_processes(clients) as run,
    ):
        load = Load(listener.getsockname()[1], clients, requests, engine.vocabulary, decode.PROMPT_TOKENS, tokens)
        run(load._replace(requests=min(requests, 2)))
        timings = run(load)
    total = sum(timing.tokens for timing in timings)
    served = total / (max(timing.ended for timing in timings) - min(timing.sent for timing in timings))
    return {
        "clients": clients,
        "requests": len(timings),
        "new_tokens": tokens,
        "tokens_per_second": {"served": served, "offline": offline},
        "share_of_offline": served / offline,
        "tokens_per_chunk": total / sum(timing.chunks for timing in timings),
        "seconds": {
            "to_first_token": _percentiles([timing.first_text - timing.sent for timing in timings]),
            "per_token": _percentiles([(timing.ended - timing.first_text) / (tokens - 1) for timing in timings]),
        },
    }


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {"median": statistics.median(seconds), "p99": float(numpy.percentile(seconds, 99))}


@contextmanager
def _client_processes(clients: int) -> Iterator[Callable[[Load], list[Timing]]]:
    count = min(-(-clients // CLIENTS_A_PROCESS), MOST_PROCESSES)
    command = [sys.executable, "-m", serve_clients.__name__]
    processes: list[Any] = []

    def run(load: Load) -> list[Timing]:
        for index, process in enumerate(processes):
            print(json.dumps(load._replace(clients=(load.clients + index) // count)), file=process.stdin, flush=True)
        lines = [process.stdout.readline() for process in processes]
        if not all(lines):
            raise RuntimeError("the benchmark's clients failed")
        return [Timing(*timing) for line in lines for timing in json.loads(line)]

    with ExitStack() as stack:
        for _ in range(count):
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield run
