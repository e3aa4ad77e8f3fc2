import time
from typing import Annotated

import typer

from tilewright.cli.output import note
from tilewright.engine.request import SamplingParams

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.  [default: the GPU, if there is one]")]
Dtype = Annotated[str, typer.Option(help="auto (the checkpoint's), bfloat16, float16 or float32.")]


def generate(
    prompt: Annotated[str, typer.Argument(help="What to ask or, with --raw, to continue.")],
    model: Annotated[str, typer.Option(help="A Hugging Face name or a folder.")] = DEFAULT_MODEL,
    max_tokens: Annotated[int, typer.Option(help="The most new tokens.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token each time.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="Sample among this many tokens; 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that add up to this.")] = 1.0,
    min_p: Annotated[float, typer.Option(help="Drop tokens less likely than this share of the likeliest.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text; may be repeated.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")] = False,
    device: Device = None,
    dtype: Dtype = "auto",
    max_length: Annotated[int | None, typer.Option(help="The most tokens of prompt and answer together.")] = None,
) -> None:
    """Stream a model's answer to a prompt."""
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        stop=stop or (),
    )
    if not prompt:
        raise ValueError("the prompt is empty")
    if temperature == 0 and (top_k or top_p < 1 or min_p or seed is not None):
        note("At temperature 0 nothing is sampled: set --temperature for --top-k, --top-p, --min-p and --seed to act.")
    from tilewright.engine.llm import LLM
    from tilewright.engine.tokenizer import NoChatTemplateError

    with LLM(model, device=device, dtype=dtype, max_length=max_length) as llm:
        try:
            stream = llm.stream(prompt if raw else llm.encode_chat([{"role": "user", "content": prompt}]), params)
        except NoChatTemplateError as error:
            note(f"{error}, so the prompt is continued as with --raw")
            stream = llm.stream(prompt, params)

        start, first = time.perf_counter(), None
        for piece in stream:
            first = first or time.perf_counter()
            print(piece, end="", flush=True)
        end = time.perf_counter()
        print(flush=True)
        assert stream.completion is not None
        tokens, first = len(stream.completion.token_ids), first or end
        rate = f", then {(tokens - 1) / (end - first):,.1f} tokens/s" if tokens > 1 and end > first else ""
        cut_short = "; cut off at the length limit" if stream.completion.finish_reason == "length" else ""
        note(f"{tokens} tokens on {llm.device}: the first text after {first - start:.2f} s{rate}{cut_short}")
