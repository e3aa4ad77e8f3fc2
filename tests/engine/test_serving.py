"""What a server or a trainer asks of the engine: warming up, the cache's size, hangs, and new weights."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
import tiny_models
from tilewright.engine import core, placement
from tilewright.engine.settings import Settings
from tilewright.engine.warm_up import warm_up
from tilewright.models.checkpoint import Checkpoint
from tilewright.runtime import cache

GREEDY = tw.SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
KINDS = [{}, {}, {"logprobs": True}, {"logprobs": 3}, {"presence_penalty": 1}, {"regex": "[a-z]+"}, {"min_tokens": 1}]
KINDS += [{"prompt_logprobs": True}, {"prompt_logprobs": True, "logprobs": 1}, {"temperature": 1, "top_p": 0.5}]


def run_all_sorts(llm, rounds):
    draw = random.Random(0)
    for _ in range(rounds):
        count, longest = draw.choice([1, 2, 3, 7, 20]), min(draw.choice([3, 40, 300, 10**6]), llm.max_length - 10)
        prompts = [draw.choices(range(256), k=draw.randint(1, longest)) for _ in range(count)]
        kinds = draw.sample(KINDS, 2)
        llm.generate(prompts, [replace(GREEDY, max_tokens=draw.randint(1, 4), **draw.choice(kinds)) for _ in prompts])


@pytest.mark.parametrize("has_draft", [False, True])
def test_warming_up_meets_every_shape_of_graph(tmp_path, has_draft):
    tiny_models.save(tmp_path, num_hidden_layers=1, max_position_embeddings=600)
    options = {"max_batch": 2, "max_length": 60, "speculate": tmp_path} if has_draft else {"max_batch": 8}
    llm, keys = tw.LLM(tmp_path, device="cpu", prefill_chunk=128, **options), set()
    runner, speculator = llm._loop.model, llm._loop.speculator
    expected = tiny_models.as_on_a_gpu(llm).generate("a", GREEDY)
    runner.graphs = runner.sampler.graphs = SimpleNamespace(run=lambda key, work, *given: keys.add(key) or work(*given))
    if has_draft:
        speculator.proposer.runner.graphs = runner.graphs
    llm._loop.between_steps(lambda: warm_up(runner, speculator))
    warm = keys.copy()
    run_all_sorts(llm, 4 if has_draft else 12)
    for count in (1, 2, 3):
        llm.generate(["abcde" * 4] * count, replace(GREEDY, max_tokens=20, logit_bias={7: 100}))
        llm.generate(["abcde" * 4] * count, GREEDY)
    assert llm._loop.scheduler.accepted_tokens > 0
    assert keys == warm
    assert llm.generate("a", GREEDY) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"quantize": "int8", "cache_dtype": "fp8"}], ids=["plain", "quantized"])
def test_nothing_is_compiled_or_captured_after_warming_up(tmp_path, monkeypatch, options):
    shape = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    tiny_models.save(tmp_path, max_position_embeddings=9000, **shape)
    llm, built, build = tw.LLM(tmp_path, dtype="bfloat16", **options), [], cache.build
    llm._engine.warm_up()
    runner = llm._loop.model
    graphs = len(runner.graphs), len(runner.sampler.graphs)
    monkeypatch.setattr(cache, "build", lambda name, *rest: built.append(name) or build(name, *rest))
    run_all_sorts(llm, 60)
    assert (built, len(runner.graphs), len(runner.sampler.graphs)) == ([], *graphs)


def test_the_cache_takes_its_share_of_a_gpu_and_fp8_doubles_it(tmp_path, monkeypatch):
    tiny_models.save(tmp_path, max_position_embeddings=100_000)
    monkeypatch.setattr(placement, "free_bytes", lambda device: 10**9)

    def tokens(device, **options):
        return (
            16 * placement.Plan.of(Checkpoint(tmp_path), Settings(tmp_path, **options)).fit(torch.device(device)).pages
        )

    token_bytes = 2 * 2 * 2 * 32 * 4
    assert tokens("cuda") == 196608
    assert 0.89e9 < tokens("cuda", gpu_memory_share=0.9) * token_bytes < 0.9e9
    assert 0.89e9 < tokens("cuda", gpu_memory_share=0.9, cache_dtype="fp8") * token_bytes / 4 < 0.9e9
    assert tokens("cuda", gpu_memory_share=0.9, max_batch=2) == 200_000
    assert tokens("cuda", gpu_memory_share=0.9, cache_tokens=4096) == 4096
    assert tokens("cpu", gpu_memory_share=0.9) == tokens("cpu")


def test_the_cache_dtype_and_the_revision_reach_the_model(tmp_path):
    tiny_models.save(tmp_path)
    llm = tw.LLM(tmp_path, device="cpu", cache_dtype="fp8")
    assert llm._loop.model.cache.dtype == torch.float8_e4m3fn
    assert len(llm.generate("a", GREEDY)[0].token_ids) == GREEDY.max_tokens
    with pytest.raises(ValueError, match="revision is 'v2'"):
        tw.LLM(tmp_path, revision="v2")


def test_a_step_that_hangs_shows_until_it_ends(tmp_path, monkeypatch):
    tiny_models.save(tmp_path)
    llm, stuck, freed = tw.LLM(tmp_path, device="cpu"), threading.Event(), threading.Event()
    launch = llm._loop.model.launch
    llm._loop.model.launch = lambda *step: (stuck.set(), freed.wait(60), launch(*step))[2]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(llm.generate, "a", GREEDY)
        stuck.wait(60)
        early = llm._engine.hang
        monkeypatch.setitem(core.HANG_SECONDS, "cpu", 0)
        late = llm._engine.hang
        freed.set()
    assert (early, llm._engine.hang) == (None, None)
    assert "a step has been running" in late


@pytest.mark.parametrize("options", [{}, {"tie_word_embeddings": True}, {"family": "qwen2"}], ids=str)
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_new_weights_act_as_a_fresh_load_does(tmp_path, fast_device, options, quantize):
    tiny_models.save(tmp_path / "old", **options)
    trained = tiny_models.save(tmp_path / "new", **options).requires_grad_()
    llm, prompts = tw.LLM(tmp_path / "old", device=fast_device, quantize=quantize), ["a" * 270, "b"]
    before = llm.generate(prompts, GREEDY)
    llm.update_weights(trained.to(fast_device).named_parameters())
    after = llm.generate(prompts, GREEDY)
    assert after == tw.LLM(tmp_path / "new", device=fast_device, quantize=quantize).generate(prompts, GREEDY) != before
    assert after[0].cached_tokens == 0


def test_a_bad_update_changes_nothing_and_an_open_stream_goes_on(tmp_path, fast_device):
    model = tiny_models.save(tmp_path)
    llm, good = tw.LLM(tmp_path, device=fast_device), ("lm_head.weight", torch.zeros(257, 64))
    (expected,) = llm.generate("a", GREEDY)
    for bad in [("norm", torch.ones(64)), ("model.norm.weight", torch.ones(63)), ("model.norm.weight", [1.0] * 64)]:
        with pytest.raises((ValueError, TypeError), match="norm"):
            llm.update_weights([good, bad])
    stream = llm.stream("a", GREEDY)
    first = next(stream)
    llm.update_weights(dict(list(model.state_dict().items())[:3]))
    assert first + "".join(stream) == expected.text
    llm.close()
    with pytest.raises(ValueError, match="closed"):
        llm.update_weights([good])
