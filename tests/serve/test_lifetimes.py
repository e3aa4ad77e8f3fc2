"""Clients that leave, an engine that dies, a server that drains, and what the metrics say of it."""

import gc
import json
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch

import tilewright as tw
from serve.harness import ENDLESS, NAME, PATIENCE, events_of, serving, status_and_json, wait_until
from tilewright.engine import core
from tilewright.engine.loop import EngineError


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(echo, stream):
    before = echo.metrics()["requests_total cancelled"]
    with echo.sending(ENDLESS | {"n": 2, "stream": stream}):
        echo.wait_for(running=2)
        with echo.sending(ENDLESS | {"stream": stream}):
            echo.wait_for(waiting=1)
        echo.wait_for(running=2, waiting=0)
    echo.wait_for_idle()
    assert echo.metrics()["requests_total cancelled"] == before + 2


@pytest.mark.parametrize("error", [EngineError("the GPU has failed"), KeyError("the GPU has failed")], ids=repr)
def test_when_the_engine_dies_everyone_is_told(parrot, error):
    with serving(parrot) as served, served.client() as client, served.sending(ENDLESS) as running:
        stream = client.chat.completions.create(model=NAME, messages=[{"role": "user", "content": "a"}], stream=True)
        served.wait_for(running=2)
        with served.sending(ENDLESS) as queued:
            served.wait_for(waiting=1)
            parrot.loop.model.error = error
            with pytest.raises(openai.APIError, match="the GPU has failed"):
                list(stream)
            answers = [status_and_json(running), status_and_json(queued)]
        for status, body in (*answers, served.ask({"prompt": "a"}), served.ask(path="/health")):
            assert (status, body["error"]["code"]) == (503, "engine_failed")
            assert "the GPU has failed" in body["error"]["message"]
        assert served.metrics()["engine_up"] == 0


def test_a_step_that_fails_costs_one_request(parrot):
    with serving(parrot) as served:
        parrot.loop.model.launch = lambda *step: 1 / 0
        status, body = served.ask({"prompt": "a"})
        assert (status, body["error"]["message"]) == (500, "generation failed: division by zero")
        del parrot.loop.model.launch
        assert served.ask({"prompt": "a"})[0] == served.ask(path="/health")[0] == 200


def test_a_drain_fails_what_outlasts_it(parrot):
    with serving(parrot) as served, served.sending(ENDLESS) as whole:
        with served.sending(ENDLESS | {"stream": True}) as stream:
            served.wait_for(running=2)
            served.server.drain(0.05)
            assert json.loads(events_of(stream.getresponse())[-1])["error"]["code"] == "shutting_down"
        assert status_and_json(whole)[0] == 503


def test_a_drain_answers_a_body_that_never_ends(parrot, monkeypatch):
    monkeypatch.setattr("tilewright.serve.server.LAST_WRITES_SECONDS", 0.1)
    with serving(parrot) as served, served.sending(b"{", **{"Content-Length": "9"}) as unfinished:
        served.ask(path="/health")  # by when the server has the other's headers
        served.server.drain(0)
        assert status_and_json(unfinished)[1]["error"]["code"] == "shutting_down"


def test_the_metrics_count(parrot):
    with serving(parrot) as served:
        served.ask({"prompt": "abc", "n": 2, "max_tokens": 5})
        served.ask({"prompt": 3})
        served.wait_for_idle()
        expected = {"requests_total completed": 1, "refusals_total 400": 1, "engine_up": 1}
        expected |= {"prompt_tokens_total": 3, "completion_tokens_total": 10}
        expected |= {"first_token_seconds_count": 1, "request_seconds_bucket +Inf": 1}
        assert expected.items() <= served.metrics().items()


def test_the_metrics_count_cached_prompts_and_gaps(parrot):
    with serving(parrot) as served:
        usages = [served.ask({"prompt": "a" * 400, "max_tokens": 5})[1]["usage"] for _ in range(2)]
        assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 384]
        expected = {"prefix_hit_tokens_total": 384, "prefix_query_tokens_total": 800, "preemptions_total": 0}
        assert (expected | {"between_tokens_seconds_count": 8}).items() <= served.metrics().items()


def test_health_notices_a_step_that_hangs(parrot, monkeypatch):
    launch, may_end = parrot.loop.model.launch, threading.Event()
    parrot.loop.model.launch = lambda *step: may_end.wait(PATIENCE) and launch(*step)
    monkeypatch.setitem(core.HANG_SECONDS, "cpu", 0.05)
    with serving(parrot) as served, served.sending({"prompt": "a"}) as stuck:
        wait_until(lambda: served.ask(path="/health")[1].get("error", {}).get("code") == "engine_stalled")
        may_end.set()
        assert status_and_json(stuck)[0] == 200
        wait_until(lambda: served.ask(path="/health")[0] == 200)


def test_eight_hundred_requests_of_which_some_leave_and_some_are_malformed(checkpoint, fast_device):
    llm = tw.LLM(checkpoint, device=fast_device, max_length=300, max_batch=16)
    llm._engine.warm_up()
    draw = random.Random(0)
    prompts = [draw.choices(range(256), k=draw.randint(1, 15)) for _ in range(60)]
    answers = llm.generate(prompts, tw.SamplingParams(max_tokens=3, temperature=0, top_logprobs=2))
    clear_cut = [  # so that the roundings of another batch cannot change a token
        (prompt, answer)
        for prompt, answer in zip(prompts, answers, strict=True)
        if all(max(top.values()) - min(top.values()) > 0.05 for top in answer.top_logprobs)
    ]
    assert len({answer.text for _, answer in clear_cut}) > 5
    malformed = [b"{", {"prompt": [999]}, {"prompt": "a", "tools": [1]}]

    def request(number):
        prompt, expected = clear_cut[number % len(clear_cut)]
        stream = number % 20 < 10
        body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "stream": stream}
        if number % 10 == 0:
            assert served.ask(malformed[number % 3])[0] == 400
        elif number % 10 == 1:
            with served.sending(body | {"max_tokens": 280, "ignore_eos": True}) as connection:
                assert not stream or connection.getresponse().readline().startswith(b"data: ")
        else:
            with served.sending(body | {"stream_options": {"include_usage": True}}) as connection:
                response = connection.getresponse()
                chunks = list(map(json.loads, events_of(response)[:-1] if stream else [response.read()]))
            assert "".join(choice["text"] for chunk in chunks for choice in chunk["choices"]) == expected.text
            assert chunks[-1]["usage"]["completion_tokens"] == len(expected.token_ids)

    def memory_after(numbers):
        list(clients.map(request, numbers))
        served.wait_for_idle()
        gc.collect()
        on_gpu = torch.cuda.memory_allocated() if fast_device == "cuda" else 0
        return sys.getallocatedblocks(), psutil.Process().memory_info().rss, on_gpu

    with llm, serving(llm._engine) as served, ThreadPoolExecutor(16) as clients:
        before, after = memory_after(range(300)), memory_after(range(300, 800))
        metrics = served.metrics()
    objects, resident, on_gpu = (late - early for early, late in zip(before, after, strict=True))
    assert objects < 500, "an object for each request"
    assert resident < 11 * 2**20
    assert on_gpu <= 0
    assert metrics["requests_total completed"] >= 640
    assert metrics["requests_total cancelled"] > 20  # some leave before they are taken, or after their end
    assert metrics["requests_total failed"] == 0
