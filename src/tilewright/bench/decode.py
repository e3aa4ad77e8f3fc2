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
from tilewright.bench.table import OURS, Row, Run, Suite, Table, number, roofline, scaled
from tilewright.engine.llm import LLM
from tilewright.engine.params import SamplingParams
from tilewright.engine.placement import choose_device
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.decoder import Architecture
from tilewright.models.experts import Experts
from tilewright.models.families import read_architecture
from tilewright.models.quantization import PLAIN
from tilewright.runtime import timing
from tilewright.runtime.device import gpu_of
from tilewright.runtime.terminal import progress

_STEPS = {"prompt": 128, "prefill": 2048, "prefills": 8}
SUITE: Suite = {
    "decoding 135m and 1b": {"model": ["135m", "1b"], "peer": True},
    "decoding 8b": {"model": ["8b"], "peer": True, "prefill": 4096},
    "decoding 8b in batches": {"model": ["8b"], "batch": [8, 64], "prompt": 128},
    "decoding 8b in fp8": {"model": ["8b"], "quantize": "fp8", "prefill": 4096},
    "decoding 8b in int4": {"model": ["8b"], "quantize": "int4", "prefill": 4096},
    "decoding qwen3-30b-a3b": {"model": ["qwen3-30b-a3b"], "batch": [1, 8, 64], **_STEPS},
    "decoding gpt-oss-20b": {"model": ["gpt-oss-20b"], "batch": [1, 8], **_STEPS},
}
PROMPT_TOKENS, ROUNDS = 32, 3
PEER_TOKENS = 64  # at most; its rate hardly depends on them, and it is slow


def shape(
    hidden: int, inner: int, layers: int, heads: int, kv_heads: int, vocabulary: int, **more: Any
) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return {"model_type": "llama", "num_attention_heads": heads, "num_key_value_heads": kv_heads} | sizes | more


_QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_OSS_EXPERTS = {"num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}}
SHAPES = {
    "135m": shape(576, 1536, 30, 9, 3, 49152, tie_word_embeddings=True),  # SmolLM2-135M
    "1b": shape(2048, 8192, 16, 32, 8, 128256, tie_word_embeddings=True),  # Llama-3.2-1B
    "8b": shape(4096, 14336, 32, 32, 8, 128256),  # Llama-3.1-8B
    "qwen3-30b-a3b": shape(2048, 6144, 48, 32, 4, 151936, model_type="qwen3_moe", head_dim=128, **_QWEN_EXPERTS),
    "gpt-oss-20b": shape(2880, 2880, 24, 64, 8, 201088, model_type="gpt_oss", **_OSS_EXPERTS),
    "qwen3.5-9b": shape(4096, 12288, 32, 16, 4, 248320, model_type="qwen3_5_text"),
}

MODEL_HELP = f"A checkpoint, or a shape with random weights: {', '.join(SHAPES)}."
Models = Annotated[list[str] | None, typer.Option(help=f"{MODEL_HELP} May repeat.  [default: 135m, and 1b on a GPU]")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.  [default: the GPU, if there is one]")]
Dtype = Annotated[str, typer.Option(help="auto (the checkpoint's), bfloat16, float16 or float32.")]
Generate = Callable[[], int]  # gives the count of tokens that it got through


def measure(
    model: Models = None,
    tokens: Annotated[int, typer.Option(min=2, help="New tokens of each request.")] = 256,
    prompt: Annotated[int, typer.Option(min=1, help="Tokens of each request's prompt.")] = PROMPT_TOKENS,
    batch: Annotated[list[int] | None, typer.Option(min=1, help="Requests at once. May repeat.  [default: 1]")] = None,
    prefill: Annotated[int, typer.Option(min=0, help="Also time the prefill of prompts of this many tokens.")] = 0,
    prefills: Annotated[int, typer.Option(min=1, help="Of so many such prompts at once.")] = 1,
    rounds: Annotated[int, typer.Option(min=1, help="Timed runs of each, whose median counts.")] = ROUNDS,
    peer: Annotated[bool, typer.Option("--peer", help="Also run transformers' generate, for up to 64 tokens.")] = False,
    device: Device = None,
    dtype: Dtype = "auto",
    quantize: Annotated[str | None, typer.Option(help="fp8, int8 or int4, for a plain model's layers.")] = None,
    cache_dtype: Annotated[str, typer.Option(help="auto (the model's) or fp8.")] = "auto",
) -> Run:
    place, results, batches = choose_device(device), [], batch or [1]
    settings = {"device": place, "dtype": dtype, "quantize": quantize, "cache_dtype": cache_dtype}
    options = [f"{quantize} weights"] * bool(quantize) + [f"{cache_dtype} cache"] * (cache_dtype != "auto")
    for name in progress(model or (["135m", "1b"] if place.type == "cuda" else ["135m"]), "Timing"):
        with folder_of(name) as source, load(name, source, max_batch=max(*batches, prefills), **settings) as llm:
            if max(prompt + tokens, prefill + 1) > llm.max_length:
                raise ValueError(f"this model has room for {llm.max_length:,} tokens; lower --tokens or --prefill")
            architecture = read_architecture(checkpoint := Checkpoint(source), quantize)
            for place_in_list, size in enumerate(batches):
                others: dict[str, Generate] = {}
                if peer:
                    others["transformers"] = _transformers(checkpoint, llm, size, prompt, tokens, name in SHAPES)
                if prefill and not place_in_list:
                    others["prefill"] = partial(_prefill, llm, prefills, prefill)
                result = _time(llm, architecture, others, batch=size, prompt=prompt, tokens=tokens, rounds=rounds)
                results.append(
                    result | {"model": ", ".join([name, *options]), "prefill": prefill, "prefills": prefills}
                )
    return new_run("decode", place) | {"models": results}


def tables(run: Run) -> Iterator[Table]:
    for result in run["models"]:
        rates, batch, flops = dict(result["tokens_per_second"]), result["batch"], result["flops_per_token"]
        if prefill := rates.pop("prefill", None):
            limit = roofline(run, 1, flops=flops / (2 if "fp8 weights" in result["model"] else 1))  # its cores' rate
            count = f"{result['prefills']} x " if result.get("prefills", 1) > 1 else ""
            row = Row(f"{result['model']}, {count}{result['prefill']:,} tokens", {OURS: prefill}, limit)
            yield Table("prefill", "Prefill", "tokens/s", [row])
        limit = roofline(run, batch, flops=batch * flops, bytes_moved=result["bytes_per_step"])
        step = {"Step, ms": number(1e3 * result["step_seconds"])} if "step_seconds" in result else {}
        row = Row(f"{result['model']}, {result['dtype']}, batch {batch}", scaled(rates), limit, step)
        if "greedy" in rates:
            yield Table("decode", "Decoding", "tokens/s", [row], ("greedy", "sampled"))
        else:
            yield Table("experts", "Decoding with experts", "tokens/s", [row], ("sampled",))


def _time(
    llm: LLM, model: Architecture, others: dict[str, Generate], *, batch: int, prompt: int, tokens: int, rounds: int
) -> dict[str, Any]:
    """Greedy decoding of random weights repeats a few tokens, which would keep to a few experts."""
    has_experts = any(isinstance(layer, Experts) for layer in model.layers)
    temperatures = {"sampled": 1} if has_experts else {"greedy": 0, "sampled": 1}
    requests, main = partial(generate, llm, batch=batch, prompt=prompt), next(iter(temperatures))
    contenders: dict[str, Generate] = {
        name: partial(requests, tokens=tokens, temperature=value) for name, value in temperatures.items()
    }
    contenders["first token"] = partial(requests, tokens=1, temperature=temperatures[main])
    rates = tokens_per_second(contenders | others, rounds)
    beyond_prompts = batch * (tokens / rates[main] - 1 / rates.pop("first token"))
    share, (bytes_per_step, flops_per_token) = None, _work(model, llm.dtype, batch)
    if llm.device.type == "cuda":
        share = rates[main] / batch * bytes_per_step / gpu_of(llm.device).bytes_per_second
    return {
        "device": machine.device_name(llm.device),
        "dtype": str(llm.dtype).removeprefix("torch."),
        "batch": batch,
        "prompt": prompt,
        "new_tokens": tokens,
        "bytes_per_step": bytes_per_step,
        "flops_per_token": flops_per_token,
        "tokens_per_second": rates,
        "step_seconds": beyond_prompts / (tokens - 1),
        "share_of_bandwidth": share,
    }


def _prefill(llm: LLM, batch: int, length: int) -> int:
    return length * generate(llm, batch=batch, tokens=1, temperature=0, prompt=length)


def tokens_per_second(contenders: dict[str, Generate], rounds: int = ROUNDS) -> dict[str, float]:
    def rate(name: str) -> float:
        start = time.perf_counter()
        return contenders[name]() / (time.perf_counter() - start)

    for warm_up in contenders.values():
        warm_up()
    return timing.medians(list(contenders), rate, rounds)


def generate(llm: LLM, *, batch: int, tokens: int, temperature: float, prompt: int = PROMPT_TOKENS) -> int:
    params = SamplingParams(max_tokens=tokens, temperature=temperature, ignore_eos=True)
    return sum(len(completion.token_ids) for completion in llm.generate(prompts(llm, batch, prompt), params))


def prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    """New each time, or they would be found in the prefix cache."""
    return [random.choices(range(llm._engine.vocabulary), k=length) for _ in range(count)]


def _transformers(checkpoint: Checkpoint, llm: LLM, batch: int, prompt: int, tokens: int, is_shape: bool) -> Generate:
    """Its `generate` as it comes: greedy, not compiled."""
    from transformers import AutoModelForCausalLM

    if is_shape:
        with llm.device:
            model = AutoModelForCausalLM.from_config(checkpoint.config, dtype=llm.dtype).eval()
    else:
        model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=llm.dtype).to(llm.device)
    options = {"max_new_tokens": min(tokens, PEER_TOKENS), "do_sample": False, "eos_token_id": None, "pad_token_id": 0}

    def run() -> int:
        ids = torch.tensor(prompts(llm, batch, prompt), device=llm.device)
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, prompt:].cpu().numel()

    return run


def _work(model: Architecture, dtype: torch.dtype, batch: int) -> tuple[int, int]:
    """The bytes of weights that a step reads, and the FLOPs of a token's projections short of the head."""
    table, lookups = model.vocab_size * model.hidden_size, int(not model.tied)
    parameters = replace(_as_read(model, 1), quantization=PLAIN).weight_bytes(dtype) // dtype.itemsize
    bytes_read = _as_read(model, batch).weight_bytes(dtype) - lookups * table * dtype.itemsize
    return bytes_read, 2 * (parameters - (1 + lookups) * table)


def _as_read(model: Architecture, tokens: int) -> Architecture:
    """With only as many experts as so many tokens take, if each chooses at random."""

    def fewer(layer: Experts) -> Experts:
        return replace(layer, experts=round(layer.experts * (1 - (1 - layer.top_k / layer.experts) ** tokens)))

    return replace(model, layers=tuple(fewer(layer) if isinstance(layer, Experts) else layer for layer in model.layers))


def load(model: str, source: str, **settings: Any) -> LLM:
    """Without speculation unless asked, since a random model's answers loop, and lookup would flatter them."""
    return LLM(source, weights="random" if model in SHAPES else "checkpoint", **{"speculate": False} | settings)


@contextmanager
def folder_of(model: str) -> Iterator[str]:
    """For a shape, a folder with only its config. A checkpoint's name is given back as it is."""
    if model not in SHAPES:
        yield model
        return
    config = {"dtype": "bfloat16", "max_position_embeddings": 8192}
    config["transformers_version"] = "5.0.0"  # without it, a large tokenizer is taken for Mistral's, with a warning
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | SHAPES[model]))
        yield folder
