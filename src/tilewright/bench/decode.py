"""Tokens per second through `LLM.generate`, with prefill, sampling and host work included."""

import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tilewright.bench.method import new_run
from tilewright.bench.table import OURS, Row, Run, Suite, Table, roofline, scaled
from tilewright.bench.workloads import MIXED_LENGTHS, Engine, Workload, median_seconds
from tilewright.engine.llm import LLM
from tilewright.engine.params import SamplingParams
from tilewright.engine.placement import choose_device
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.decoder import Architecture
from tilewright.models.experts import Experts
from tilewright.models.families import read_architecture
from tilewright.models.quantization import PLAIN
from tilewright.runtime import timing
from tilewright.runtime.terminal import progress

SHORT = {"prompt": 128, "rounds": 1}  # a run of 256 steps varies by less than 1%
PREFILLED = SHORT | {"prefill": 2048, "prefills": 8}
SERVED = PREFILLED | {"batch": [1, 8, 64, 256], "mixed": 256}
BESIDE_VLLM: Suite = {
    "1b": {"model": ["1b"], **SERVED},
    "8b": {"model": ["8b"], **SERVED},
    "8b in fp8": {"model": ["8b"], "quantize": "fp8", "batch": [1, 8, 64], **PREFILLED},
}
SUITE: Suite = {
    "decoding 135m": {"model": ["135m"], "peer": True, **SHORT},
    **{f"decoding {name}": options for name, options in BESIDE_VLLM.items()},
    "decoding 8b in int4": {"model": ["8b"], "quantize": "int4", **PREFILLED},
    "decoding qwen3-30b-a3b": {"model": ["qwen3-30b-a3b"], "batch": [1, 8, 64], **PREFILLED},
    "decoding gpt-oss-20b": {"model": ["gpt-oss-20b"], "batch": [1, 8], **PREFILLED},
    "decoding qwen3.5-9b": {"model": ["qwen3.5-9b"], **PREFILLED},
}
PROMPT_TOKENS, TOKENS, ROUNDS = 32, 256, 3
PEER_TOKENS = 64  # at most; its rate hardly depends on them, and it is slow


def shape(
    hidden: int, inner: int, layers: int, heads: int, kv_heads: int, vocabulary: int, **more: Any
) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return {"model_type": "llama", "num_attention_heads": heads, "num_key_value_heads": kv_heads} | sizes | more


_QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_OSS_EXPERTS = {
    "max_position_embeddings": 131072,
    "num_local_experts": 32,
    "quantization_config": {"quant_method": "mxfp4"},
}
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
Tokens = Annotated[int, typer.Option(min=2, help="New tokens of each request.")]
Prompt = Annotated[int, typer.Option(min=1, help="Tokens of each request's prompt.")]
Batches = Annotated[list[int] | None, typer.Option(min=1, help="Requests at once. May repeat.  [default: 1]")]
Prefill = Annotated[int, typer.Option(min=0, help="Also time the prefill of prompts of this many tokens.")]
Prefills = Annotated[int, typer.Option(min=1, help="Of so many such prompts at once.")]
Mixed = Annotated[
    int, typer.Option(min=0, help="Also time so many requests at once, with prompts and answers of 100 to 1,024.")
]
Rounds = Annotated[int, typer.Option(min=1, help="Timed runs of each, whose median counts.")]
Generate = Callable[[], int]  # gives the count of tokens that it got through


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a model is timed on, once it is loaded."""

    batches: list[int]
    prompt: int
    tokens: int
    prefill: int
    prefills: int
    mixed: int
    rounds: int

    @property
    def most_requests(self) -> int:
        return max(*self.batches, self.prefills, self.mixed)

    def require_room(self, max_length: int) -> None:
        if max(self.prompt + self.tokens, self.prefill + 1, 2 * MIXED_LENGTHS[1] * bool(self.mixed)) > max_length:
            raise ValueError(f"this model has room for {max_length:,} tokens; lower --tokens, --prefill or --mixed")

    def results(
        self, engine: Engine, model: Architecture, dtype: torch.dtype, *, name: str = "", peer: Engine | None = None
    ) -> Iterator[dict[str, Any]]:
        """One for each batch. The first also has what is timed only once. `name` is that of another engine than ours.

        Greedy decoding of random weights repeats a few tokens, which would keep to a few experts.
        """
        temperature = int(any(isinstance(layer, Experts) for layer in model.layers))
        main = name or ("sampled" if temperature else "greedy")
        for place, batch in enumerate(self.batches):
            alike = partial(Workload.alike, batch, self.prompt)
            loads = {main: alike(self.tokens, temperature), "first token": alike(1, temperature)}
            if place == 0 and not name:
                loads["sampled"] = alike(self.tokens, 1)
            if peer:
                loads["transformers"] = alike(min(self.tokens, PEER_TOKENS), 0)
            if place == 0 and self.prefill:
                loads["prefill"] = Workload.alike(self.prefills, self.prefill, 1, 0)
            if place == 0 and self.mixed:
                loads["mixed"] = Workload.mixed(self.mixed, temperature)
            trials = {key: (peer if peer and key == "transformers" else engine, load) for key, load in loads.items()}
            seconds = median_seconds(trials, model.vocab_size, self.rounds)
            beyond_prompts = seconds[main] - seconds.pop("first token")
            counts = {key: sum(load.prompts if key == "prefill" else load.answers) for key, load in loads.items()}
            bytes_per_step, flops_per_token = _work(model, dtype, batch)
            yield {
                "dtype": str(dtype).removeprefix("torch."),
                "batch": batch,
                "prompt": self.prompt,
                "new_tokens": self.tokens,
                "prefill": self.prefill,
                "prefills": self.prefills,
                "mixed": self.mixed,
                "has_experts": bool(temperature),
                "bytes_per_step": bytes_per_step,
                "flops_per_token": flops_per_token,
                "tokens_per_second": {key: counts[key] / taken for key, taken in seconds.items()},
                "step_seconds": beyond_prompts / (self.tokens - 1),
            }


def measure(
    model: Models = None,
    tokens: Tokens = TOKENS,
    prompt: Prompt = PROMPT_TOKENS,
    batch: Batches = None,
    prefill: Prefill = 0,
    prefills: Prefills = 1,
    mixed: Mixed = 0,
    rounds: Rounds = ROUNDS,
    peer: Annotated[bool, typer.Option("--peer", help="Also run transformers' generate, for up to 64 tokens.")] = False,
    device: Device = None,
    dtype: Dtype = "auto",
    quantize: Annotated[str | None, typer.Option(help="fp8, int8 or int4, for a plain model's layers.")] = None,
    cache_dtype: Annotated[str, typer.Option(help="auto (the model's) or fp8.")] = "auto",
) -> Run:
    place, results = choose_device(device), []
    plan = Plan(
        batches=batch or [1],
        prompt=prompt,
        tokens=tokens,
        prefill=prefill,
        prefills=prefills,
        mixed=mixed,
        rounds=rounds,
    )
    settings = {"device": place, "dtype": dtype, "quantize": quantize, "cache_dtype": cache_dtype}
    for name in progress(model or (["135m", "1b"] if place.type == "cuda" else ["135m"]), "Timing"):
        with folder_of(name) as source, load(name, source, max_batch=plan.most_requests, **settings) as llm:
            plan.require_room(llm.max_length)
            architecture = read_architecture(checkpoint := Checkpoint(source), quantize)
            eager = _transformers(checkpoint, llm, name in SHAPES) if peer else None
            found = plan.results(partial(_answer, llm), architecture, llm.dtype, peer=eager)
            results += [result | {"model": label(name, quantize, cache_dtype)} for result in found]
    return new_run("decode", place) | {"models": results}


def label(model: str, quantize: str | None, cache_dtype: str = "auto") -> str:
    return model + f", {quantize} weights" * bool(quantize) + f", {cache_dtype} cache" * (cache_dtype != "auto")


def tables(run: Run, engine: str = OURS) -> Iterator[Table]:
    for result in run["models"]:
        rates, batch, flops = dict(result["tokens_per_second"]), result["batch"], result["flops_per_token"]
        if prefill := rates.pop("prefill", None):
            limit = roofline(run, 1, flops=flops / (2 if "fp8 weights" in result["model"] else 1))  # its cores' rate
            count = f"{result['prefills']} x " if result.get("prefills", 1) > 1 else ""
            row = Row(f"{result['model']}, {count}{result['prefill']:,} tokens", {engine: prefill}, limit)
            yield Table("prefill", "Prefill", "tokens/s", [row])
        if mixed := rates.pop("mixed", None):
            row = Row(f"{result['model']}, {result['mixed']:,} requests", {engine: mixed})
            yield Table("mixed", "Requests of mixed lengths", "output tokens/s", [row])
        limit = roofline(run, batch, flops=batch * flops, bytes_moved=result["bytes_per_step"])
        row = Row(f"{result['model']}, {result['dtype']}, batch {batch}", scaled(rates), limit)
        if result.get("has_experts"):
            yield Table("experts", "Decoding with experts", "tokens/s", [row], ("sampled",))
        else:
            yield Table("decode", "Decoding", "tokens/s", [row], ("greedy", "sampled"))
        if step := result.get("step_seconds"):
            yield Table("step", "A step", "ms", [Row(row.case, {engine: 1e3 * step}, limit and 1e3 * batch / limit)])


def _answer(llm: LLM, prompts: list[list[int]], answers: Sequence[int], temperature: float) -> int:
    params = [SamplingParams(max_tokens=length, temperature=temperature, ignore_eos=True) for length in answers]
    return sum(len(completion.token_ids) for completion in llm.generate(prompts, params))


def tokens_per_second(contenders: dict[str, Generate], rounds: int = ROUNDS) -> dict[str, float]:
    def rate(name: str) -> float:
        start = time.perf_counter()
        return contenders[name]() / (time.perf_counter() - start)

    for warm_up in contenders.values():
        warm_up()
    return timing.medians(list(contenders), rate, rounds)


def generate(llm: LLM, *, batch: int, tokens: int, temperature: float, prompt: int = PROMPT_TOKENS) -> int:
    return _answer(llm, prompts(llm, batch, prompt), [tokens] * batch, temperature)


def prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    """New each time, or they would be found in the prefix cache."""
    return [random.choices(range(llm._engine.vocabulary), k=length) for _ in range(count)]


def _transformers(checkpoint: Checkpoint, llm: LLM, is_shape: bool) -> Engine:
    """Its `generate` as it comes: greedy, not compiled."""
    from transformers import AutoModelForCausalLM

    if is_shape:
        with llm.device:
            model = AutoModelForCausalLM.from_config(checkpoint.config, dtype=llm.dtype).eval()
    else:
        model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=llm.dtype).to(llm.device)

    def run(prompts: list[list[int]], answers: Sequence[int], temperature: float) -> int:
        ids = torch.tensor(prompts, device=llm.device)
        options = {"max_new_tokens": answers[0], "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, ids.shape[1] :].cpu().numel()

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
    settings.setdefault("speculate", False)
    return LLM(source, weights="random" if model in SHAPES else "checkpoint", **settings)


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
