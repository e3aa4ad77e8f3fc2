"""Tokens per second through `LLM.generate`, with prefill, sampling and host work included."""

import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tilewright.bench import machine
from tilewright.engine.llm import LLM
from tilewright.engine.request import SamplingParams
from tilewright.models.architecture import describe, read_config
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.weights import Weights
from tilewright.runtime import timing
from tilewright.runtime.device import gpu_of

Prompts = Callable[[], list[list[int]]]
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


def measure(
    model: str, *, device: str | None, dtype: str, tokens: int, peer: bool, batch: int = 1, prefill: int = 0
) -> dict[str, Any]:
    """`model` is a checkpoint, or one of `SHAPES` to run with random weights. `prefill` also times so long a prompt."""
    is_shape = model in SHAPES
    with (
        shape_folder(model) if is_shape else nullcontext(model) as source,
        LLM(source, device=device, dtype=dtype, weights="random" if is_shape else "checkpoint", max_batch=batch) as llm,
    ):
        if max(PROMPT_TOKENS + tokens, prefill + 1) > llm.max_length:
            raise ValueError(f"this model has room for {llm.max_length:,} tokens; lower --tokens or --prefill")
        checkpoint = Checkpoint(source)
        vocabulary = read_config(checkpoint).vocab_size

        def prompts(count: int, length: int) -> list[list[int]]:  # new each time, or they would be found in the cache
            return [random.choices(range(vocabulary), k=length) for _ in range(count)]

        short = partial(prompts, batch, PROMPT_TOKENS)
        contenders = {"greedy": _ours(llm, short, tokens, 0), "sampled": _ours(llm, short, tokens, 1)}
        if peer:
            contenders["transformers"] = _transformers(checkpoint, llm, short, min(tokens, PEER_TOKENS), is_shape)
        if prefill:
            one_token = _ours(llm, partial(prompts, 1, prefill), 1, 0)
            contenders["prefill"] = lambda: prefill * one_token()
        rates = _tokens_per_second(contenders, ROUNDS)
        share, (bytes_per_step, flops_per_token) = None, _work(checkpoint, llm.dtype)
        if llm.device.type == "cuda":
            share = rates["greedy"] / batch * bytes_per_step / gpu_of(llm.device).bytes_per_second
        return {
            "model": model,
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


def _tokens_per_second(contenders: dict[str, Callable[[], int]], rounds: int) -> dict[str, float]:
    def rate(name: str) -> float:
        start = time.perf_counter()
        return contenders[name]() / (time.perf_counter() - start)

    for warm_up in contenders.values():
        warm_up()
    return timing.medians(list(contenders), rate, rounds)


def _ours(llm: LLM, prompts: Prompts, tokens: int, temperature: float) -> Callable[[], int]:
    params = SamplingParams(max_tokens=tokens, temperature=temperature, ignore_eos=True)
    return lambda: sum(len(completion.token_ids) for completion in llm.generate(prompts(), params))


def _transformers(checkpoint: Checkpoint, llm: LLM, prompts: Prompts, tokens: int, is_shape: bool) -> Callable[[], int]:
    """Its `generate` as it comes: greedy, not compiled."""
    from transformers import AutoModelForCausalLM

    if is_shape:
        with llm.device:
            model = AutoModelForCausalLM.from_config(read_config(checkpoint), dtype=llm.dtype).eval()
    else:
        model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=llm.dtype).to(llm.device)
    options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}

    def run() -> int:
        ids = torch.tensor(prompts(), device=llm.device)
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, PROMPT_TOKENS:].cpu().numel()

    return run


def _work(checkpoint: Checkpoint, dtype: torch.dtype) -> tuple[int, int]:
    """The bytes of weights that a step reads, and the FLOPs of a token's projections short of the head."""
    weights = Weights(describe(read_config(checkpoint)), dtype, torch.device("meta"))
    read = weights.nbytes - (0 if weights.head is weights.embedding else weights.embedding.nbytes)
    return read, 2 * (read - weights.head.nbytes) // dtype.itemsize


@contextmanager
def shape_folder(shape: str) -> Iterator[str]:
    config = {"model_type": "llama", "dtype": "bfloat16", "max_position_embeddings": 8192}
    config["transformers_version"] = "5.0.0"  # without it, a large tokenizer is taken for Mistral's, with a warning
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | dict(zip(_FIELDS, SHAPES[shape], strict=True))))
        yield folder
