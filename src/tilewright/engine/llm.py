import contextlib
import numbers
import operator
import os
import threading
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Literal, Self

import torch

from tilewright.engine import placement
from tilewright.engine.block_pool import BlockPool
from tilewright.engine.detokenizer import Detokenizer
from tilewright.engine.request import Completion, SamplingParams, require_range
from tilewright.engine.runner import Runner
from tilewright.engine.sampler import Sampler
from tilewright.engine.tokenizer import Messages, Tokenizer
from tilewright.models.architecture import describe, read_config
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.decoder import Decoder
from tilewright.models.weights import Weights

Prompt = str | Sequence[int]


class Stream(Iterator[str]):
    """Pieces of text as they are made. After the last one, `completion` holds the whole."""

    def __init__(self, pieces: Generator[str, None, Completion]) -> None:
        self.completion: Completion | None = None
        self._pieces = pieces

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.completion = self.completion or end.value
            raise StopIteration from None

    def close(self) -> None:
        """Stops early, and gives the request's share of the cache back."""
        self._pieces.close()


class LLM:
    """A Llama checkpoint, by Hugging Face name or folder, on tilewright's kernels.

    `max_length` bounds a prompt plus its completion, and `cache_tokens` all open requests together.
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
    ) -> None:
        if weights not in ("checkpoint", "random"):
            raise ValueError(f"weights is {weights!r}; it must be 'checkpoint' or 'random'")
        for name, tokens in (("max_length", max_length), ("cache_tokens", cache_tokens)):
            if tokens is not None:
                require_range(name, tokens, numbers.Integral, 2)
        self.device = placement.choose_device(device)
        checkpoint = Checkpoint(model)
        config = read_config(checkpoint)
        architecture = describe(config)
        self.dtype = placement.choose_dtype(dtype, architecture)
        self.max_length, pages = placement.fit_cache(architecture, self.dtype, self.device, max_length, cache_tokens)
        self._vocabulary = architecture.vocab_size
        self._tokenizer = Tokenizer(checkpoint, config)
        self._pool = BlockPool(pages)
        self._lock = threading.RLock()  # one step at a time; a dropped stream may be collected in the middle of one

        with placement.memory_errors("loading the model"):
            tensors = Weights(architecture, self.dtype, self.device)
            if weights == "random":
                tensors.randomize()
            else:
                tensors.load(checkpoint)
            decoder = Decoder(architecture, tensors, self.max_length)
            self._runner: Runner | None = Runner(decoder, pages, self.max_length)

    def generate(
        self, prompts: str | Sequence[Prompt], params: SamplingParams | Sequence[SamplingParams] | None = None
    ) -> list[Completion]:
        """A completion for each prompt, in order. Each prompt is text or a list of token ids."""
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise ValueError(f"params has {len(each)} entries; give one, or one for each of {len(prompts)} prompts")
        # Every prompt is checked before the first one runs.
        return [_finish(stream) for stream in list(map(self.stream, prompts, each))]

    def chat(self, messages: Messages, params: SamplingParams | None = None) -> Completion:
        """The assistant's answer to messages like `[{"role": "user", "content": "Hello"}]`."""
        return _finish(self.stream(self.encode_chat(messages), params))

    def encode_chat(self, messages: Messages) -> list[int]:
        """The prompt that `chat` makes of the messages, for `stream` and `generate`."""
        return self._tokenizer.encode_chat(messages)

    def stream(self, prompt: Prompt, params: SamplingParams | None = None) -> Stream:
        """Pieces that join to `generate`'s text."""
        if params is not None and not isinstance(params, SamplingParams):
            raise TypeError(f"params must be a SamplingParams, not {type(params).__name__}")
        return Stream(self._complete(self._token_ids(prompt), params or SamplingParams()))

    def close(self) -> None:
        """Frees the weights and the cache."""
        with self._lock:
            self._runner = None
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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

    def _complete(self, prompt: list[int], params: SamplingParams) -> Generator[str, None, Completion]:
        detokenizer = Detokenizer(self._tokenizer.decode, prompt, params.stop)
        sample = Sampler(params)
        budget = min(params.max_tokens, self.max_length - len(prompt))
        new: list[int] = []
        logprobs: list[float] = []
        pieces: list[str] = []
        pages: list[int] = []
        stopped = False
        try:
            while not stopped and len(new) < budget:
                with self._lock, torch.inference_mode():
                    logits = self._next_logits(prompt, new, pages)
                    new.append(sample(logits))
                    if params.logprobs:
                        logprobs.append(float(logits.float().log_softmax(0)[new[-1]]))
                stopped = new[-1] in self._tokenizer.stop_tokens and not params.ignore_eos
                piece = "" if stopped else detokenizer.add(new[-1])
                stopped |= detokenizer.stopped
                if piece:
                    pieces.append(piece)
                    yield piece
        finally:
            with self._lock:
                self._pool.release(pages)
        if rest := detokenizer.finish():
            yield rest
        reason: Literal["stop", "length"] = "stop" if stopped or detokenizer.stopped else "length"
        return Completion("".join(pieces) + rest, new, reason, logprobs if params.logprobs else None)

    def _next_logits(self, prompt: list[int], new: list[int], pages: list[int]) -> torch.Tensor:
        if self._runner is None:
            raise ValueError("this LLM is closed")
        length = len(prompt) + len(new)
        self._pool.grow(pages, length)
        if new:
            return self._runner.decode(new[-1], length - 1, pages)
        with placement.memory_errors(f"reading a prompt of {length:,} tokens"):
            logits = self._runner.prefill(prompt, pages)
        if logits.isnan().any():  # checked only here, where one more wait for the GPU costs next to nothing
            raise ValueError(f"the model's logits are NaN: its weights are damaged, or overflow {self.dtype}")
        return logits


def _as_integers(prompt: Any) -> list[int]:
    with contextlib.suppress(TypeError):
        if not isinstance(prompt, bytes):
            return list(map(operator.index, prompt))
    raise TypeError(f"a prompt is text or a list of token ids, not {prompt!r:.60}; generate takes a list of prompts")


def _finish(stream: Stream) -> Completion:
    for _ in stream:
        pass
    assert stream.completion is not None
    return stream.completion
