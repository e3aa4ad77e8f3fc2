"""Speculation gives the tokens that a plain engine gives, and drafts only where that pays."""

import copy
import json
import random
import re
from dataclasses import replace

import pytest
import torch

import command_line
import family_models
import tilewright as tw
import tiny_models
from family_models import HYBRID
from tilewright.bench import decode
from tilewright.engine import placement, speculation
from tilewright.engine.request import Drafts

GREEDY = tw.SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)
MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"], "pad_token_id": None}
LONG = {"original_max_position_embeddings": 45, "rope_parameters": family_models.LONG}
MODELS = {  # each has its config, and the engine's options
    "llama": ({}, {}),
    "quantized": ({"hidden_size": 128, "intermediate_size": 128}, {"quantize": "int8"}),
    "windows": ({"family": "gemma3_text", "tie_word_embeddings": False, **MIXED}, {}),
    "recurrent": ({"family": "qwen3_5_text", "pad_token_id": None, **HYBRID}, {}),
    "longrope": ({"family": "phi3", "pad_token_id": None, "head_dim": 16, **LONG}, {}),
    "experts": ({"family": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}, {}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each model, and a draft that is the same but for some noise."""
    root = tmp_path_factory.mktemp("models")
    for name, (config, _) in MODELS.items():
        torch.manual_seed(0)
        model = tiny_models.save(root / name, **copy.deepcopy(config))
        model.lm_head.weight.add_(torch.randn_like(model.lm_head.weight), alpha=0.015)
        model.save_pretrained(root / f"{name}-draft")
        tiny_models.byte_tokenizer().save_pretrained(root / f"{name}-draft")
    return root


@pytest.fixture
def always(monkeypatch):
    """It drafts whenever it can."""
    monkeypatch.setattr(speculation, "WORTHWHILE", 0)


class Scripted:
    """Knows the answers, and spoils a share of their tokens."""

    deepest, cost = 7, 0.0

    def __init__(self, prompts, completions, spoiled):
        self.answers = {tuple(prompt): each.token_ids for prompt, each in zip(prompts, completions, strict=True)}
        self.spoiled, self.draw = spoiled, random.Random(0)

    def evidence(self, job):
        return 1

    def propose(self, depths):
        rows = []
        for job in depths:
            rest = self.answers[tuple(job.tokens[: job.prompt_length])][len(job.tokens) - job.prompt_length :] + [0] * 7
            rows.append([(token + (self.draw.random() < self.spoiled)) % 257 for token in rest[: max(depths.values())]])
        return Drafts(depths, torch.tensor(rows, dtype=torch.int32))

    def start_over(self):
        pass


def random_requests(draw, count):
    stem = draw.choices(range(256), k=40)
    prompts = [[*stem[: draw.randrange(40)], index] * draw.randint(1, 2) for index in range(count)]
    options = [
        {"temperature": 0.3, "top_k": 20},
        {"temperature": 1.0, "top_p": 0.9},
        {"top_logprobs": 2},
        {"logprobs": True, "prompt_logprobs": True},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.7},
        {"presence_penalty": -2.0, "logit_bias": {5: 2.0}},
        {"stop_token_ids": draw.sample(range(256), 25), "min_tokens": draw.randrange(9)},
        {"stop": draw.sample("abcdefghijklmnopqrstuvwxyz", 10)},
        {"regex": "([a-m]{3} [0-9]+,){2,3}", "ignore_eos": False},
    ]
    each = ({key: value for chosen in draw.sample(options, 3) for key, value in chosen.items()} for _ in prompts)
    return prompts, [replace(GREEDY, max_tokens=draw.randint(9, 40), seed=draw.randrange(99), **some) for some in each]


def assert_same(ours, plain):
    for one, other in zip(ours, plain, strict=True):
        assert (one.token_ids, one.text, one.finish_reason) == (other.token_ids, other.text, other.finish_reason)
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)
        assert [list(top) for top in one.top_logprobs or ()] == [list(top) for top in other.top_logprobs or ()]


def totals(completions):
    return sum(each.accepted_tokens for each in completions), sum(each.drafted_tokens for each in completions)


def check_a_random_mix(folders, place, model, proposer, seed, **options):
    draw, options = random.Random(seed), MODELS[model][1] | options | {"max_length": 128, "max_batch": 4}
    prompts, params = random_requests(draw, 7)
    plain = tiny_models.llm_on(place, folders / model, speculate=False, **options).generate(prompts, params)
    options |= {"cache_tokens": draw.choice([128, 160]), "prefill_chunk": draw.choice([13, 64])}
    speculate = folders / f"{model}-draft" if proposer == "draft" else "lookup"
    llm = tiny_models.llm_on(place, folders / model, speculate=speculate, **options)
    if spoiled := {"good": 0.15, "wrong": 1}.get(proposer):
        llm._loop.speculator.proposer = Scripted(prompts, plain, spoiled)
    assert_same(ours := llm.generate(prompts, params), plain)
    accepted, drafted = totals(ours)
    assert drafted > 0
    assert accepted == 0 if proposer == "wrong" else 0 < accepted < drafted
    # These find the answers in the prefix cache, where a rejected draft would show.
    again = [prompt + each.token_ids[:-1] for prompt, each in zip(prompts, plain, strict=True)]
    llm._loop.speculator = None
    scored = replace(GREEDY, max_tokens=1, logprobs=True)
    found = llm.generate(again[::-1], scored)
    llm._loop.between_steps(lambda: None)  # which empties it
    assert_same(found, llm.generate(again[::-1], scored))
    assert llm._loop.scheduler.pool.free_pages == llm._loop.scheduler.pool.pages


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("proposer", ["good", "wrong", "draft"])
@pytest.mark.parametrize("model", MODELS)
def test_any_mix_of_requests_gets_the_same_tokens(folders, model, proposer):
    place = tiny_models.PLACES[(len(model) + len(proposer)) % 2]
    check_a_random_mix(folders, place, model, proposer, seed=f"{place} {model} {proposer}")


@pytest.mark.gpu
@pytest.mark.usefixtures("always")
@pytest.mark.parametrize("proposer", ["good", "wrong", "draft"])
@pytest.mark.parametrize("model", ["windows", "recurrent", "experts"])
def test_on_a_gpu_too(folders, model, proposer):
    check_a_random_mix(folders, "cuda", model, proposer, seed=proposer)


@pytest.mark.gpu
@pytest.mark.usefixtures("always")
@pytest.mark.parametrize(("model", "options"), [("llama", {"cache_dtype": "fp8"}), ("experts", {"quantize": "int8"})])
def test_half_precision_scores_drafts_as_it_does_single_tokens(tmp_path, model, options):
    """It takes other kernels than float32. The drafts are all wrong or all right, and some rows are only padding."""
    tiny_models.save(tmp_path, hidden_size=256, intermediate_size=256, head_dim=64, **MODELS[model][0])
    llm, prompts = tw.LLM(tmp_path, dtype="float16", **options), [[1], [2, 3], [4] * 30]
    params = [replace(GREEDY, max_tokens=count, regex="(abcde){9}", logprobs=True) for count in (9, 20, 40)]
    exact = tw.LLM(tmp_path, device="cpu", quantize=options.get("quantize"), speculate=False).generate(prompts, params)

    def error(completions):
        ours, theirs = (torch.tensor([x for each in side for x in each.logprobs]) for side in (completions, exact))
        return (ours - theirs).abs().quantile(0.9)  # a rounding may change an expert

    speculator, llm._loop.speculator = llm._loop.speculator, None
    plain, llm._loop.speculator = error(llm.generate(prompts, params)), speculator
    for spoiled in (0, 1):
        speculator.proposer = Scripted(prompts, exact, spoiled)
        assert totals(ours := llm.generate(prompts, params))[1] > 40
        assert error(ours) < 2 * plain


@pytest.mark.parametrize("place", tiny_models.PLACES)
def test_lookup_is_the_default_and_takes_a_run_in_few_steps(folders, place):
    llm, params = tiny_models.llm_on(place, folders / "llama"), replace(GREEDY, max_tokens=90, regex="(abcde){18}")
    (first,), (second,) = (llm.generate("a", params) for _ in range(2))
    assert first.text == "abcde" * 18
    assert first.accepted_tokens == first.drafted_tokens > 60
    assert (second.drafted_tokens, second.accepted_tokens) == (first.drafted_tokens, first.accepted_tokens)
    assert llm._loop.scheduler.steps < 2 * 30
    assert llm._loop.scheduler.accepted_tokens == 2 * first.accepted_tokens


def test_drafts_that_fail_become_rare_and_a_large_batch_has_none(folders):
    llm, params = tiny_models.llm_on("ahead", folders / "llama"), replace(GREEDY, max_tokens=120, temperature=1, seed=0)
    llm._loop.speculator.proposer = Scripted([[1]], llm.generate([[1]], params), spoiled=1)
    assert 0 < totals(llm.generate([[1]], params))[1] < 30
    llm._loop.speculator.proposer.spoiled = 0
    assert totals(llm.generate([[1]], params))[0] > 90
    assert totals(llm.generate([[1]] * 17, replace(params, max_tokens=6))) == (0, 0)


def test_a_draft_reads_a_long_prompt_only_once_the_answer_is_long(tmp_path):
    tiny_models.save(tmp_path, max_position_embeddings=700, num_hidden_layers=1)
    llm = tw.LLM(tmp_path, device="cpu", speculate=tmp_path)
    short, long = (llm.generate([[1] * 600], replace(GREEDY, max_tokens=count))[0] for count in (10, 30))
    assert short.drafted_tokens == 0 < long.accepted_tokens


def test_a_draft_shares_the_random_numbers(folders):
    llm = tw.LLM(folders / "llama", device="cpu", speculate=folders / "llama")
    accepted, drafted = totals(llm.generate("a", replace(GREEDY, temperature=2)))
    assert accepted == drafted > 25


@pytest.mark.parametrize("vocabulary", [257, 400])
def test_either_head_may_be_padded(tmp_path, vocabulary, always):
    tiny_models.save(tmp_path / "model", vocab_size=vocabulary)
    tiny_models.save(tmp_path / "draft", vocab_size=656 - vocabulary, max_position_embeddings=20)  # 256 lacks a token
    params = replace(GREEDY, temperature=1, seed=0)
    ours = tw.LLM(tmp_path / "model", device="cpu", speculate=tmp_path / "draft").generate("a", params)
    assert ours == tw.LLM(tmp_path / "model", device="cpu", speculate=False).generate("a", params)
    assert ours[0].drafted_tokens > 0


def test_a_draft_that_cannot_serve_is_refused_with_the_reason(folders, tmp_path, monkeypatch):
    def refusal(kind, speculate):
        with pytest.raises(kind) as caught:
            tw.LLM(folders / "llama", device="cpu", speculate=speculate)
        return str(caught.value)

    assert "'lookup', a draft model, or False" in refusal(TypeError, True)
    assert "speculate must be" in refusal(OSError, tmp_path / "missing")
    tiny_models.save(tmp_path, tokenizer=False, vocab_size=300, hidden_size=512)
    assert "another vocabulary than the model: it has 300 tokens" in refusal(ValueError, tmp_path)
    tokenizer = tiny_models.byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path)
    assert "only its tokenizer has '<new>' as 257" in refusal(ValueError, tmp_path)
    tiny_models.byte_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(placement, "free_bytes", lambda device: 2 * 10**6)
    assert "the draft does not fit beside the model" in refusal(MemoryError, tmp_path)


def test_the_command_shows_acceptance(folders):
    arguments = "generate", "a", "--model", folders / "llama", "--device", "cpu", "--regex", "(abc){20}"
    drafted, plain = command_line.run(*arguments), command_line.run(*arguments, "--speculate", "off")
    assert drafted.out == plain.out
    assert re.search(r"; \d+ of \d+ drafted tokens accepted \(9\d%\)", drafted.err)
    assert "drafted" not in plain.err


def test_the_benchmark_gives_costs_for_shapes_and_acceptance_for_checkpoints(monkeypatch, tmp_path):
    monkeypatch.setitem(decode.SHAPES, "small", decode.shape(128, 96, 1, 2, 1, 500))
    tiny_models.save(tmp_path, max_position_embeddings=600, num_hidden_layers=1)
    for model, case in (("small", "a round that drafts 4"), (tmp_path, "editing, draft, always 4")):
        options = "--model", model, "--draft", model, "--tokens", 8, "--device", "cpu", "--json"
        (tmp_path / "run.json").write_text(printed := command_line.run("bench", "speculate", *options).out)
        assert case in command_line.run("bench", "report", tmp_path / "run.json").out
    assert json.loads(printed)["tasks"][case]["accepted"] == 2 * 4
