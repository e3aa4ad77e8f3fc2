from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import tilewright as tw
import tiny_models
from tilewright.engine.loop import EngineError

GREEDY = tw.SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)


@pytest.fixture
def model(tmp_path):
    return tiny_models.save(tmp_path)


@pytest.fixture
def llm(model, tmp_path, fast_device):
    with tw.LLM(tmp_path, device=fast_device, max_length=64, cache_tokens=128) as llm:
        yield llm
        assert llm._loop.scheduler.pool.free_pages == 128 // 16


def test_greedy_tokens_and_logprobs_are_transformers(model, tmp_path, device):
    prompt = [5, 6, 7]
    (completion,) = tw.LLM(tmp_path, device=device).generate([prompt], replace(GREEDY, max_tokens=4, logprobs=True))
    best = tiny_models.their_logits(model, prompt + completion.token_ids[:-1], len(prompt)).log_softmax(-1).max(-1)
    assert completion.token_ids == best.indices.tolist()
    assert completion.logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


def test_the_likeliest_tokens_are_transformers(model, tmp_path, device):
    params = [replace(GREEDY, max_tokens=3, temperature=1, top_logprobs=count) for count in (5, 0, 20)]
    completions = tw.LLM(tmp_path, device=device).generate([[5, 6, 7]] * 3, params)
    assert completions[1].top_logprobs is completions[1].logprobs is None
    for completion, count in zip(completions[::2], (5, 20), strict=True):
        expected = tiny_models.their_logits(model, [5, 6, 7, *completion.token_ids[:-1]], 3).log_softmax(-1)
        assert len(completion.logprobs) == 3
        for found, row in zip(completion.top_logprobs, expected, strict=True):
            assert list(found) == row.topk(count).indices.tolist()
            assert list(found.values()) == pytest.approx(row.topk(count).values.tolist(), abs=1e-4)


def test_a_dead_model_fails_every_request_from_then_on(llm, monkeypatch):
    def fault(pieces):
        raise EngineError("the GPU has failed")

    running = llm.stream("one", GREEDY)
    next(running)
    monkeypatch.setattr(llm._loop.model, "launch", fault)
    with pytest.raises(RuntimeError, match="the GPU has failed"):
        llm.generate(["two"], GREEDY)
    monkeypatch.undo()
    for request in (running, llm.stream("three", GREEDY)):
        with pytest.raises(RuntimeError, match="the GPU has failed"):
            list(request)


def test_each_prompt_has_its_own_params_and_place(llm):
    prompts, params = ["one", [1, 2, 3], "three"], [replace(GREEDY, max_tokens=n) for n in (1, 20, 5)]
    together = llm.generate(prompts, params)
    assert together == [llm.generate([prompt], each)[0] for prompt, each in zip(prompts, params, strict=True)]
    assert [len(completion.token_ids) for completion in together] == [1, 20, 5]
    assert llm.generate([]) == []


def test_a_stream_joins_to_the_decoded_tokens(llm):
    params = replace(GREEDY, temperature=1, seed=3)
    (completion,) = llm.generate("héllo", params)
    stream = llm.stream("héllo", params)
    assert "".join(stream) == completion.text
    assert stream.completion == completion
    decoded = tiny_models.byte_tokenizer().decode(completion.token_ids, skip_special_tokens=True)
    assert completion.text == decoded.rstrip("\N{REPLACEMENT CHARACTER}")


def test_chat_goes_through_the_template(llm):
    assert llm.chat([{"role": "user", "content": "Hi"}], GREEDY) == llm.generate("[user]Hi>", GREEDY)[0]
    with pytest.raises(ValueError, match="messages must be"):
        llm.chat("Hi")


def test_every_stop_token_of_the_generation_config_stops(llm, tmp_path):
    tokens = llm.generate("a", GREEDY)[0].token_ids
    tiny_models.edit_json(tmp_path / "generation_config.json", eos_token_id=[tiny_models.EOS, tokens[3]])
    stopping = tw.LLM(tmp_path, device=llm.device)
    (completion,) = stopping.generate("a", replace(GREEDY, ignore_eos=False))
    assert (completion.token_ids, completion.finish_reason) == (tokens[: tokens.index(tokens[3]) + 1], "stop")
    assert stopping.generate("a", GREEDY)[0].token_ids == tokens


def test_a_stop_string_ends_the_text_before_it(llm):
    text = llm.generate("a", GREEDY)[0].text
    (completion,) = llm.generate("a", replace(GREEDY, stop=text[5:8]))
    assert (completion.text, completion.finish_reason) == (text.partition(text[5:8])[0], "stop")


def test_max_length_ends_a_completion_and_refuses_a_prompt(llm):
    (completion,) = llm.generate([[1] * 60], GREEDY)
    assert (len(completion.token_ids), completion.finish_reason) == (4, "length")
    with pytest.raises(ValueError, match="too long: 64 tokens, where max_length is 64"):
        llm.stream([1] * 64)


def test_a_seed_repeats_and_no_seed_follows_torch(llm):
    def tokens(seed, torch_seed):
        torch.manual_seed(torch_seed)
        return llm.generate("a", replace(GREEDY, temperature=1, seed=seed))[0].token_ids

    assert tokens(0, 1) == tokens(0, 2) != tokens(1, 1)
    assert tokens(None, 1) == tokens(None, 1) != tokens(None, 2)


def test_open_streams_and_threads_do_not_disturb_each_other(llm):
    expected = [completion.text for completion in llm.generate(["a", "b"], GREEDY)]
    paused = llm.stream("a", GREEDY)
    first = next(paused)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, GREEDY)[0].text, "ab")) == expected
    assert first + "".join(paused) == expected[0]


def test_paused_streams_that_fill_the_cache_hold_nobody_up(llm):
    prompts = ["a" * 50, "b" * 50]
    streams = [llm.stream(prompt, GREEDY) for prompt in prompts]
    firsts = [next(stream, "") for stream in streams]
    expected = llm.generate(prompts, GREEDY)
    assert [first + "".join(rest) for first, rest in zip(firsts, streams, strict=True)] == [c.text for c in expected]


def test_a_dropped_stream_gives_its_pages_back(llm):
    stream = llm.stream("a", GREEDY)
    next(stream)
    assert llm._loop.scheduler.pool.free_pages < 8
    del stream
    assert llm._loop.scheduler.pool.free_pages == 8


@pytest.mark.parametrize(
    ("prompts", "error", "message"),
    [
        ("", ValueError, "the prompt is empty"),
        ([[1, 257]], ValueError, "token id 257"),
        ([[-1]], ValueError, "token id -1"),
        ([b"Hello"], TypeError, "not b'Hello'"),
        ([1, 2], TypeError, "generate takes a list of prompts"),
        ("\udcff", ValueError, "surrogates not allowed"),
    ],
)
def test_bad_prompts_are_named(llm, prompts, error, message):
    with pytest.raises(error, match=message):
        llm.generate(prompts)


def test_inference_mode_on_either_side(model, tmp_path, fast_device):
    with torch.inference_mode():
        llm = tw.LLM(tmp_path, device=fast_device)
        inside = llm.generate("a", GREEDY)
    assert llm.generate("a", GREEDY) == inside


def test_a_closed_llm_says_so(llm):
    llm.close()
    with pytest.raises(ValueError, match="closed"):
        llm.generate("a")


@pytest.mark.gpu
def test_closing_frees_the_card(model, tmp_path):
    tw.LLM(tmp_path).close()
    before = torch.cuda.memory_allocated()
    with tw.LLM(tmp_path) as llm:
        assert torch.cuda.memory_allocated() > before
    assert llm.device.type == "cuda"
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize(
    "params",
    [{"max_tokens": 0}, {"temperature": -1}, {"temperature": torch.nan}, {"top_p": 1.5}, {"top_k": 0.5}, {"stop": ""}],
)
def test_bad_params_are_named(params):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(params))} is"):
        tw.SamplingParams(**params)
