"""Structured output: llguidance compiles a request's grammar, and says before each draw which tokens may come next."""

import copy
import functools
import itertools
import json
import re
import threading
import time
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import llguidance
import numpy
from llguidance.numpy import fill_next_token_bitmask_par

from tilewright.engine.chat_template import any_of
from tilewright.engine.grammar_trial import require_harmless
from tilewright.engine.params import CONSTRAINTS, SamplingParams
from tilewright.engine.request import Job

if TYPE_CHECKING:
    from tilewright.engine.text import Tokenizer

LARGEST_GRAMMAR = 2**18  # characters
LARGEST_FORCED = 4096
CACHED_GRAMMARS = 64
MOST_BUILDS, SECONDS_FOR_BUILDS = 32, 0.25  # of one grammar
FEWEST_USES, SECONDS_A_USE = 64, 0.001  # a build that was slow to make serves more jobs before it is made again
# Given free whitespace, a model that is unsure how to go on may write nothing else.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_UNFORCED = '%llguidance {"no_forcing": true}\n'
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
Masks = numpy.ndarray[Any, Any]  # int32, a row for each job, in which token t is bit t % 32 of word t // 32


class GrammarError(ValueError):
    """A schema or a grammar is invalid, unsupported or too large."""


class Build:
    """A compiled grammar. The copies of its matcher share one lexer, which has a lock and grows as it is used."""

    def __init__(self, trie: llguidance.LLTokenizer, text: str) -> None:
        began = time.perf_counter()
        self.start = llguidance.LLMatcher(trie, text, log_level=0, limits=_LIMITS)
        self.start.compute_bitmask()  # shows a grammar that nothing matches
        if self.start.is_error():
            raise ValueError(self.start.get_error())
        self.seconds = time.perf_counter() - began
        self.uses_left = max(FEWEST_USES, int(self.seconds / SECONDS_A_USE))


class Grammar:
    """Jobs take its builds in turn, so that their masks can be made in parallel."""

    def __init__(self, trie: llguidance.LLTokenizer, text: str, scope: bytes) -> None:
        """The scope only keys the cache of grammars, since a hit shows in the time."""
        require_harmless(text, trie.vocab_size)
        self._build = functools.partial(Build, trie, text)
        self._builds = {0: self._build()}
        self._turns = itertools.cycle(range(min(int(SECONDS_FOR_BUILDS / self._builds[0].seconds) + 1, MOST_BUILDS)))

    def take(self) -> Build:
        turn = next(self._turns)
        build = self._builds.get(turn)
        if build is None or build.uses_left <= 0:
            build = self._builds[turn] = self._build()
        build.uses_left -= 1
        return build


class Guide:
    """A job's place in its grammar. It follows the job's tokens alone, so preemption means nothing to it."""

    def __init__(self, grammar: Grammar, grammars: "Grammars") -> None:
        self.grammar, self.grammars, self.build = grammar, grammars, grammar.take()
        self.matcher: llguidance.LLMatcher | None = None
        self.position = 0  # in the job's tokens, of the next one for the matcher

    @property
    def is_complete(self) -> bool:
        """Whether the text may end here."""
        return self.matcher is not None and self.matcher.is_accepting()

    def after(self, token: int, mask: Masks) -> "Guide | None":
        """A copy that has taken a draft, which must be allowed, and has written the next mask. None if it failed."""
        assert self.matcher is not None
        ahead, matcher = copy.copy(self), self.matcher.deep_copy()
        ahead.matcher = matcher
        matcher.consume_token(token)
        mask[:] = numpy.frombuffer(matcher.compute_bitmask(), numpy.int32)[: len(mask)]
        return None if matcher.is_error() else ahead

    def fresh(self) -> "Guide":
        return Guide(self.grammar, self.grammars)


class Grammars:
    """Those of one tokenizer. Any thread may ask for a `guide`; the one that steps the model asks to `fill` masks."""

    def __init__(self, tokenizer: "Tokenizer", vocabulary: int) -> None:
        self.ends = frozenset(token for token in tokenizer.stop_tokens if 0 <= token < vocabulary)
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._compile = functools.lru_cache(CACHED_GRAMMARS)(Grammar)
        self._loading = threading.Lock()

    def guide(self, params: SamplingParams, *, outer: str | None = None, scope: bytes = b"") -> Guide | None:
        """`outer` is a Lark grammar for the whole text, in which `@answer` stands for what the params ask for."""
        if outer is None and not params.is_constrained:
            return None
        answer = [{"name": "answer", **_grammar_of(params)}] if params.is_constrained else []
        grammars = answer if outer is None else [{"lark_grammar": outer}, *answer]
        name = next((name for name in CONSTRAINTS if getattr(params, name) is not None), "the grammar")
        text = json.dumps({"grammars": grammars}, ensure_ascii=False)
        if len(text) > LARGEST_GRAMMAR:
            raise GrammarError(f"{name} takes {len(text):,} characters; the limit is {LARGEST_GRAMMAR:,}")
        try:
            trie = self.load()
            if not self._may_force(params, text):
                grammars = [{"lark_grammar": _UNFORCED + (outer or "start: @answer")}, *answer]
                text = json.dumps({"grammars": grammars}, ensure_ascii=False)
            return Guide(self._compile(trie, text, scope), self)
        except ValueError as error:
            raise GrammarError(f"{name} cannot be used: {_reason(str(error))}") from None

    def load(self) -> llguidance.LLTokenizer:
        """The first call takes about a second."""
        with self._loading:
            return self._trie

    def fill(self, masks: Masks, jobs: Sequence[tuple[Job, Guide]]) -> None:
        """Writes the first rows. Each call into llguidance gives up the GIL, so one serves all the jobs."""
        matchers, news = [], []
        # Neighbours go to one thread, so jobs that would wait for one lock are put together.
        rows = sorted(range(len(jobs)), key=lambda row: id(jobs[row][1].build))
        jobs = [jobs[row] for row in rows]
        for job, guide in jobs:
            # A guide has no matcher while that is advanced, so after Ctrl-C it starts again.
            matcher, guide.matcher = guide.matcher, None
            if matcher is None:
                matcher, guide.position = guide.build.start.deep_copy(), job.prompt_length
            if guide.position + 1 == len(job.tokens):
                news.append((matcher, job.tokens[-1]))
            elif guide.position < len(job.tokens):
                matcher.consume_tokens(job.tokens[guide.position :])
            matchers.append(matcher)
        if news:
            self._executor.consume_token_par(news)
        whole = masks if self._words == masks.shape[1] else numpy.empty((len(jobs), self._words), numpy.int32)
        fill_next_token_bitmask_par(self._executor, list(zip(matchers, rows, strict=True)), whole)
        if whole is not masks:
            masks[: len(jobs)] = whole[:, : masks.shape[1]]
        for (job, guide), matcher in zip(jobs, matchers, strict=True):
            guide.position = len(job.tokens)
            guide.matcher = matcher
            if matcher.is_error():
                guide.build.uses_left = 0  # its lexer may be full
                job.error = GrammarError(f"the grammar cannot go on from this text: {_reason(matcher.get_error())}")

    def _may_force(self, params: SamplingParams, text: str) -> bool:
        """Where only one text can follow, llguidance allows only the tokenizer's way to write it, which saves tokens.

        That is another text if it spells a special token, or is normalized. And all of it is tokenized in each step,
        which would slow the whole batch if it were long. A regular expression can hide either.
        """
        text = text.replace("\\", "")
        if params.regex is not None or params.grammar is not None or '"pattern' in text or len(text) > LARGEST_FORCED:
            return False
        return unicodedata.is_normalized("NFC", text) and not self._added.search(text)

    @functools.cached_property
    def _trie(self) -> llguidance.LLTokenizer:
        """A model may have more tokens than its tokenizer, which are never allowed, or fewer."""
        backend = self._tokenizer.required()
        if not self.ends:
            raise ValueError("the model names no token that ends a text")
        size = max(self._vocabulary, max(backend.get_vocab().values()) + 1)
        self._words = -(-size // 32)
        added = backend.get_added_tokens_decoder().values()
        self._added = re.compile(any_of(token.content for token in added if token.special or "<" in token.content))
        self._executor = llguidance.LLExecutor()  # a thread for most of the cores
        return llguidance.LLTokenizer(backend.to_str(), n_vocab=size, eos_token=sorted(self.ends))


def _grammar_of(params: SamplingParams) -> dict[str, Any]:
    if isinstance(params.json_schema, dict):
        return {"json_schema": {"x-guidance": JSON_STYLE} | params.json_schema}
    if params.regex is not None:
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(params.regex, 'dw')}/"}
    if params.choices is not None:
        literals = (json.dumps(choice, ensure_ascii=False).replace("\x7f", r"\u007f") for choice in params.choices)
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(literals)}"}
    return {"lark_grammar": params.grammar}


def _reason(error: str) -> str:
    error = error.replace("<non-verbose/>", "").replace("NoExtensionBias", "no text matches it")
    return " ".join(error.split())[:300]
