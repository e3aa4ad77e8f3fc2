"""A model with random weights writes what a grammar allows only if the masks are right."""

import json
import re
from dataclasses import replace
from typing import Annotated, Literal

import pytest
import torch
from pydantic import BaseModel, Field
from tokenizers import normalizers

import tilewright as tw
import tiny_models
from tilewright.engine import grammar, grammar_trial
from tiny_models import EOS, PLACES, llm_on

SAMPLED = tw.SamplingParams(max_tokens=100, seed=0)


class Pet(BaseModel):
    kind: Literal["cat", "dög"]
    age: Annotated[int, Field(ge=0, le=30)]
    tags: Annotated[list[Annotated[str, Field(max_length=2)]], Field(max_length=2)]
    model_config = {"extra": "forbid"}


CASES = [
    ({"json_schema": Pet}, Pet.model_validate_json),
    ({"regex": r"\d{3}/[a-cé]{4,20}"}, re.compile(r"[0-9]{3}/[a-cé]{4,20}").fullmatch),
    ({"choices": ["yes", "yes, but", 'n"o\n\x7f', "😀"]}, ["yes", "yes, but", 'n"o\n\x7f', "😀"].__contains__),
    (
        {"grammar": 'start: "(" start ")" | "x" | "y"'},
        lambda text: re.fullmatch(r"\(*[xy]\)*", text) and text.count("(") == text.count(")"),
    ),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    tiny_models.save(folder, vocab_size=320)  # padded past the tokenizer's 257
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return tw.LLM(folder, device="cpu")


@pytest.mark.parametrize("place", PLACES)
def test_each_kind_beside_plain_requests_through_a_small_cache(llm, folder, place):
    crowded = llm_on(place, folder, max_length=128, cache_tokens=192, prefill_chunk=20)
    params = [replace(SAMPLED, n=4, presence_penalty=0.1 * (i % 2), **case) for i, (case, _) in enumerate(CASES)]
    plain = replace(SAMPLED, max_tokens=30)
    beside, *found = crowded.generate(["a" * 13] * 5, [plain, *params])
    assert beside == llm.generate("a" * 13, plain)[0]
    for index, completion in enumerate(found):
        assert (completion.finish_reason, max(completion.token_ids)) == ("stop", EOS)
        assert CASES[index // 4][1](completion.text)
    assert found == llm.generate(["a" * 13] * 4, params)
    assert crowded._loop.scheduler.preemptions > 0


def test_masks_are_made_after_the_forward_pass_is_launched(folder, monkeypatch):
    llm, events = tw.LLM(folder, device="cpu"), []
    for owner, name in ((llm._loop.model, "forward"), (llm._loop.scheduler, "commit"), (llm._engine.grammars, "fill")):
        work = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, name=name, work=work: events.append(name) or work(*given))
    tiny_models.as_on_a_gpu(llm).generate("a", replace(SAMPLED, max_tokens=3, regex="a+", min_tokens=3))
    assert events == ["forward", "fill", *["forward", "commit", "fill"] * 2, "commit"]


def test_json_mode_writes_an_object(llm):
    closing = {tiny_models.byte_tokenizer().encode(mark)[0]: 6 for mark in '"}]'}
    for completion in llm.generate("a", replace(SAMPLED, json_schema={"type": "object"}, n=5, logit_bias=closing)):
        assert isinstance(json.loads(completion.text), dict)


def test_stop_tokens_come_only_where_the_text_may_end(llm):
    def text(**options):
        (completion,) = llm.generate("a", replace(SAMPLED, regex="a{3,9}", **options))
        return completion.text, completion.finish_reason

    assert text(logit_bias={EOS: 100}) == ("aaa", "stop")
    assert text(logit_bias={EOS: 100}, min_tokens=5) == ("aaaaa", "stop")
    assert (
        text(logit_bias={EOS: 100}, min_tokens=50) == text(logit_bias={EOS: 100}, ignore_eos=True) == ("a" * 9, "stop")
    )
    assert text(logit_bias={31: 100}, stop_token_ids=[31]) == ("aaa", "stop")
    assert text(max_tokens=2) == ("aa", "length")


def test_text_that_the_tokenizer_would_change_is_written_as_it_is(tmp_path):
    tiny_models.save(tmp_path, vocab_size=320)
    tokenizer = tiny_models.byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    tokenizer.save_pretrained(tmp_path)
    llm = tw.LLM(tmp_path, device="cpu")
    for text in ("<think>a</think>", f"a {tokenizer.eos_token} b", "cafe\u0301 noir"):
        constraints = {"choices": [text]}, {"regex": re.escape(text)}, {"json_schema": {"const": text}}
        chosen, matched, quoted = llm.generate(["a"] * 3, [replace(SAMPLED, **each) for each in constraints])
        assert chosen.text == matched.text == json.loads(quoted.text) == text


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "((a{1000}){1000}){1000}"},
        {"grammar": 'start: "a"{1000000000}'},
        {"json_schema": {"type": "string", "pattern": "^a{1000000000}$"}},
    ],
)
def test_a_long_fixed_text_is_not_worked_out_ahead(llm, constraint):
    assert llm.generate("a", replace(SAMPLED, max_tokens=4, **constraint))[0].text.endswith("aaa")


def test_a_tokenizer_with_more_tokens_than_the_model(tmp_path):
    tiny_models.save(tmp_path)
    tokenizer = tiny_models.byte_tokenizer()
    tokenizer.add_tokens([f"word{index}" for index in range(70)])
    tokenizer.save_pretrained(tmp_path)
    (completion,) = tw.LLM(tmp_path, device="cpu").generate("a", replace(SAMPLED, regex="[a-z]{4}[0-9]"))
    assert re.fullmatch("[a-z]{4}[0-9]", completion.text)


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json_schema": {"type": "text"}}, "json_schema cannot be used.*text"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"enum": list(range(60_000))}}, "the limit is 262,144"),
        ({"grammar": "start: a0\n" + "".join(f"a{i}: a{i + 1}\n" for i in range(15_000))}, "too deeply"),
        ({"regex": "(a"}, "regex cannot be used.*unclosed group"),
        ({"regex": "(?=a)a"}, "look-around"),
        ({"regex": r"[^\s\S]"}, "no text matches it"),
        ({"grammar": "start: absent"}, 'unknown name: "absent"'),
    ],
)
def test_a_bad_grammar_is_refused_before_anything_runs(llm, constraint, cause):
    steps = llm._loop.scheduler.steps
    with pytest.raises(ValueError, match=cause):
        llm.generate(["a", "b"], [SAMPLED, replace(SAMPLED, **constraint)])
    assert llm._loop.scheduler.steps == steps


def test_a_large_grammar_is_used_unless_it_is_slow_to_compile(llm, monkeypatch):
    words = [f"word {number}" for number in range(2000)]
    assert llm.generate("a", replace(SAMPLED, choices=words))[0].text in words
    monkeypatch.setattr(grammar_trial, "TRIAL_SECONDS", 0.5)
    with pytest.raises(ValueError, match=r"takes over 0\.5 s to compile"):
        llm.generate("a", replace(SAMPLED, regex="a?" * 50_000))


def test_one_constraint_at_a_time():
    with pytest.raises(ValueError, match="regex and choices are set"):
        tw.SamplingParams(regex="a", choices=["a"])


def test_a_grammar_that_leads_nowhere_fails_alone(llm):
    stuck = replace(SAMPLED, grammar='start: /[ab]/ endless\nendless: endless "c"')
    results = dict(llm.as_completed(["a", "a"], [stuck, replace(SAMPLED, regex="a{9}")]))
    assert (type(results[0]), results[1].text) == (grammar.GrammarError, "a" * 9)


def test_ctrl_c_while_a_mask_is_made_loses_nothing(llm, monkeypatch):
    params = replace(SAMPLED, regex="ab[0-9]{3}cdef")
    stream = llm.stream("a", params)
    text = next(stream) + next(stream) + next(stream)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(grammar, "fill_next_token_bitmask_par", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        llm.generate("b", SAMPLED)
    assert text + "".join(stream) == llm.generate("a", params)[0].text


def test_jobs_share_a_few_builds_of_a_grammar_and_none_for_ever(llm, monkeypatch):
    monkeypatch.setattr(grammar, "SECONDS_FOR_BUILDS", 1e6)
    monkeypatch.setattr(grammar, "SECONDS_A_USE", 1e6)
    count = grammar.MOST_BUILDS * grammar.FEWEST_USES
    builds = [job.guide.build for job in llm._engine.jobs("a", replace(SAMPLED, regex="shared", n=count + 1))]
    assert len(set(builds[: grammar.MOST_BUILDS])) == len(set(builds[:count])) == grammar.MOST_BUILDS
    assert builds[count] not in builds[:count]


def test_compiled_grammars_are_kept_but_only_so_many_and_within_a_scope(llm):
    def start(number, scope=b""):
        return llm._engine.grammars.guide(tw.SamplingParams(regex=str(number)), scope=scope).grammar

    first = start(0)
    assert start(0) is first is not start(0, b"another client's")
    for number in range(1, grammar.CACHED_GRAMMARS + 1):
        start(number)
    assert start(0) is not first
