"""A smaller model as the proposer. It has a cache of its own, and reads a job's tokens only when asked to draft.

It draws with the job's own seed and settings, so it agrees with the model wherever their odds nearly do.
"""

import logging

from tilewright.engine.request import Drafts, Job, Piece
from tilewright.engine.runner import Runner
from tilewright.engine.scheduler import SHORT_PROMPT
from tilewright.engine.speculation import Cost
from tilewright.engine.text import Tokenizer

EVIDENCE, FIRST_EVIDENCE = 2.0, 50.0  # a job has a first trial wherever a perfect draft would pay
HIGHEST_COST = 0.5  # a dearer draft would never be tried, although it was asked for
# Of a long prompt, for each token answered so far. Nobody knows when an answer will end, and this bounds the loss.
READ_FOR_A_TOKEN = 32


class DraftModel:
    deepest = 4

    def __init__(self, runner: Runner, cost: Cost, *, vocabulary: int, prefix_caching: bool) -> None:
        """`cost` and `vocabulary` are the larger model's."""
        self.runner, self._paging = runner, runner.paging(prefix_caching=prefix_caching)
        self.last_token = min(vocabulary, runner.decoder.architecture.vocab_size) - 1  # either head may be padded
        self._shadows: dict[Job, Job] = {}  # each job as this model has it
        share = Cost(runner.decoder)(1) / cost(1)
        self.cost = min(share, HIGHEST_COST)
        if share > HIGHEST_COST:
            message = "A step of the draft takes about %.0f%% of one of the model. A smaller draft would save more."
            logging.getLogger(__name__).warning(message, 100 * share)

    def evidence(self, job: Job) -> float:
        length, shadow = len(job.tokens), self._shadows.get(job)
        unread = length - (shadow.computed if shadow else 0)
        is_worth_reading = unread <= SHORT_PROMPT + READ_FOR_A_TOKEN * (length - job.prompt_length)
        if not is_worth_reading or length + self.deepest > self.runner.sizes.max_length:
            return 0
        return EVIDENCE if job.drafted else FIRST_EVIDENCE

    def propose(self, depths: dict[Job, int]) -> Drafts | None:
        for job in [job for job in self._shadows if not job.pages]:
            self._paging.release(self._shadows.pop(job))
        shadows = {job: shadow for job in depths if (shadow := self._shadow(job, is_alone=len(depths) == 1))}
        self._catch_up(list(shadows.values()))
        possible = {}
        for job, shadow in shadows.items():
            length = len(job.tokens)
            if shadow.computed >= length - 2 and self._paging.grow(shadow, length):
                self._paging.advance(shadow, length)
                room = self._paging.reserve(shadow, length + depths[job] - 1) - length + 1
                if room > 0:
                    possible[job] = min(depths[job], room)
        if not possible:
            return None
        depths = dict(sorted(possible.items(), key=lambda item: -item[1]))  # so that each keeps its row in every step
        steps = [
            [self._next_piece(shadows[job], step) for job, depth in depths.items() if depth > step]
            for step in range(max(depths.values()))
        ]
        return Drafts(depths, self.runner.draft(steps, self.last_token))

    def start_over(self) -> None:
        self._shadows = {}
        self._paging.clear([])

    def _shadow(self, job: Job, *, is_alone: bool) -> Job | None:
        """With all the job's tokens, and without the drafts that were rejected. None if the cache has no room."""
        if (shadow := self._shadows.get(job)) is None:
            shadow = self._shadows[job] = Job([], job.params, job.seed, job.limit, caller=job.caller)
            shadow.is_plain = True  # it only draws
            shadow.prompt_length = job.prompt_length
        shadow.computed = min(shadow.computed, len(shadow.tokens) + job.accepted - shadow.accepted)
        shadow.tokens += [min(token, self.last_token) for token in job.tokens[len(shadow.tokens) :]]
        shadow.accepted, length = job.accepted, len(job.tokens)
        if length > self._paging.longest(shadow):
            self._paging.release(shadow)
        if shadow.pages:
            self._paging.publish(shadow)
        elif not self._paging.admit(shadow, reuse=not is_alone or job.prompt_length > SHORT_PROMPT):
            return None
        return shadow

    def _catch_up(self, shadows: list[Job]) -> None:
        """By one chunk at most, so that no stream stalls. After a round a job is only a token or two behind."""
        budget, pieces = self._paging.prefill_chunk, []
        for shadow in shadows:
            start, length = shadow.computed, len(shadow.tokens)
            if budget and start < length - 2 and self._paging.grow(shadow, length):
                stop = min(length - 1, start + budget)
                self._paging.advance(shadow, stop)
                shadow.computed = stop
                budget -= shadow.computed - start
                pieces.append(Piece(shadow, start, shadow.computed, samples=False))
        if pieces:
            self.runner.prefill(pieces)

    @staticmethod
    def _next_piece(shadow: Job, step: int) -> Piece:
        piece = Piece(shadow, shadow.computed, len(shadow.tokens) + step, samples=True)
        shadow.computed = piece.stop
        return piece


def require_same_vocabulary(name: str, draft: Tokenizer, model: Tokenizer, sizes: tuple[int, int]) -> None:
    """`sizes` are those of their heads, which may be padded differently."""
    problem = None
    try:
        theirs, ours = draft.required().get_vocab(), model.required().get_vocab()
    except FileNotFoundError:
        if sizes[0] != sizes[1]:
            problem = f"it has {sizes[0]:,} tokens, and the model {sizes[1]:,}"
    else:
        if differences := theirs.items() ^ ours.items():
            token, number = min(differences, key=lambda item: item[::-1])
            problem = (
                f"only {'its' if theirs.get(token) == number else 'the model'} tokenizer has {token!r} as {number}"
            )
    if problem is not None:
        raise ValueError(f"the draft {name} has another vocabulary than the model: {problem}")
