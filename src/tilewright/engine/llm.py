"""`LLM`: the engine for a program that waits for its answers."""

import contextlib
import inspect
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Self, cast

from tilewright.engine.chat_template import Messages
from tilewright.engine.core import Engine, NamedTensors, Prompt
from tilewright.engine.params import SamplingParams
from tilewright.engine.request import Caller, Completion, Job
from tilewright.engine.settings import Option, Settings
from tilewright.engine.text import Reader, Stream
from tilewright.engine.tools import Json

Params = SamplingParams | Sequence[SamplingParams] | None
Arguments = ParamSpec("Arguments")


def _arguments_of(
    settings: Callable[Arguments, Settings],
) -> Callable[[Callable[..., None]], Callable[Concatenate["LLM", Arguments], None]]:
    """Shows them to editors, type checkers and `help`."""

    def decorate(init: Any) -> Any:
        init.__signature__ = inspect.signature(vars(settings)["__init__"])
        return init

    return decorate


class LLM:
    """A checkpoint, by Hugging Face name or folder, on tilewright's kernels. All its open requests run as one batch.

    `max_length` bounds a prompt plus its completion, and `cache_tokens` all running requests together. A step takes a
    token from each of up to `max_batch` requests, and up to `prefill_chunk` tokens of prompts.
    `weights="random"` needs only config.json, for benchmarks. `tensor_parallel` splits the model over so many
    processes, each with a GPU of its own from `device` on.
    """

    @_arguments_of(Settings)
    def __init__(self, model: Any, **options: Any) -> None:
        self._engine = engine = Engine(Settings(model, **options))
        self._loop, self._tokenizer = engine.loop, engine.tokenizer
        self.device, self.dtype = engine.device, engine.dtype
        self.max_length, self.cache_tokens = engine.max_length, engine.cache_tokens
        self.sampling_defaults = dict(engine.sampling_defaults)
        self.has_chat_template = engine.tokenizer.has_chat_template

    def generate(self, prompts: str | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """The `n` completions of each prompt, in order. Each prompt is text or a list of token ids."""
        jobs: list[Job] = []
        caller = Caller()
        for index, (prompt, its_params) in enumerate(_paired(prompts, params)):  # all are checked before any runs
            try:
                jobs += self._engine.jobs(prompt, its_params, caller)
            except (ValueError, TypeError) as error:
                error.add_note(f"This is the prompt at index {index}.")
                raise
        # An answer that is long and starts late would end alone.
        longest_first = sorted(enumerate(jobs), key=lambda each: -each[1].params.max_tokens)
        with contextlib.closing(self._run(iter(longest_first))) as results:
            completions = {index: _or_raise(result) for index, result in results}
        return [completions[index] for index in range(len(jobs))]

    def as_completed(
        self, prompts: str | Sequence[Prompt], params: Params = None
    ) -> Generator[tuple[int, Completion | Exception], None, None]:
        """Each completion as it finishes, after its prompt's index. A request that fails gives its error instead."""
        caller, requests = Caller(), _paired(prompts, params)

        def jobs_or_errors() -> Iterator[tuple[int, Job | Exception]]:
            for index, (prompt, its_params) in enumerate(requests):
                try:
                    jobs = self._engine.jobs(prompt, its_params, caller)
                except (ValueError, TypeError) as error:
                    yield index, error
                else:
                    yield from ((index, job) for job in jobs)

        return self._run(jobs_or_errors())

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json = "auto",
        template_kwargs: Json | None = None,
        *,
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
    ) -> Any:
        """The assistant's `Completion` after messages like `[{"role": "user", "content": "Hello"}]`.

        A list of conversations gives a list, and so does an `n` over 1.
        """
        is_list = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        switches = {"parallel_tool_calls": parallel_tool_calls, "continue_final_message": continue_final_message}
        prompts = [
            self.encode_chat(conversation, tools, tool_choice, template_kwargs, limit=self.max_length, **switches)
            for conversation in cast(Sequence[Messages], messages if is_list else [messages])
        ]
        completions = self.generate(prompts, params)
        return completions if is_list or len(completions) > 1 else completions[0]

    def encode_chat(
        self,
        messages: Messages,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json = "auto",
        template_kwargs: Json | None = None,
        *,
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
        limit: int | None = None,
    ) -> list[int]:
        """The prompt that `chat` makes. The list knows how its reply is read, and a copy is a raw prompt.

        Text far over `limit` tokens is refused early.
        """
        parallel_tool_calls = Option(bool).checked("parallel_tool_calls", parallel_tool_calls)
        if Option(bool).checked("continue_final_message", continue_final_message):
            template_kwargs = {**(template_kwargs or {}), "continue_final_message": True}
        return self._tokenizer.encode_chat(
            messages, tools, tool_choice, template_kwargs, parallel_tool_calls=parallel_tool_calls, limit=limit
        )

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, on_thought: Callable[[str], None] | None = None
    ) -> Stream:
        """Pieces that join to `generate`'s text. Those of a chat's thought go to `on_thought`."""
        return Stream(self._pieces(self._engine.job(prompt, params), on_thought))

    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Overwrites weights, by their names in the checkpoint, and empties the prefix cache.

        A wrong name or shape changes nothing. Requests that are open go on with the new weights.
        """
        self._engine.update_weights(named_tensors)

    def close(self) -> None:
        """Frees the weights and the cache and ends the other ranks, as dropping the last reference does."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pieces(self, job: Job, on_thought: Callable[[str], None] | None) -> Generator[str, None, Completion]:
        reader = Reader(job, self._tokenizer)
        try:
            self._loop.submit(job)
            while reader.result is None:
                self._loop.run_until(reader.has_news)
                thoughts, piece = len(reader.thoughts), reader.read()
                if on_thought and len(reader.thoughts) > thoughts:
                    on_thought("".join(reader.thoughts[thoughts:]))
                if piece:
                    yield piece
        finally:
            self._loop.cancel([job])
        return _or_raise(reader.result)

    def _run(
        self, waiting: Iterator[tuple[int, Job | Exception]]
    ) -> Generator[tuple[int, Completion | Exception], None, None]:
        """Submits only enough to keep the batch full, so that a step costs the same however many are to come."""
        readers: dict[Reader, int] = {}
        try:
            while True:
                for index, job in waiting if len(readers) < 2 * self._engine.max_batch else ():
                    if isinstance(job, Exception):
                        yield index, job
                        continue
                    readers[Reader(job, self._tokenizer)] = index
                    self._loop.submit(job)
                    if len(readers) == 2 * self._engine.max_batch:
                        break
                if not readers:
                    return
                self._loop.run_until(lambda: any(map(Reader.is_due, readers)))
                yield from _finished(readers)
        finally:
            self._loop.cancel(reader.job for reader in readers)


def _finished(readers: dict[Reader, int]) -> Iterator[tuple[int, Completion | Exception]]:
    """Reads all that is due, and takes out the readers that come to their end."""
    for reader in list(filter(Reader.is_due, readers)):
        reader.read_all()
        if (result := reader.result) is not None:
            yield readers.pop(reader), result


def _paired(prompts: str | Sequence[Prompt], params: Params) -> list[tuple[Prompt, SamplingParams | None]]:
    if isinstance(prompts, Mapping):
        raise TypeError("prompts must be a string or a list, not a dict; `chat` takes a list of messages")
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    each = params if isinstance(params, Sequence) else [params] * len(prompts)
    if len(each) != len(prompts):
        raise ValueError(f"params has {len(each)} entries; give one, or one for each of {len(prompts)} prompts")
    return list(zip(prompts, each, strict=True))


def _or_raise(result: Completion | Exception) -> Completion:
    if isinstance(result, Exception):
        raise result
    return result
