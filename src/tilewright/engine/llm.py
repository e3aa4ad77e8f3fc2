import contextlib
import itertools
import numbers
import operator
import os
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import torch

from tilewright.engine import placement
from tilewright.engine.block_pool import PAGE_SIZE
from tilewright.engine.job import Job
from tilewright.engine.loop import Loop
from tilewright.engine.reader import Reader, Stream
from tilewright.engine.request import Completion, SamplingParams, require_range
from tilewright.engine.runner import Runner
from tilewright.engine.scheduler import Scheduler
from tilewright.engine.tokenizer import Messages, Tokenizer
from tilewright.models.architecture import describe, read_config
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.decoder import Decoder
from tilewright.models.weights import Weights
from tilewright.ops.sample.api import as_int64
from tilewright.runtime import graph

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None
LARGEST_BATCH = 4096


class LLM:
    """A checkpoint, by Hugging Face name or folder, on tilewright's kernels. All its open requests run as one batch.

    `max_length` bounds a prompt plus its completion, and `cache_tokens` all running requests together. A step takes a
    token from each of up to `max_batch` requests, and up to `prefill_chunk` tokens of prompts.
    `weights="random"` needs only config.json, for benchmarks.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        dtype: str | torch.dtype = "auto",
        device: str | torch.device | None = None,
        max_length: int | None = None,
        cache_tokens: int | None = None,
        weights: Literal["checkpoint", "random"] = "checkpoint",
        max_batch: int = 256,
        prefill_chunk: int = 4096,
        prefix_caching: bool = True,
    ) -> None:
        if weights not in ("checkpoint", "random"):
            raise ValueError(f"weights is {weights!r}; it must be 'checkpoint' or 'random'")
        for name, tokens in (("max_length", max_length), ("cache_tokens", cache_tokens)):
            if tokens is not None:
                require_range(name, tokens, numbers.Integral, 2)
        require_range("max_batch", max_batch, numbers.Integral, 1, LARGEST_BATCH)
        require_range("prefill_chunk", prefill_chunk, numbers.Integral, 1)
        self.device = placement.choose_device(device)
        checkpoint = Checkpoint(model)
        config = read_config(checkpoint)
        architecture = describe(config)
        self.dtype = placement.choose_dtype(dtype, architecture)
        self.max_length, pages = placement.fit_cache(
            architecture, self.dtype, self.device, max_length, cache_tokens, max_batch
        )
        self.cache_tokens, self._max_batch = pages * PAGE_SIZE, int(max_batch)
        self._vocabulary = architecture.vocab_size
        self._tokenizer = Tokenizer(checkpoint, config)
        self.has_chat_template = self._tokenizer.has_chat_template

        prefill_chunk = int(min(prefill_chunk, self.cache_tokens))
        with placement.memory_errors("loading the model"), torch.inference_mode():
            tensors = Weights(architecture, self.dtype, self.device)
            if weights == "random":
                tensors.randomize()
            else:
                tensors.load(checkpoint)
            decoder = Decoder(architecture, tensors, self.max_length)
            runner = Runner(decoder, pages, self.max_length, self._max_batch, prefill_chunk)
        self._loop = Loop(runner, Scheduler(pages, self._max_batch, prefill_chunk, prefix_caching))
        self._release = weakref.finalize(self, _release, self._loop, self.device)
        self._release.atexit = False

    def generate(self, prompts: str | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """A completion for each prompt, in order. Each prompt is text or a list of token ids."""
        jobs: list[Job] = []
        for prompt, its_params in _paired(prompts, params):  # all are checked before any runs
            try:
                jobs.append(self._job(prompt, its_params))
            except (ValueError, TypeError) as error:
                error.add_note(f"This is the prompt at index {len(jobs)}.")
                raise
        with contextlib.closing(self._run(jobs)) as results:
            completions = {index: _or_raise(result) for index, result in results}
        return [completions[index] for index in range(len(jobs))]

    def as_completed(
        self, prompts: str | Sequence[Prompt], params: Params = None
    ) -> Generator[tuple[int, Completion | Exception], None, None]:
        """Each prompt's index and its completion, as they finish. A request that fails gives its error instead."""

        def job_or_error(prompt: Prompt, its_params: SamplingParams | None) -> Job | Exception:
            try:
                return self._job(prompt, its_params)
            except (ValueError, TypeError) as error:
                return error

        return self._run(itertools.starmap(job_or_error, _paired(prompts, params)))

    def chat(self, messages: Messages, params: SamplingParams | None = None) -> Completion:
        """The assistant's answer to messages like `[{"role": "user", "content": "Hello"}]`."""
        return self.generate([self.encode_chat(messages)], params)[0]

    def encode_chat(self, messages: Messages) -> list[int]:
        """The prompt that `chat` makes of the messages, for `stream` and `generate`."""
        return self._tokenizer.encode_chat(messages)

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Stream:
        """Pieces that join to `generate`'s text."""
        return Stream(self._pieces(self._job(prompt, params)))

    def close(self) -> None:
        """Frees the weights and the cache, as dropping the last reference does."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _job(self, prompt: Prompt, params: SamplingParams | None) -> Job:
        if params is not None and not isinstance(params, SamplingParams):
            raise TypeError(f"params must be a SamplingParams, not {type(params).__name__}")
        params, tokens = params or SamplingParams(), self._token_ids(prompt)
        draws = params.seed is None and params.temperature > 0
        seed = int(torch.randint(2**62, ())) if draws else as_int64(int(params.seed or 0))
        limit = min(len(tokens) + int(params.max_tokens), self.max_length)
        return Job(tokens, params, seed, limit, () if params.ignore_eos else self._tokenizer.stop_tokens)

    def _token_ids(self, prompt: Prompt) -> list[int]:
        ids = self._tokenizer.encode(prompt) if isinstance(prompt, str) else _as_integers(prompt)
        if not ids:
            raise ValueError("the prompt is empty")
        if len(ids) >= self.max_length:
            raise ValueError(
                f"the prompt is too long: {len(ids):,} tokens, where max_length is {self.max_length:,} "
                "for the prompt and at least one new token"
            )
        for token in (min(ids), max(ids)):
            if not 0 <= token < self._vocabulary:
                raise ValueError(f"the prompt has token id {token}; the model's are from 0 to {self._vocabulary - 1}")
        return ids

    def _pieces(self, job: Job) -> Generator[str, None, Completion]:
        reader = Reader(job, self._tokenizer.decode)
        try:
            self._loop.submit(job)
            while reader.result is None:
                self._loop.run_until(reader.has_news)
                if piece := reader.read():
                    yield piece
        finally:
            self._loop.cancel([job])
        return _or_raise(reader.result)

    def _run(self, jobs: Iterable[Job | Exception]) -> Generator[tuple[int, Completion | Exception], None, None]:
        """Submits only enough to keep the batch full, so that a step costs the same however many are to come."""
        waiting = enumerate(jobs)
        readers: dict[int, Reader] = {}
        try:
            while True:
                for index, job in waiting if len(readers) < 2 * self._max_batch else ():
                    if isinstance(job, Exception):
                        yield index, job
                        continue
                    readers[index] = Reader(job, self._tokenizer.decode)
                    self._loop.submit(job)
                    if len(readers) == 2 * self._max_batch:
                        break
                if not readers:
                    return
                self._loop.run_until(lambda: any(map(Reader.has_news, readers.values())))
                yield from _finished(readers)
        finally:
            self._loop.cancel(reader.job for reader in readers.values())


def _finished(readers: dict[int, Reader]) -> Iterator[tuple[int, Completion | Exception]]:
    """Reads all that is new, and takes out the readers that come to their end."""
    for index, reader in list(readers.items()):
        while reader.result is None and reader.has_news():
            reader.read()
        if reader.result is not None:
            del readers[index]
            yield index, reader.result


def _paired(prompts: str | Sequence[Prompt], params: Params) -> list[tuple[Prompt, SamplingParams | None]]:
    if isinstance(prompts, Mapping):
        raise TypeError("prompts must be a string or a list, not a dict; `chat` takes a list of messages")
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    each = params if isinstance(params, Sequence) else [params] * len(prompts)
    if len(each) != len(prompts):
        raise ValueError(f"params has {len(each)} entries; give one, or one for each of {len(prompts)} prompts")
    return list(zip(prompts, each, strict=True))


def _as_integers(prompt: Any) -> list[int]:
    with contextlib.suppress(TypeError):
        if not isinstance(prompt, bytes):
            return list(map(operator.index, prompt))
    raise TypeError(f"a prompt is text or a list of token ids, not {prompt!r:.60}; generate takes a list of prompts")


def _or_raise(result: Completion | Exception) -> Completion:
    if isinstance(result, Exception):
        raise result
    return result


def _release(loop: Loop, device: torch.device) -> None:
    loop.close()
    if device.type == "cuda":
        with graph.capturing:
            torch.cuda.empty_cache()
