"""Tokens per second through `LLM.generate`, with prefill, sampling and host work included."""

import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tilewright.bench import machine
from tilewright.bench.method import new_run
from tilewright.bench.table import OURS, Row, Run, Suite, Table, roofline, scaled
from tilewright.engine.llm import LLM
from tilewright.engine.params import SamplingParams
from tilewright.engine.placement import choose_device
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.families import read_architecture
from tilewright.models.quantization import PLAIN
from tilewright.runtime import timing
from tilewright.runtime.device import gpu_of
from tilewright.runtime.terminal import progress

SUITE: Suite = {
    "decoding 135m and 1b": {"model": ["135m", "1b"], "peer": True},
    "decoding 8b": {"model": ["8b"], "peer": True, "prefill": 4096},
    "decoding 8b at batch 64": {"model": ["8b"], "batch": 64},
    "decoding 8b in fp8": {"model": ["8b"], "quantize": "fp8", "prefill": 4096},
    "decoding 8b in int4": {"model": ["8b"], "quantize": "int4", "prefill": 4096},
}
PROMPT_TOKENS, ROUNDS = 32, 3
PEER_TOKENS = 64  # at most; its rate hardly depends on them, and it is slow
_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES = {
    "135m": (576, 1536, 30, 9, 3, 49152, True),  # SmolLM2-135M
    "1b": (2048, 8192, 16, 32, 8, 128256, True),  # Llama-3.2-1B
    "8b": (4096, 14336, 32, 32, 8, 128256, False),  # Llama-3.1-8B
}

MODEL_HELP = "A checkpoint, or a shape with random weights: 135m, 1b or 8b."
Models = Annotated[list[str] | None, typer.Option(help=f"{MODEL_HELP} May repeat.  [default: 135m, and 1b on a GPU]")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.  [default: the GPU, if there is one]")]
Dtype = Annotated[str, typer.Option(help="auto (the checkpoint's), bfloat16, float16 or float32.")]
Generate = Callable[[], int]  # gives the count of tokens that it got through


def measure(
    model: Models = None,
    tokens: Annotated[int, typer.Option(min=1, help="New tokens, after a prompt of 32.")] = 256,
    batch: Annotated[int, typer.Option(min=1, help="Requests at once.")] = 1,
    prefill: Annotated[int, typer.Option(min=0, help="Also time the prefill of one prompt of this many tokens.")] = 0,
    peer: Annotated[bool, typer.Option("--peer", help="Also run transformers' generate, for up to 64 tokens.")] = False,
    device: Device = None,
    dtype: Dtype = "auto",
    quantize: Annotated[str | None, typer.Option(help="fp8, int8 or int4, for a plain model's layers.")] = None,
    cache_dtype: Annotated[str, typer.Option(help="auto (the model's) or fp8.")] = "auto",
) -> Run:
    place, results = choose_device(device), []
    settings = {"device": place, "dtype": dtype, "max_batch": batch, "quantize": quantize, "cache_dtype": cache_dtype}
    options = [f"{quantize} weights"] * bool(quantize) + [f"{cache_dtype} cache"] * (cache_dtype != "auto")
    for name in progress(model or (["135m", "1b"] if place.type == "cuda" else ["135m"]), "Timing"):
        with folder_of(name) as source, load(name, source, **settings) as llm:
            checkpoint = Checkpoint(source)
            result = _time(llm, name, checkpoint, quantize, tokens=tokens, batch=batch, prefill=prefill, peer=peer)
            results.append(result | {"model": ", ".join([name, *options])})
    return new_run("decode", place) | {"models": results}


def tables(run: Run) -> Iterator[Table]:
    for result in run["models"]:
        rates, batch, flops = dict(result["tokens_per_second"]), result["batch"], result["flops_per_token"]
        if prefill := rates.pop("prefill", None):
            limit = roofline(run, 1, flops=flops / (2 if "fp8 weights" in result["model"] else 1))  # its cores' rate
            row = Row(f"{result['model']}, {result['prefill']:,} tokens", {OURS: prefill}, limit)
            yield Table("prefill", "Prefill", "tokens/s", [row])
        limit = roofline(run, batch, flops=batch * flops, bytes_moved=result["bytes_per_step"])
        row = Row(f"{result['model']}, {result['dtype']}, batch {batch}", scaled(rates), limit)
        yield Table("decode", "Decoding", "tokens/s", [row], ("greedy", "sampled"))


def _time(
    llm: LLM,
    model: str,
    checkpoint: Checkpoint,
    quantize: str | None,
    *,
    tokens: int,
    batch: int,
    prefill: int,
    peer: bool,
) -> dict[str, Any]:
    if max(PROMPT_TOKENS + tokens, prefill + 1) > llm.max_length:
        raise ValueError(f"this model has room for {llm.max_length:,} tokens; lower --tokens or --prefill")
    contenders: dict[str, Generate] = {
        "greedy": partial(generate, llm, batch=batch, tokens=tokens, temperature=0),
        "sampled": partial(generate, llm, batch=batch, tokens=tokens, temperature=1),
    }
    if peer:
        contenders["transformers"] = _transformers(checkpoint, llm, batch, min(tokens, PEER_TOKENS), model in SHAPES)
    if prefill:
        contenders["prefill"] = lambda: prefill * generate(llm, batch=1, tokens=1, temperature=0, prompt=prefill)
    rates = tokens_per_second(contenders)
    share, (bytes_per_step, flops_per_token) = None, _work(checkpoint, llm.dtype, quantize)
    if llm.device.type == "cuda":
        share = rates["greedy"] / batch * bytes_per_step / gpu_of(llm.device).bytes_per_second
    return {
        "device": machine.device_name(llm.device),
        "dtype": str(llm.dtype).removeprefix("torch."),
        "batch": batch,
        "new_tokens": tokens,
        "prefill": prefill,
        "bytes_per_step": bytes_per_step,
        "flops_per_token": flops_per_token,
        "tokens_per_second": rates,
        "share_of_bandwidth": share,
    }


def tokens_per_second(contenders: dict[str, Generate]) -> dict[str, float]:
    def rate(name: str) -> float:
        start = time.perf_counter()
        return contenders[name]() / (time.perf_counter() - start)

    for warm_up in contenders.values():
        warm_up()
    return timing.medians(list(contenders), rate, ROUNDS)


def generate(llm: LLM, *, batch: int, tokens: int, temperature: float, prompt: int = PROMPT_TOKENS) -> int:
    params = SamplingParams(max_tokens=tokens, temperature=temperature, ignore_eos=True)
    return sum(len(completion.token_ids) for completion in llm.generate(prompts(llm, batch, prompt), params))


def prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    """New each time, or they would be found in the prefix cache."""
    return [random.choices(range(llm._engine.vocabulary), k=length) for _ in range(count)]


def _transformers(checkpoint: Checkpoint, llm: LLM, batch: int, tokens: int, is_shape: bool) -> Generate:
    """Its `generate` as it comes: greedy, not compiled."""
    from transformers import AutoModelForCausalLM

    if is_shape:
        with llm.device:
            model = AutoModelForCausalLM.from_config(checkpoint.config, dtype=llm.dtype).eval()
    else:
        model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=llm.dtype).to(llm.device)
    options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}

    def run() -> int:
        ids = torch.tensor(prompts(llm, batch, PROMPT_TOKENS), device=llm.device)
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, PROMPT_TOKENS:].cpu().numel()

    return run


def _work(checkpoint: Checkpoint, dtype: torch.dtype, quantize: str | None) -> tuple[int, int]:
    """The bytes of weights that a step reads, and the FLOPs of a token's projections short of the head."""
    model = read_architecture(checkpoint, quantize)
    table, lookups = model.vocab_size * model.hidden_size, int(not model.tied)
    parameters = replace(model, quantization=PLAIN).weight_bytes(dtype) // dtype.itemsize
    return model.weight_bytes(dtype) - lookups * table * dtype.itemsize, 2 * (parameters - (1 + lookups) * table)


def load(model: str, source: str, **settings: Any) -> LLM:
    return LLM(source, weights="random" if model in SHAPES else "checkpoint", **settings)


@contextmanager
def folder_of(model: str) -> Iterator[str]:
    """For a shape, a folder with only its config. A checkpoint's name is given back as it is."""
    if model not in SHAPES:
        yield model
        return
    config = {"model_type": "llama", "dtype": "bfloat16", "max_position_embeddings": 8192}
    config["transformers_version"] = "5.0.0"  # without it, a large tokenizer is taken for Mistral's, with a warning
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | dict(zip(_FIELDS, SHAPES[model], strict=True))))
        yield folder
