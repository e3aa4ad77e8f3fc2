"""Penalties, biases, stops, n, the checkpoint's defaults, and the scores of prompts."""

import random
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

import tilewright as tw
import tiny_models
from tilewright.engine.adjuster import Adjuster
from tilewright.engine.sampler import SCORED_AT_ONCE
from tiny_models import EOS, PLACES, llm_on, their_logits

GREEDY = tw.SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    torch.manual_seed(0)
    return tiny_models.save(folder, max_position_embeddings=700)


@pytest.fixture
def llm(model, folder):
    return tw.LLM(folder, device="cpu")


def assert_greedy_under_penalties(model, prompt, params, tokens):
    for count, logits in enumerate(their_logits(model, prompt + tokens[:-1], len(prompt))):
        before = torch.tensor([prompt + tokens[:count]])
        logits = RepetitionPenaltyLogitsProcessor(params.repetition_penalty or 1.0)(before, logits[None])[0]
        for token, times in Counter(tokens[:count]).items():
            logits[token] -= params.presence_penalty + times * params.frequency_penalty
        for token, bias in (params.logit_bias or {}).items():
            logits[token] += bias
        assert logits[tokens[count]] >= logits.max() - 1e-3


@pytest.mark.parametrize("place", PLACES)
def test_penalties_through_a_cache_far_too_small(model, folder, place):
    draw = random.Random(0)
    prompts = [draw.choices(range(256), k=draw.randint(1, 40)) for _ in range(16)]
    settings = {"repetition_penalty": (0.6, 1.8), "presence_penalty": (-1, 2), "frequency_penalty": (-0.05, 0.7)}
    settings["logit_bias"] = ({5: 4.0, 6: 5.0, 7: 4.5}, {"9": 6, 200: -100})
    chosen = [{name: draw.choice(values) for name, values in settings.items() if draw.random() < 0.5} for _ in prompts]
    params = [replace(GREEDY, max_tokens=draw.randint(1, 40), **options) for options in chosen]
    llm = llm_on(place, folder, max_length=80, cache_tokens=160, prefill_chunk=30, max_batch=5)
    for prompt, its_params, completion in zip(prompts, params, llm.generate(prompts, params), strict=True):
        assert_greedy_under_penalties(model, prompt, its_params, completion.token_ids)
    assert llm._loop.scheduler.preemptions > 0


@pytest.mark.parametrize("place", PLACES)
def test_a_token_that_ctrl_c_lost_is_not_counted(model, folder, place, monkeypatch):
    llm = llm_on(place, folder)
    params = replace(GREEDY, max_tokens=30, frequency_penalty=0.5, logit_bias={70: 9, 71: 9, 72: 9})
    stream = llm.stream([1, 2], params)
    for _ in range(3):
        next(stream)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(Adjuster, "upload", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
            llm.generate("b", GREEDY)
    list(stream)
    assert_greedy_under_penalties(model, [1, 2], params, stream.completion.token_ids)


def test_plain_requests_take_no_part_in_it(llm, monkeypatch):
    monkeypatch.setattr(Adjuster, "prepare", None)
    assert llm.generate("a", replace(GREEDY, repetition_penalty=1, logit_bias={}, logprobs=2, stop_token_ids=[3]))
    assert "_tensors" not in vars(llm._loop.model.sampler.adjuster)


def test_logprobs_are_the_models_own(llm, model):
    (completion,) = llm.generate([[1]], replace(GREEDY, max_tokens=1, logit_bias={9: 100}, logprobs=True))
    assert completion.token_ids == [9]
    assert completion.logprobs == pytest.approx([their_logits(model, [1], 1).log_softmax(-1)[0, 9].item()], abs=1e-4)


@pytest.mark.parametrize("place", PLACES)
def test_min_tokens_puts_off_every_stop_token(model, folder, place):
    eager = tw.SamplingParams(temperature=0, logit_bias={EOS: 50, 31: 100}, stop_token_ids=[31])
    found = llm_on(place, folder).generate(["a"] * 3, [replace(eager, min_tokens=count) for count in (0, 1, 7)])
    assert [(len(one.token_ids), one.token_ids[-1]) for one in found] == [(1, 31), (2, 31), (8, 31)]
    assert (found[0].text, found[0].finish_reason) == ("", "stop")


def test_ignore_eos_keeps_stop_token_ids_and_special_tokens_can_be_shown(llm):
    ends = replace(GREEDY, max_tokens=3, logit_bias={EOS: 100})
    assert llm.generate("a", ends)[0].text == ""
    assert llm.generate("a", replace(ends, skip_special_tokens=False))[0].text == "<end>" * 3
    assert llm.generate("a", replace(ends, stop_token_ids=[EOS]))[0].token_ids == [EOS]
    for name, value in {"stop_token_ids": [257], "logit_bias": {257: 1}}.items():
        with pytest.raises(ValueError, match=f"{name} has token id 257"):
            llm.generate("a", replace(GREEDY, **{name: value}))


def test_n_completions_take_the_seeds_that_follow(llm):
    params = replace(GREEDY, temperature=1, seed=2**64 - 2, n=3)
    found = llm.generate(["a", "b"], params)
    seeds = (2**64 - 2, 2**64 - 1, 0)
    assert found == [llm.generate(prompt, replace(params, n=1, seed=seed))[0] for prompt in "ab" for seed in seeds]
    places = sorted((index, one.index) for index, one in llm.as_completed(["a", "b"], params))
    assert places == [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2)]
    assert len({one.text for one in llm.generate("a", replace(params, seed=None))}) == 3
    with pytest.raises(ValueError, match="n is 3"):
        llm.stream("a", params)


def test_what_is_left_out_is_the_publishers(llm, folder, tmp_path, caplog):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    theirs = {"temperature": 0.6, "top_k": 4, "repetition_penalty": 1.5}
    tiny_models.edit_json(tmp_path / "generation_config.json", **theirs, top_p="high")
    published, params = tw.LLM(tmp_path, device="cpu"), tw.SamplingParams(max_tokens=20, seed=1)
    assert published.sampling_defaults == theirs
    assert "top_p is 'high'" in caplog.text
    assert published.generate("a", params) == llm.generate("a", replace(params, **theirs)) != llm.generate("a", params)
    assert published.generate("a", replace(params, temperature=1, top_k=0, repetition_penalty=1)) == llm.generate(
        "a", params
    )


@pytest.mark.parametrize("place", PLACES)
def test_prompt_logprobs_in_chunks_beside_cached_prefixes(model, folder, place):
    stem = random.Random(0).choices(range(256), k=320)
    prompts = [stem[:length] for length in (320, 1, 2, 301, 47, 300, 33)]
    scoring = replace(GREEDY, prompt_logprobs=True, max_tokens=30)
    params = [scoring, scoring, replace(scoring, max_tokens=0), replace(scoring, max_tokens=0, logprobs=2), GREEDY]
    params += [scoring, replace(scoring, top_logprobs=5)]
    llm = llm_on(place, folder, max_length=350, cache_tokens=384, prefill_chunk=300)
    llm.generate([stem], GREEDY)
    truth = their_logits(model, stem, 1).log_softmax(-1)
    for prompt, its_params, found in zip(prompts, params, llm.generate(prompts, params), strict=True):
        assert (len(found.token_ids), found.finish_reason) == (its_params.max_tokens, "length")
        if not its_params.prompt_logprobs:
            assert (found.prompt_logprobs, found.cached_tokens) == (None, 32)
            continue
        expected = truth[range(len(prompt) - 1), prompt[1:]].tolist()
        assert (found.prompt_logprobs[0], found.prompt_logprobs[1:]) == (None, pytest.approx(expected, abs=1e-4))
        if count := its_params.top_logprobs:
            best = truth[: len(prompt) - 1].topk(count)
            assert [list(place) for place in found.prompt_top_logprobs[1:]] == best.indices.tolist()
            assert list(found.prompt_top_logprobs[-1].values()) == pytest.approx(best.values[-1].tolist(), abs=1e-4)


def test_a_long_prompt_is_scored_a_few_rows_at_a_time(llm, monkeypatch):
    decoder, rows = llm._loop.model.decoder, []
    logits = decoder.logits
    monkeypatch.setattr(decoder, "logits", lambda residual: rows.append(len(residual)) or logits(residual))
    (found,) = llm.generate([[7] * 690], tw.SamplingParams(max_tokens=0, prompt_logprobs=True))
    assert (found.text, len(found.prompt_logprobs), max(rows)) == ("", 690, SCORED_AT_ONCE)


def test_prefix_hits_and_the_gaps_between_tokens_are_counted(llm):
    gaps, scheduler = [], llm._loop.scheduler
    llm._loop.on_token_gap = lambda seconds, count: gaps.extend([seconds] * count)
    assert [one.cached_tokens for one in llm.generate([[3] * 40], replace(GREEDY, n=3))] == [0, 32, 32]
    assert (scheduler.prefix_query_tokens, scheduler.prefix_hit_tokens) == (120, 64)
    assert len(gaps) == 3 * 11
    assert gaps.count(0) == scheduler.accepted_tokens  # those came in one step with the token before
