"""A loaded model with its tokenizer and its loop: what `LLM` and the server both stand on."""

import contextlib
import copy
import logging
import operator
import os
import time
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, cast

import torch

from tilewright.engine import placement, precompile
from tilewright.engine.block_pool import PAGE_SIZE
from tilewright.engine.chat import ChatPrompt
from tilewright.engine.draft_model import DraftModel, require_same_vocabulary
from tilewright.engine.grammar import Grammars
from tilewright.engine.loop import EngineError, Loop
from tilewright.engine.parallel.follower import follow_unless_first
from tilewright.engine.parallel.leader import Leader
from tilewright.engine.parallel.link import torchrun_world
from tilewright.engine.params import NEUTRAL, SamplingParams
from tilewright.engine.request import Caller, Job
from tilewright.engine.runner import Runner
from tilewright.engine.scheduler import Scheduler
from tilewright.engine.settings import Settings
from tilewright.engine.speculation import Cost, Lookup, Proposer, Speculator
from tilewright.engine.text import PromptTooLongError, Tokenizer
from tilewright.engine.warm_up import warm_up
from tilewright.models.checkpoint import GENERATION_CONFIG, Checkpoint
from tilewright.ops.sample.api import as_int64
from tilewright.runtime import graph

Prompt = str | Sequence[int]
NamedTensors = Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]
HANG_SECONDS = {"cuda": 60, "cpu": 600}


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

    @property
    def hang(self) -> str | None:
        """Says so while a step has been running for too long. For any thread."""
        started = self.loop.step_started
        if started is None or (seconds := time.monotonic() - started) < HANG_SECONDS[self.device.type]:
            return None
        return f"a step has been running for {seconds:,.0f} s"

    def jobs(self, prompt: Prompt, params: SamplingParams | None, caller: Caller | None = None) -> list[Job]:
        """One for each of the n completions: checked, with their grammar compiled, and not yet submitted."""
        params, tokens = self._completed(params), self._token_ids(prompt)
        caller, reply = caller or Caller(), prompt.reply if isinstance(prompt, ChatPrompt) else None
        guide = self.grammars.guide(
            params, outer=reply.lark(params.is_constrained) if reply else None, scope=caller.scope
        )
        stop_tokens = set(params.stop_token_ids)
        if guide or not params.ignore_eos:
            stop_tokens |= self.tokenizer.stop_tokens
        draws = params.seed is None and params.temperature
        return [
            Job(
                tokens[:],
                params,
                seed=int(torch.randint(2**62, ())) if draws else as_int64((params.seed or 0) + index),
                limit=min(len(tokens) + max(params.max_tokens, 1), self.max_length),  # a token ends even a scoring
                stop_tokens=stop_tokens,
                caller=caller,
                reply=reply,
                index=index,
                guide=guide.fresh() if guide and index else guide,
            )
            for index in range(params.n)
        ]

    def job(self, prompt: Prompt, params: SamplingParams | None, caller: Caller | None = None) -> Job:
        if isinstance(params, SamplingParams) and params.n > 1:
            raise ValueError(f"n is {params.n}, but a stream is one completion")
        return self.jobs(prompt, params, caller)[0]

    def warm_up(self) -> None:
        """Does now what would otherwise hold up the first request of each kind."""
        with contextlib.suppress(ValueError, FileNotFoundError):  # a request with a grammar will be told why
            self.grammars.load()
        if self.device.type == "cuda":
            self.loop.between_steps(lambda: warm_up(self._runner, self.loop.speculator))

    def update_weights(self, named_tensors: NamedTensors) -> None:
        tensors = dict(named_tensors)
        for name, tensor in tensors.items():
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"{name} is a {type(tensor).__name__}; update_weights takes names with tensors")
            if tensor.is_meta or hasattr(tensor, "full_tensor"):
                raise ValueError(f"{name} does not hold all its values; of a sharded tensor, give `full_tensor()`")
            self._runner.decoder.weights.check_update(name, tensor)
        self.loop.between_steps(lambda: self._runner.update_weights(tensors))

    def give_up_on_other_ranks(self) -> None:
        """From another thread, ends a step that is waiting for them."""
        if self._leader is not None:
            self._leader.team.fail(EngineError("a step did not end: another rank may be stuck"))

    def close(self) -> None:
        """Frees the weights and the cache and ends the other ranks, as dropping the last reference does."""
        self._release()

    @property
    def _runner(self) -> Runner:
        if self.loop.model is None:
            raise ValueError("this LLM is closed")
        return self._leader.runner if self._leader else cast(Runner, self.loop.model)

    def _load(self, settings: Settings, leader: Leader | None) -> None:
        self.device = placement.choose_device(settings.device)
        precompile.set_up(self.device)
        checkpoint = Checkpoint(settings.model, settings.revision)
        plan = placement.Plan.of(checkpoint, settings)  # its refusals are quick, so it comes before the tokenizer
        self.dtype, self.vocabulary = plan.dtype, plan.architecture.vocab_size
        self.tokenizer = Tokenizer(checkpoint, settings.chat_template)
        self.grammars = Grammars(self.tokenizer, self.vocabulary)
        self.sampling_defaults = _sampling_defaults(checkpoint)
        draft_checkpoint = None
        if settings.speculate and settings.speculate != "lookup":
            draft_checkpoint, plan = self._plan_draft(settings.speculate, plan)

        if leader is None:
            runner = plan.load(checkpoint, self.device, plan.fit(self.device))
        else:
            runner = leader.load(plan, checkpoint, self.device)
        self.max_length, self.cache_tokens = runner.sizes.max_length, runner.sizes.pages * PAGE_SIZE
        self.max_batch = runner.sizes.max_batch
        paging = runner.paging(prefix_caching=settings.prefix_caching)
        scheduler, speculator = Scheduler(paging, max_batch=runner.sizes.max_batch), None
        if settings.speculate:
            cost, proposer = Cost(runner.decoder), cast(Proposer, Lookup())
            if plan.draft is not None and draft_checkpoint is not None:
                length = min(self.max_length, plan.draft.architecture.context_length)
                draft = plan.draft.load(draft_checkpoint, self.device, runner.sizes._replace(max_length=length))
                proposer = DraftModel(draft, cost, vocabulary=self.vocabulary, prefix_caching=settings.prefix_caching)
            speculator = Speculator(scheduler, proposer, cost)
            runner.rounds = speculator.costs
        self.loop = Loop(leader or runner, scheduler, speculator)

    def _plan_draft(self, name: str | os.PathLike[str], plan: placement.Plan) -> tuple[Checkpoint, placement.Plan]:
        """`revision` and `quantize` are the model's alone."""
        try:
            checkpoint = Checkpoint(name)
            draft = placement.Plan.of(checkpoint, replace(plan.settings, quantize=None))
            tokenizer = Tokenizer(checkpoint)
        except (ValueError, OSError) as error:
            kind = ValueError if isinstance(error, ValueError) else type(error)
            raise kind(f"speculate must be 'lookup', off or a draft model, but {error}") from None
        sizes = draft.architecture.vocab_size, self.vocabulary
        require_same_vocabulary(checkpoint.name, tokenizer, self.tokenizer, sizes)
        return checkpoint, replace(plan, draft=draft)

    def _completed(self, params: SamplingParams | None) -> SamplingParams:
        """Checked against the model, and with nothing left out."""
        if params is not None and not isinstance(params, SamplingParams):
            raise TypeError(f"params must be a SamplingParams, not {type(params).__name__}")
        params = copy.copy(params or SamplingParams())
        for name, value in (NEUTRAL | self.sampling_defaults).items():
            if getattr(params, name) is None:
                vars(params)[name] = value
        self._require_tokens("logit_bias", params.logit_bias or ())
        self._require_tokens("stop_token_ids", params.stop_token_ids)
        return params

    def _require_tokens(self, name: str, ids: Collection[int]) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocabulary:
                raise ValueError(f"{name} has token id {token}; the model's are from 0 to {self.vocabulary - 1}")

    def _token_ids(self, prompt: Prompt) -> list[int]:
        ids = self.tokenizer.encode(prompt, limit=self.max_length) if isinstance(prompt, str) else _as_integers(prompt)
        if not ids:
            raise ValueError("the prompt is empty")
        if len(ids) >= self.max_length:
            raise PromptTooLongError(f"{len(ids):,}", self.max_length)
        self._require_tokens("the prompt", ids)
        return ids


def _sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """The publisher's. One that could not be sampled with is passed over, with a warning."""
    saved = checkpoint.read_json(GENERATION_CONFIG) if checkpoint.has(GENERATION_CONFIG) else {}
    defaults = {}
    for name in NEUTRAL:
        if saved.get(name) is not None and (name, saved[name]) != ("top_k", -1):  # which is how vLLM says all
            try:
                defaults[name] = getattr(SamplingParams(**{name: saved[name]}), name)
            except (ValueError, TypeError) as error:
                logging.getLogger(__name__).warning("Ignored in %s: %s", checkpoint.path(GENERATION_CONFIG), error)
    return defaults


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
