"""A loaded model with its tokenizer and its loop: what `LLM` and the server both stand on."""

import contextlib
import operator
import weakref
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch

from tilewright.engine import placement
from tilewright.engine.block_pool import PAGE_SIZE
from tilewright.engine.loop import EngineError, Loop, Model
from tilewright.engine.parallel.follower import follow_unless_first
from tilewright.engine.parallel.leader import Leader
from tilewright.engine.parallel.link import torchrun_world
from tilewright.engine.request import Caller, Job, SamplingParams
from tilewright.engine.scheduler import Scheduler
from tilewright.engine.settings import Settings
from tilewright.engine.text import ChatPrompt, PromptTooLongError, Tokenizer
from tilewright.models.checkpoint import Checkpoint
from tilewright.ops.sample.api import as_int64
from tilewright.runtime import graph

Prompt = str | Sequence[int]


class Engine:
    def __init__(self, settings: Settings) -> None:
        leader, ranks = None, settings.tensor_parallel
        if ranks > 1:
            follow_unless_first(ranks, settings.model)
            leader = Leader(ranks, torchrun_world(ranks))
        self._leader = leader
        try:
            self._load(settings, leader)
        except BaseException:
            if leader is not None:
                leader.close()
            raise
        self._release = weakref.finalize(self, _release, self.loop, self.device, leader)
        self._release.atexit = leader is not None

    @property
    def failure(self) -> Exception | None:
        """Why it can take no more steps, if so. The loop would hear of another rank's death only in its next."""
        return self.loop.failure or (self._leader.team.failure if self._leader else None)

    def job(self, prompt: Prompt, params: SamplingParams | None, caller: Caller | None = None) -> Job:
        """Checked, and not yet submitted."""
        if params is not None and not isinstance(params, SamplingParams):
            raise TypeError(f"params must be a SamplingParams, not {type(params).__name__}")
        params, tokens = params or SamplingParams(), self._token_ids(prompt)
        draws = params.seed is None and params.temperature > 0
        seed = int(torch.randint(2**62, ())) if draws else as_int64(params.seed or 0)
        limit = min(len(tokens) + params.max_tokens, self.max_length)
        stop_tokens = () if params.ignore_eos else self.tokenizer.stop_tokens
        caller, is_chat = caller or Caller(), isinstance(prompt, ChatPrompt)
        return Job(tokens, params, seed=seed, limit=limit, stop_tokens=stop_tokens, caller=caller, is_chat=is_chat)

    def give_up_on_other_ranks(self) -> None:
        """From another thread, ends a step that is waiting for them."""
        if self._leader is not None:
            self._leader.team.fail(EngineError("a step did not end: another rank may be stuck"))

    def close(self) -> None:
        """Frees the weights and the cache and ends the other ranks, as dropping the last reference does."""
        self._release()

    def _load(self, settings: Settings, leader: Leader | None) -> None:
        self.device = placement.choose_device(settings.device)
        checkpoint = Checkpoint(settings.model)
        plan = placement.Plan.of(checkpoint, settings)  # its refusals are quick, so it comes before the tokenizer
        self.dtype, self.max_batch, self.vocabulary = plan.dtype, settings.max_batch, plan.architecture.vocab_size
        self.tokenizer = Tokenizer(checkpoint)

        model: Model
        if leader is None:
            sizes = plan.fit(self.device)
            model = plan.load(checkpoint, self.device, sizes)
        else:
            model, sizes = leader, leader.load(plan, checkpoint, self.device)
        self.max_length, self.cache_tokens = sizes.max_length, sizes.pages * PAGE_SIZE
        scheduler = Scheduler(
            pages=sizes.pages,
            max_batch=sizes.max_batch,
            prefill_chunk=sizes.prefill_chunk,
            prefix_caching=settings.prefix_caching,
        )
        self.loop = Loop(model, scheduler)

    def _token_ids(self, prompt: Prompt) -> list[int]:
        ids = self.tokenizer.encode(prompt, limit=self.max_length) if isinstance(prompt, str) else _as_integers(prompt)
        if not ids:
            raise ValueError("the prompt is empty")
        if len(ids) >= self.max_length:
            raise PromptTooLongError(f"{len(ids):,}", self.max_length)
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.vocabulary:
                raise ValueError(f"the prompt has token id {token}; the model's are from 0 to {self.vocabulary - 1}")
        return ids


def _as_integers(prompt: Any) -> list[int]:
    with contextlib.suppress(TypeError):
        if not isinstance(prompt, bytes | bytearray | Mapping | Set):
            ids = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
            if bool not in set(map(type, ids)):  # an attention mask, most likely
                return list(map(operator.index, ids))
    raise TypeError(f"a prompt is text or a list of token ids, not {prompt!r:.60}; generate takes a list of prompts")


def _release(loop: Loop, device: torch.device, leader: Leader | None) -> None:
    loop.close()
    if leader is not None:
        leader.close()
    if device.type == "cuda":
        with graph.capturing:
            torch.cuda.empty_cache()
