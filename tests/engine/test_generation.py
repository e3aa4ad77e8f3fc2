import inspect
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import tilewright as tw
import tiny_models
from tilewright.engine.loop import EngineError

GREEDY = tw.SamplingParams(max_tokens=24, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    torch.manual_seed(0)
    return tiny_models.save(folder)


@pytest.fixture
def llm(model, folder, fast_device):
    with tw.LLM(folder, device=fast_device, max_length=64, cache_tokens=128) as llm:
        yield llm
        assert llm._loop.scheduler.pool.free_pages == 128 // 16


def test_tokens_logprobs_and_the_likeliest_are_transformers(model, folder, device):
    sampled = replace(GREEDY, max_tokens=2, temperature=1)
    params = [replace(sampled, logprobs=5), sampled, replace(sampled, temperature=0, top_logprobs=20)]
    completions = tw.LLM(folder, device=device).generate([[5, 6, 7]] * 3, params)
    assert completions[1].top_logprobs is completions[1].logprobs is None
    for completion, count in zip(completions[::2], (5, 20), strict=True):
        expected = tiny_models.their_logits(model, [5, 6, 7, *completion.token_ids[:-1]], 3).log_softmax(-1)
        assert completion.logprobs == pytest.approx(expected[range(2), completion.token_ids].tolist(), abs=1e-4)
        for found, row in zip(completion.top_logprobs, expected, strict=True):
            assert list(found) == row.topk(count).indices.tolist()
            assert list(found.values()) == pytest.approx(row.topk(count).values.tolist(), abs=1e-4)
    assert completions[2].token_ids == expected.argmax(-1).tolist()


def test_a_dead_model_fails_every_request_from_then_on(llm, monkeypatch):
    def fault(*step):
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


def test_every_stop_token_of_the_generation_config_stops(llm, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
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
    endless = "word " * 10**6
    for call, prompt in ((llm.generate, endless), (llm.chat, [{"role": "user", "content": endless}])):
        with pytest.raises(ValueError, match="too long: over"):  # it gave up before it had counted them
            call(prompt)


def test_a_seed_repeats_and_no_seed_follows_torch(llm):
    def tokens(seed, torch_seed):
        torch.manual_seed(torch_seed)
        return llm.generate("a", replace(GREEDY, temperature=1, seed=seed))[0].token_ids

    assert tokens(0, 1) == tokens(0, 2) != tokens(1, 1)
    assert tokens(None, 1) == tokens(None, 1) != tokens(None, 2)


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


def test_bad_prompts_are_named(llm):
    for prompts, error, message in [
        ("", ValueError, "the prompt is empty"),
        ([[1, 257]], ValueError, "token id 257"),
        ([[-1]], ValueError, "token id -1"),
        ([b"Hello"], TypeError, "not b'Hello'"),
        ([bytearray(b"Hi")], TypeError, "not bytearray"),
        ([{3, 4}], TypeError, "not {3, 4}"),
        ([[True, False]], TypeError, r"not \[True, False\]"),
        (torch.ones(1, 2, dtype=torch.bool), TypeError, "not tensor"),
        ([1, 2], TypeError, "generate takes a list of prompts"),
        ("\udcff", ValueError, "surrogates not allowed"),
    ]:
        with pytest.raises(error, match=message):
            llm.generate(prompts)
    assert llm.generate(torch.tensor([[1, 2]]), GREEDY) == llm.generate([[np.int32(1), 2]], GREEDY)


def test_inference_mode_on_either_side(model, folder, fast_device):
    with torch.inference_mode():
        llm = tw.LLM(folder, device=fast_device)
        inside = llm.generate("a", GREEDY)
    assert llm.generate("a", GREEDY) == inside


def test_a_closed_llm_says_so(llm):
    llm.close()
    with pytest.raises(ValueError, match="closed"):
        llm.generate("a")


@pytest.mark.gpu
def test_closing_frees_the_card(model, folder):
    tw.LLM(folder).close()
    before = torch.cuda.memory_allocated()
    with tw.LLM(folder) as llm:
        assert torch.cuda.memory_allocated() > before
    assert llm.device.type == "cuda"
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize(
    ("kind", "name", "values"),
    [
        (tw.SamplingParams, "max_tokens", [0, True, 2.5, "3", None]),
        (tw.SamplingParams, "temperature", [-1, torch.nan, torch.inf, 10**400, True]),
        (tw.SamplingParams, "top_p", [1.5, False]),
        (tw.SamplingParams, "seed", [2**64, 1.0, True]),
        (tw.SamplingParams, "stop", ["", [5]]),
        (tw.SamplingParams, "ignore_eos", ["false", 2, [False]]),
        (tw.SamplingParams, "logprobs", ["false", 21, -1, 2.5, [1]]),
        (tw.SamplingParams, "top_logprobs", [21, True]),
        (tw.SamplingParams, "min_tokens", [-1, 257]),
        (tw.SamplingParams, "n", [0, True]),
        (tw.SamplingParams, "repetition_penalty", [0, torch.inf]),
        (tw.SamplingParams, "presence_penalty", [2.5, None]),
        (tw.SamplingParams, "logit_bias", [[1]]),
        (tw.SamplingParams, "stop_token_ids", [5, [-1], ["5"], range(257)]),
        (tw.SamplingParams, "json_schema", ["{}", int]),
        (tw.SamplingParams, "choices", ["yes", [], [1]]),
        (tw.SamplingParams, "regex", [5]),
        (tw.LLM, "cache_dtype", ["int8"]),
        (tw.LLM, "gpu_memory_share", [0, 90]),
        (tw.LLM, "prefix_caching", ["false", 0.5]),
        (tw.LLM, "max_batch", [0, 4097, True]),
        (tw.LLM, "tensor_parallel", [0, True]),
        (tw.LLM, "device", ["cpu:first", "tpu"]),
    ],
)
def test_a_bad_argument_is_named_and_never_coerced(kind, name, values):
    for value in values:
        with pytest.raises((ValueError, TypeError), match=f"{name} is"):
            kind(*["unread"] * (kind is tw.LLM), **{name: value})


def test_a_number_for_logprobs_counts_the_likeliest_tokens():
    for given, meant in {5: (True, 5), np.int64(1): (True, 1), 0: (True, 0), None: (False, 0)}.items():
        assert tw.SamplingParams(logprobs=given) == tw.SamplingParams(logprobs=meant[0], top_logprobs=meant[1])
    assert tw.SamplingParams(logprobs=np.True_).top_logprobs == 0
    with pytest.raises(ValueError, match="logprobs is 5, but top_logprobs is 3"):
        tw.SamplingParams(logprobs=5, top_logprobs=3)


def test_the_signature_shows_the_options():
    parameters = inspect.signature(tw.LLM).parameters
    assert (next(iter(parameters)), parameters["max_batch"].default) == ("model", 256)
