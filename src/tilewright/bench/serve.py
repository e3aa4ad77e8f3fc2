"""The server under streaming clients, beside `LLM.generate` on the same engine with the same batch and lengths."""

import itertools
import json
import random
import statistics
import string
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy

from tilewright.bench import decode, serve_clients
from tilewright.bench.serve_clients import Load, Timing
from tilewright.engine.llm import LLM
from tilewright.engine.request import SamplingParams
from tilewright.serve.listener import listen
from tilewright.serve.options import Options
from tilewright.serve.server import Server
from tilewright.serve.warm_up import warm_up

CLIENTS_A_PROCESS, MOST_PROCESSES = 16, 8


def measure(model: str, *, device: str | None, dtype: str, clients: int, tokens: int, requests: int) -> dict[str, Any]:
    """`model` is a checkpoint, or one of `decode.SHAPES` to run with random weights."""
    is_shape = model in decode.SHAPES
    with (
        _shape_with_tokenizer(model) if is_shape else nullcontext(model) as source,
        LLM(
            source, device=device, dtype=dtype, weights="random" if is_shape else "checkpoint", max_batch=clients
        ) as llm,
    ):
        if decode.PROMPT_TOKENS + tokens > llm.max_length:
            raise ValueError(f"this model has room for {llm.max_length:,} tokens; lower --tokens")
        if llm.device.type == "cuda":
            warm_up(llm._engine)
        about = {"model": model, "dtype": str(llm.dtype).removeprefix("torch.")}
        return about | compare(llm, clients, tokens, requests)


def compare(llm: LLM, clients: int, tokens: int, requests: int) -> dict[str, Any]:
    """Both sample at temperature 1. The served rate runs from the first request to the end of the last."""
    engine = llm._engine
    offline = _offline_rate(llm, clients, tokens)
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


def _offline_rate(llm: LLM, batch: int, tokens: int) -> float:
    params = SamplingParams(max_tokens=tokens, ignore_eos=True)

    def rate() -> float:
        prompts = [random.choices(range(llm._engine.vocabulary), k=decode.PROMPT_TOKENS) for _ in range(batch)]
        start = time.perf_counter()
        made = sum(len(completion.token_ids) for completion in llm.generate(prompts, params))
        return made / (time.perf_counter() - start)

    rate()
    return statistics.median(rate() for _ in range(decode.ROUNDS))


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


@contextmanager
def _shape_with_tokenizer(shape: str) -> Iterator[str]:
    """Byte-level like Llama 3's, with a token for each byte and a made-up word for each of the other ids."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    with decode.shape_folder(shape) as folder:
        size = json.loads(Path(folder, "config.json").read_text())["vocab_size"]
        words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
        spellings = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
        tokenizer = Tokenizer(models.BPE(dict(zip(spellings, range(size), strict=False)), merges=[]))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
        yield folder
