"""`bench decode`'s workloads through vLLM, whose figures join ours in the same tables."""

import json
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated, Any, Literal

import torch
import typer

from tilewright.bench import decode, vllm_kernels
from tilewright.bench.method import new_run
from tilewright.bench.table import Run, Suite, Table
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.families import read_architecture

NAME = "vLLM"
SUITE: Suite = {f"vLLM on {name}": options for name, options in decode.BESIDE_VLLM.items() if vllm_kernels.INSTALLED}


def measure(
    model: decode.Models = None,
    tokens: decode.Tokens = decode.TOKENS,
    prompt: decode.Prompt = decode.PROMPT_TOKENS,
    batch: decode.Batches = None,
    prefill: decode.Prefill = 0,
    prefills: decode.Prefills = 1,
    mixed: decode.Mixed = 0,
    rounds: decode.Rounds = decode.ROUNDS,
    quantize: Annotated[Literal["fp8"] | None, typer.Option(help="For a plain model's layers.")] = None,
    settings: Annotated[str, typer.Option(help="Further arguments of vllm.LLM, as a JSON object.")] = "{}",
) -> Run:
    run, arguments, results = new_run("vllm"), _arguments(settings), []
    if not vllm_kernels.INSTALLED:
        raise ValueError(
            "vLLM is not installed; `pip install vllm` brings the PyTorch that it needs, so use a new venv"
        )
    plan = decode.Plan(
        batches=batch or [1],
        prompt=prompt,
        tokens=tokens,
        prefill=prefill,
        prefills=prefills,
        mixed=mixed,
        rounds=rounds,
    )
    torch.cuda.empty_cache()  # it wants nearly the whole card
    for name in model or ["135m", "1b"]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # whose end frees the card
            results += process.submit(_results, name, plan, quantize, arguments).result()
    return run | {"models": results, "settings": arguments}


def tables(run: Run) -> Iterator[Table]:
    return decode.tables(run, NAME)


def _arguments(settings: str) -> dict[str, Any]:
    try:
        return {**json.loads(settings)}
    except (ValueError, TypeError):
        raise ValueError(f"--settings is {settings!r:.60}; it must be a JSON object") from None


def _results(name: str, plan: decode.Plan, quantize: str | None, arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """With its defaults, but for as large a batch as ours takes."""
    os.dup2(2, 1)  # it logs to standard output, where the tables go
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    import vllm
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    with decode.folder_of(name) as source:
        own: dict[str, Any] = {"max_num_seqs": plan.most_requests, "quantization": quantize}
        if name in decode.SHAPES:
            classes = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[decode.SHAPES[name]["model_type"]]]  # or it only embeds
            own |= {"load_format": "dummy", "skip_tokenizer_init": True, "hf_overrides": {"architectures": classes}}
        architecture = read_architecture(Checkpoint(source), quantize)
        plan.require_room(architecture.context_length)
        llm = vllm.LLM(source, **own | arguments)

        def answer(prompts: list[list[int]], answers: Sequence[int], temperature: float) -> int:
            params = [vllm.SamplingParams(max_tokens=n, temperature=temperature, ignore_eos=True) for n in answers]
            results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
            return sum(len(result.outputs[0].token_ids) for result in results)

        try:
            found = plan.results(answer, architecture, llm.model_config.dtype, name=NAME)
            return [result | {"model": decode.label(name, quantize)} for result in found]
        finally:
            llm.llm_engine.engine_core.shutdown()
