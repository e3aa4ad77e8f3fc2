import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from tilewright.cli import options
from tilewright.cli.output import note

HELP = "Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves."


def chat(
    model: options.Model = options.DEFAULT_MODEL,
    system: Annotated[str | None, typer.Option(help="Instructions that open the conversation.")] = None,
    max_tokens: options.MaxTokens = 1024,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = 0,
    top_p: options.TopP = 1.0,
    min_p: options.MinP = 0.0,
    seed: options.Seed = None,
    device: options.Device = None,
    dtype: options.Dtype = "auto",
    max_length: options.MaxLength = None,
    tensor_parallel: options.TensorParallel = 1,
) -> None:
    """Talk with a model, a message a line."""
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    params = options.sampling_params(max_tokens=max_tokens, seed=seed, **filters)
    from tilewright.engine.llm import LLM

    with LLM(
        model, device=device, dtype=dtype, max_length=max_length, max_batch=1, tensor_parallel=tensor_parallel
    ) as llm:
        if not llm.has_chat_template:
            raise ValueError(f"{model} has no chat template; `tilewright generate` can continue a prompt with it")
        note(HELP)
        opening = [] if system is None else [{"role": "system", "content": system}]
        messages = opening
        for line in _lines():
            if line.strip() == "/clear":
                messages = opening
                continue
            if re.fullmatch(r"/[a-z?]+", line.strip()):
                note(HELP)
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                stream = llm.stream(llm.encode_chat(asked), params)
            except ValueError as error:  # the conversation stands as it was
                note(f"error: {error}; /clear starts afresh")
                continue
            pieces = []
            with contextlib.suppress(KeyboardInterrupt), contextlib.closing(stream):
                for piece in stream:
                    pieces.append(piece)
                    print(piece, end="", flush=True)
            print(flush=True)
            if stream.completion and stream.completion.finish_reason == "length":
                note("(cut off at the length limit)")
            messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _lines() -> Iterator[str]:
    at_a_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_a_terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` its line editing)
    while True:
        try:
            line = input("> " if at_a_terminal else "")
        except EOFError:
            return
        except KeyboardInterrupt:
            if not at_a_terminal:
                raise
            print()  # drops the line, as a shell does
            continue
        if line.strip() == "/exit":
            return
        if line.strip():
            yield line
