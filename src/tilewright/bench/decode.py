"""Tokens per second through `LLM.generate` at batch 1, with prefill, sampling and host work included."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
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

PROMPT = list(range(10, 42))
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


def measure(model: str, *, device: str | None, dtype: str, tokens: int, peer: bool, rounds: int = 3) -> dict[str, Any]:
    """`model` is a checkpoint, or one of `SHAPES` to run with random weights."""
    random = model in SHAPES
    with (
        _shape_folder(model) if random else nullcontext(model) as source,
        LLM(source, device=device, dtype=dtype, weights="random" if random else "checkpoint") as llm,
    ):
        if len(PROMPT) + tokens > llm.max_length:
            raise ValueError(f"tokens is {tokens:,}; this model has room for {llm.max_length - len(PROMPT):,}")
        checkpoint = Checkpoint(source)
        contenders = {"greedy": _ours(llm, tokens, temperature=0), "sampled": _ours(llm, tokens, temperature=1)}
        if peer:
            contenders["transformers"] = _transformers(checkpoint, llm, tokens, random)
        rates = _tokens_per_second(contenders, rounds)
        share = None
        if llm.device.type == "cuda":
            share = rates["greedy"] * _bytes_per_token(checkpoint, llm.dtype) / gpu_of(llm.device).bytes_per_second
        return {
            "model": model,
            "device": machine.device_name(llm.device),
            "dtype": str(llm.dtype).removeprefix("torch."),
            "new_tokens": tokens,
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


def _ours(llm: LLM, tokens: int, temperature: float) -> Callable[[], int]:
    params = SamplingParams(max_tokens=tokens, temperature=temperature, ignore_eos=True)
    return lambda: len(llm.generate([PROMPT], params)[0].token_ids)


def _transformers(checkpoint: Checkpoint, llm: LLM, tokens: int, random: bool) -> Callable[[], int]:
    """Its `generate` as it comes: greedy, not compiled."""
    from transformers import AutoModelForCausalLM

    if random:
        with llm.device:
            model = AutoModelForCausalLM.from_config(read_config(checkpoint), dtype=llm.dtype).eval()
    else:
        model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=llm.dtype).to(llm.device)
    prompt = torch.tensor([PROMPT], device=llm.device)
    options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return lambda: len(
        model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, len(PROMPT) :].cpu()
    )


def _bytes_per_token(checkpoint: Checkpoint, dtype: torch.dtype) -> int:
    """Every weight is read once, but for the embedding of a model that has a head of its own."""
    weights = Weights(describe(read_config(checkpoint)), dtype, torch.device("meta"))
    return weights.nbytes - (0 if weights.head is weights.embedding else weights.embedding.nbytes)


@contextmanager
def _shape_folder(shape: str) -> Iterator[str]:
    config = {"model_type": "llama", "dtype": "bfloat16", "max_position_embeddings": 8192}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | dict(zip(_FIELDS, SHAPES[shape], strict=True))))
        yield folder
