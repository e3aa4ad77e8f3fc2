"""`tilewright generate`."""

import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, TextIO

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
    template_kwargs: options.TemplateKwargs = None,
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

        def encode(entry: prompt_file.Entry) -> "Prompt":
            chat = {"template_kwargs": template_kwargs, **entry.chat}
            if entry.messages is not None or (isinstance(entry.prompt, str) and not raw):
                messages = [{"role": "user", "content": entry.prompt}] if entry.messages is None else entry.messages
                return llm.encode_chat(messages, **chat, limit=llm.max_length)
            if unused := [name for name, value in chat.items() if value is not None]:
                raise ValueError(f"{unused[0]} is for a chat, and this prompt is raw")
            return entry.prompt

        if prompt is None or params.n > 1:
            _answer_all(llm, entries, encode)
        else:
            _stream(llm, encode(entries[0]), params)


class Printer:
    """Prints a reply as it comes: its thought on standard error, and its text on standard output."""

    def __init__(self) -> None:
        self.started: float | None = None
        self._is_thinking = False

    def thought(self, piece: str) -> None:
        self._is_thinking = True
        self._print(piece, sys.stderr)

    def text(self, piece: str) -> None:
        if self._is_thinking:
            self._is_thinking = False
            self._print("\n\n", sys.stderr)
        self._print(piece, sys.stdout)

    def _print(self, piece: str, file: TextIO) -> None:
        """A terminal would obey the control characters in a model's text. A pipe or a file gets it exactly."""
        self.started = self.started or time.perf_counter()
        print(visible(piece) if file.isatty() else piece, end="", file=file, flush=True)


def _stream(llm: "LLM", prompt: "Prompt", params: SamplingParams) -> None:
    printer = Printer()
    stream, start = llm.stream(prompt, params, on_thought=printer.thought), time.perf_counter()
    for piece in stream:
        printer.text(piece)
    end, first = time.perf_counter(), printer.started
    printer.text("\n")
    assert stream.completion is not None
    tokens, first = len(stream.completion.token_ids), first or end
    rate = f", then {(tokens - 1) / (end - first):,.1f} tokens/s" if tokens > 1 and end > first else ""
    drafts = _acceptance(stream.completion.accepted_tokens, stream.completion.drafted_tokens)
    cut_short = "; cut off at the length limit" if stream.completion.finish_reason == "length" else ""
    note(f"{tokens} tokens on {llm.device}: the first text after {first - start:.2f} s{rate}{drafts}{cut_short}")


def _acceptance(accepted: int, drafted: int) -> str:
    return f"; {accepted:,} of {drafted:,} drafted tokens accepted ({accepted / drafted:.0%})" if drafted else ""


def _answer_all(llm: "LLM", entries: list[prompt_file.Entry], encode: Callable[[prompt_file.Entry], "Prompt"]) -> None:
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
    drafts = _acceptance(llm._loop.scheduler.accepted_tokens, llm._loop.scheduler.drafted_tokens)
    note(f"{answered:,} prompts answered on {llm.device}: {tokens:,} tokens, {rate:,.1f} tokens/s{drafts}")
    if failed:
        raise ValueError(f"{len(failed):,} failed, such as line {failed[0]['line']}: {failed[0]['error']}")


def _records(
    llm: "LLM", entries: list[prompt_file.Entry], encode: Callable[[prompt_file.Entry], "Prompt"]
) -> Iterator[dict[str, Any]]:
    ready: list[prompt_file.Entry] = []
    for entry in entries:
        try:
            if entry.error is not None:
                raise entry.error
            ready.append(entry._replace(prompt=encode(entry)))
        except (ValueError, TypeError) as error:
            yield {**entry.label, "error": str(error)}
    for index, result in llm.as_completed([entry.prompt for entry in ready], [entry.params for entry in ready]):
        entry = ready[index]
        yield entry.label | ({"error": str(result)} if isinstance(result, Exception) else _answer(result, entry.params))


def _answer(result: Completion, params: SamplingParams) -> dict[str, Any]:
    answer: dict[str, Any] = {"index": result.index} if params.n > 1 else {}
    answer |= {"text": result.text, "finish_reason": result.finish_reason, "new_tokens": len(result.token_ids)}
    answer |= {"reasoning": result.reasoning} if result.reasoning else {}
    answer |= {"tool_calls": [call.as_json() for call in result.tool_calls]} if result.tool_calls else {}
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
