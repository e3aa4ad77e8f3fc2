"""Speculative decoding. Shapes with random weights show what it costs, and checkpoints how many drafts are accepted."""

import time
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, cast

import torch
import typer

from tilewright.bench import decode
from tilewright.bench.method import new_run
from tilewright.bench.table import Row, Run, Suite, Table
from tilewright.engine.block_pool import pages_for
from tilewright.engine.llm import LLM
from tilewright.engine.params import SamplingParams
from tilewright.engine.placement import choose_device
from tilewright.engine.request import Drafts, Job, Piece
from tilewright.engine.runner import Runner
from tilewright.engine.speculation import Cost, Lookup, Proposer, Speculator
from tilewright.runtime.terminal import progress

SUITE: Suite = {"speculation": {}, "speculation on 1b": {"model": "1b"}}
DEPTH, TIMED_STEPS = 4, 24
_TEXT = (
    "The libary opens at nine and closes at six, exept on Sundays, when it stays shut. Members may borow up to ten "
    "books at a time and keep them for three weeks. A book that nobody has reserved can be renewed twice, at the desk "
    "or by telephone. Childen under twelve must come with an adult. The reading room on the first floor is for quiet "
    "study, and food and drink are not alowed there."
)
_CODE = """def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)


def variance(values):
    centre = mean(values)
    return sum((value - centre) ** 2 for value in values) / len(values)
"""
TASKS = {
    "chat": ["Why is the sky blue?", "Suggest a plan for a weekend in Rome.", "How do I get better at running?"],
    "editing": [
        f"Correct the spelling in this text, and write all of it out again:\n\n{_TEXT}",
        f"Rewrite this text with digits for its numbers, and change nothing else:\n\n{_TEXT}",
    ],
    "code": [
        f"Add type annotations to this code:\n\n```python\n{_CODE}```",
        "Write a Python class for a stack, with push, pop, peek and is_empty.",
    ],
}


class Steady(Speculator):
    """Drafts in every step, whether that pays or not."""

    def _depths(self, jobs: Sequence[Job]) -> dict[Job, int]:
        if isinstance(self.proposer, Lookup):
            jobs = [job for job in jobs if self.proposer.evidence(job)]
        return {job: DEPTH for job in jobs if len(job.tokens) + DEPTH < job.limit}


def measure(
    model: Annotated[str | None, typer.Option(help=f"{decode.MODEL_HELP}  [default: 8b; CPU: 135m]")] = None,
    draft: Annotated[str | None, typer.Option(help="Of the same kind.  [default: 1b, for 8b]")] = None,
    context: Annotated[int | None, typer.Option(min=1, help="A shape's prompt.  [default: 2048; CPU: 64]")] = None,
    tokens: Annotated[int | None, typer.Option(min=8, help="New tokens.  [default: 256; CPU: 64]")] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="A shape's large batch.  [default: 64; CPU: 4]")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="For a checkpoint's answers.")] = 0,
    device: decode.Device = None,
    dtype: decode.Dtype = "auto",
) -> Run:
    place = choose_device(device)
    usual = ("8b", 2048, 256, 64) if place.type == "cuda" else ("135m", 64, 64, 4)
    model, context, tokens, batch = model or usual[0], context or usual[1], tokens or usual[2], batch or usual[3]
    draft = draft or ("1b" if model == "8b" else None)
    is_shape = model in decode.SHAPES
    if draft is not None and (draft in decode.SHAPES) != is_shape:
        raise ValueError("--model and --draft must both be shapes, or both be checkpoints")
    run = new_run("speculate", place) | {"model": model, "draft": draft, "new_tokens": tokens}
    settings: dict[str, Any] = {"device": place, "dtype": dtype, "max_batch": batch}
    if is_shape:
        settings |= {"max_length": context + tokens, "cache_tokens": 2 * context + 2 * (batch + 1) * tokens}
    with (
        decode.folder_of(model) as source,
        decode.folder_of(draft or "lookup") as proposer,
        decode.load(model, source, speculate=proposer, **settings) as llm,
    ):
        if is_shape:
            return run | {"context": context, "batch": batch} | _costs(Trials(llm), context, tokens, batch)
        params = SamplingParams(max_tokens=tokens, temperature=temperature, seed=0)
        return run | {"temperature": temperature, "tasks": _acceptance(Trials(llm), params)}


def tables(run: Run) -> Iterator[Table]:
    if "tasks" in run:
        name = run["model"] + (f" with {run['draft']} as its draft" if run["draft"] else "")
        rows = [
            Row(case, {"with": trial["rate"], "plain": trial["plain"]}, notes=_notes(trial))
            for case, trial in run["tasks"].items()
        ]
        yield Table("acceptance", f"Acceptance: {name}", "tokens/s", rows, ("with",))
        return
    name, steps = run["model"], run["seconds"]
    rows = [
        Row(f"{name}, {case}", {"time": 1e3 * seconds}, notes={"Plain steps": f"{seconds / steps['plain']:.2f}"})
        for case, seconds in steps.items()
    ]
    yield Table("speculation-steps", f"Steps at a context of {run['context']:,}", "ms", rows, ("time",))
    rows = [
        Row(f"{name}, {case}", {"with": trial["rate"], "plain": trial["plain"]}, notes=_notes(trial))
        for case, trial in run["rates"].items()
    ]
    yield Table("speculation", "Speculation with random weights", "tokens/s", rows, ("with",))


def _notes(trial: dict[str, float]) -> dict[str, str]:
    accepted = f"{trial['accepted']:,} of {trial['drafted']:,}"
    return {"Accepted": accepted, "Tokens a step": f"{trial['tokens'] / trial['steps']:.2f}"}


class Trials:
    """One loaded model, under each kind of speculation in turn."""

    def __init__(self, llm: LLM) -> None:
        assert llm._loop.speculator is not None
        self.llm, self.runner = llm, cast(Runner, llm._loop.model)
        self.proposers: dict[str, Proposer] = {"lookup": Lookup()}
        if not isinstance(llm._loop.speculator.proposer, Lookup):
            self.proposers["draft"] = llm._loop.speculator.proposer

    def run(
        self, calls: list[list[list[int]]], params: SamplingParams, kind: str | None, *, steady: bool = False
    ) -> dict[str, float]:
        """Each call is a batch of prompts. A draft model starts with an empty cache, and the model does not."""
        loop, speculator = self.llm._loop, Steady if steady else Speculator
        loop.speculator = speculator(loop.scheduler, self.proposers[kind], Cost(self.runner.decoder)) if kind else None
        if loop.speculator and not steady:
            loop.speculator.start_over()
        start = time.perf_counter()
        completions = [each for prompts in calls for each in self.llm.generate(prompts, params)]
        seconds, tokens = time.perf_counter() - start, sum(len(each.token_ids) for each in completions)
        accepted = sum(each.accepted_tokens for each in completions)
        return {
            "rate": tokens / seconds,
            "seconds": seconds,
            "tokens": tokens,
            "steps": tokens - accepted,  # of each request
            "accepted": accepted,
            "drafted": sum(each.drafted_tokens for each in completions),
        }

    def median(self, *case: Any) -> dict[str, float]:
        """For runs so short that one pause of the host would decide them."""
        return sorted([self.run(*case) for _ in range(3)], key=lambda trial: trial["rate"])[1]

    def step_seconds(self, context: int, depth: int) -> float:
        """Of the same step again and again, so that the device never waits."""
        job = self.llm._engine.job([0] * context, SamplingParams(temperature=0))
        pages = range(pages_for(context + depth))
        job.pages = [array("i", [page * group.stride for page in pages]) for group in self.runner.groups]
        job.states = defaultdict(int)
        pieces = [Piece(job, context - 1, context + depth, samples=True)]
        drafts = Drafts({job: depth}, torch.zeros(1, depth, dtype=torch.int32, device="cpu")) if depth else None
        for count in (2, TIMED_STEPS):
            start = time.perf_counter()
            for _ in range(count):
                self.runner.launch(pieces, drafts)
            self.runner.wait()
        return (time.perf_counter() - start) / TIMED_STEPS


def _costs(trials: Trials, context: int, tokens: int, batch: int) -> dict[str, Any]:
    """A random draft agrees with no greedy answer, and a sampled answer repeats nothing.

    A bias for one token makes an answer repeat, and one for six makes it seem to.
    """
    seconds = {"plain": trials.step_seconds(context, 0), f"checking {DEPTH + 1}": trials.step_seconds(context, DEPTH)}
    greedy = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    sampled, repeating = replace(greedy, temperature=1, seed=0), replace(greedy, logit_bias={7: 100})
    one, many = [decode.prompts(trials.llm, 1, context)], [decode.prompts(trials.llm, batch, min(context, 16))]
    cases = {
        "lookup, output that repeats": (one, repeating, "lookup"),
        "lookup, nothing repeats": (one, sampled, "lookup"),
        "lookup, matches that mislead": (one, replace(sampled, logit_bias=dict.fromkeys(range(6), 100)), "lookup"),
        f"lookup, batch {batch}": (many, replace(greedy, max_tokens=max(tokens // 8, 8)), "lookup"),
    }
    if "draft" in trials.proposers:
        cases["draft, always wrong"] = one, greedy, "draft"
        cases[f"draft, batch {batch}"] = many, cases[f"lookup, batch {batch}"][1], "draft"
    for calls, params, kind in cases.values():  # compiles, and puts the prompt in the prefix cache
        most = 12 if calls is many else tokens if kind == "draft" else 96  # a draft catches up late, by other kernels
        trials.run(calls, replace(params, max_tokens=min(params.max_tokens, most)), kind)
    if "draft" in trials.proposers:
        lengths = 7, 7, min(7 + TIMED_STEPS, tokens)  # the difference leaves out what a request costs once
        _, short, long = (trials.run(one, replace(greedy, max_tokens=n), "draft", steady=True) for n in lengths)
        rounds = max((long["drafted"] - short["drafted"]) / DEPTH, 1)
        seconds[f"a round that drafts {DEPTH}"] = (long["seconds"] - short["seconds"]) / rounds
    alone = trials.run(one, greedy, None)["rate"]
    together = trials.median(*cases[f"lookup, batch {batch}"][:2], None)["rate"]
    rates = {
        name: trials.run(*case) | {"plain": alone} if case[0] is one else trials.median(*case) | {"plain": together}
        for name, case in progress(list(cases.items()), "Timing")
    }
    return {"seconds": seconds, "rates": rates}


def _acceptance(trials: Trials, params: SamplingParams) -> dict[str, Any]:
    """As the engine chooses its depths, and at a steady one, which shows what the proposer alone is worth."""
    results = {}
    for task, questions in progress(list(TASKS.items()), "Answering"):
        calls = [[trials.llm.encode_chat([{"role": "user", "content": question}])] for question in questions]
        plain = {"plain": trials.run(calls, params, None)["rate"]}
        for kind in trials.proposers:
            results[f"{task}, {kind}"] = trials.run(calls, params, kind) | plain
            results[f"{task}, {kind}, always {DEPTH}"] = trials.run(calls, params, kind, steady=True) | plain
    return results
