"""`tilewright generate`."""

import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilewright.cli import options, prompt_file
from tilewright.cli.output import note
from tilewright.engine.params import SamplingParams
from tilewright.engine.request import Completion
from tilewright.engine.settings import Settings
from tilewright.runtime.terminal import progress, visible

if TYPE_CHECKING:
    from tilewright.engine.core import Prompt
    from tilewright.engine.llm import LLM

Prompts = typer.Option(metavar="FILE", help="A prompt a line, or JSON Lines; - is standard input. Prints JSON Lines.")
# JSON lets these stand, but terminals obey the first, some readers end a line at the next, and UTF-8 lacks the last.
_TO_ESCAPE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@options.with_settings()
@options.with_params(temperature=0.0)
def generate(
    prompt: Annotated[str | None, typer.Argument(help="What to ask or, with --raw, to continue.")] = None,
    prompts: Annotated[str | None, Prompts] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")] = False,
    *,
    params: SamplingParams,
    settings: Settings,
) -> None:
    """Stream a model's answer to a prompt, or answer a file of them as one batch."""
    if (prompt is None) == (prompts is None):
        raise ValueError("give either a prompt or --prompts FILE")
    if prompt == "":
        raise ValueError("the prompt is empty")
    options.note_if_greedy(params)
    entries = [prompt_file.Entry({"line": 1}, params, prompt)] if prompts is None else prompt_file.read(prompts, params)
    from tilewright.engine.llm import LLM

    with LLM(**vars(settings)) as llm:
        if not raw and not llm.has_chat_template:
            note(f"{settings.model} has no chat template, so prompts are continued as with --raw")
            raw = True

        def encode(text: "Prompt") -> "Prompt":
            if raw or not isinstance(text, str):
                return text
            return llm.encode_chat([{"role": "user", "content": text}], limit=llm.max_length)

        if prompt is None or params.n > 1:
            _answer_all(llm, entries, encode)
        else:
            _stream(llm, encode(prompt), params)


def print_piece(text: str) -> None:
    """A terminal would obey the control characters in a model's text. A pipe or a file gets it exactly."""
    print(visible(text) if sys.stdout.isatty() else text, end="", flush=True)


def _stream(llm: "LLM", prompt: "Prompt", params: SamplingParams) -> None:
    stream = llm.stream(prompt, params)
    start, first = time.perf_counter(), None
    for piece in stream:
        first = first or time.perf_counter()
        print_piece(piece)
    end = time.perf_counter()
    print(flush=True)
    assert stream.completion is not None
    tokens, first = len(stream.completion.token_ids), first or end
    rate = f", then {(tokens - 1) / (end - first):,.1f} tokens/s" if tokens > 1 and end > first else ""
    cut_short = "; cut off at the length limit" if stream.completion.finish_reason == "length" else ""
    note(f"{tokens} tokens on {llm.device}: the first text after {first - start:.2f} s{rate}{cut_short}")


def _answer_all(llm: "LLM", entries: list[prompt_file.Entry], encode: Callable[["Prompt"], "Prompt"]) -> None:
    out = None if sys.stdout.isatty() else sys.stdout  # the bar takes over `sys.stdout`, to print above itself
    is_utf_8 = (sys.stdout.encoding or "utf-8").lower() == "utf-8"
    start, tokens, failed = time.perf_counter(), 0, []
    for record in progress(_records(llm, entries, encode), "Generating", sum(entry.params.n for entry in entries)):
        line = json.dumps(record, ensure_ascii=not is_utf_8, allow_nan=False)
        print(_TO_ESCAPE.sub(lambda found: f"\\u{ord(found[0]):04x}", line), file=out, flush=True)
        tokens += record.get("new_tokens", 0)
        if "error" in record:
            failed.append(record)
    rate, answered = tokens / (time.perf_counter() - start), len(entries) - len({record["line"] for record in failed})
    note(f"{answered:,} prompts answered on {llm.device}: {tokens:,} tokens, {rate:,.1f} tokens/s")
    if failed:
        raise ValueError(f"{len(failed):,} failed, such as line {failed[0]['line']}: {failed[0]['error']}")


def _records(
    llm: "LLM", entries: list[prompt_file.Entry], encode: Callable[["Prompt"], "Prompt"]
) -> Iterator[dict[str, Any]]:
    ready: list[prompt_file.Entry] = []
    for entry in entries:
        try:
            if entry.error is not None:
                raise entry.error
            if entry.messages is None:
                ready.append(entry._replace(prompt=encode(entry.prompt)))
            else:
                ready.append(entry._replace(prompt=llm.encode_chat(entry.messages, limit=llm.max_length)))
        except (ValueError, TypeError) as error:
            yield {**entry.label, "error": str(error)}
    for index, result in llm.as_completed([entry.prompt for entry in ready], [entry.params for entry in ready]):
        entry = ready[index]
        yield entry.label | ({"error": str(result)} if isinstance(result, Exception) else _answer(result, entry.params))


def _answer(result: Completion, params: SamplingParams) -> dict[str, Any]:
    answer: dict[str, Any] = {"index": result.index} if params.n > 1 else {}
    answer |= {"text": result.text, "finish_reason": result.finish_reason, "new_tokens": len(result.token_ids)}
    if result.logprobs is not None:
        answer |= {"token_ids": result.token_ids, "logprobs": result.logprobs}
    if result.prompt_logprobs is not None:
        answer["prompt_logprobs"] = result.prompt_logprobs
    for name in ("top_logprobs", "prompt_top_logprobs"):
        if (places := getattr(result, name)) is not None:
            answer[name] = [likeliest and _possible(likeliest) for likeliest in places]
    return answer


def _possible(likeliest: dict[int, float]) -> dict[int, float]:
    """JSON has no -Infinity."""
    return {token: score for token, score in likeliest.items() if math.isfinite(score)}
