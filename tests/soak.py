"""Keeps a server with a tiny model and a small cache busy with every kind of request, and checks every answer."""

import argparse
import gc
import json
import os
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jsonschema
import psutil
import torch

import chat_models
import family_models
import tilewright as tw
import tiny_models
from json_schemas import SCHEMAS
from serve.harness import events_of, serving
from tilewright.engine import speculation
from tilewright.engine.block_pool import BlockPool

CLIENTS, LEAVING = 12, 0.25  # the share of requests whose client does not wait for the end
CRAMPED = {"max_length": 640, "cache_tokens": 768, "max_batch": 8, "prefill_chunk": 96}
CLEAR_LEAD = 0.003  # of a token's logit, which the roundings of another batch cannot overturn
GREEDY = {"temperature": 0, "logit_bias": dict.fromkeys(range(64, 68), 50)}  # of four letters, so that drafts hit
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MALFORMED = [
    b"{",
    {"prompt": [999]},
    {"prompt": "a" * CRAMPED["max_length"]},
    {"prompt": "a", "structured_outputs": {"regex": "("}},
    {"prompt": "a", "structured_outputs": {"json": {"type": "array", "uniqueItems": True}}},
]
# A soak in which one of these stayed at zero has missed what it is for.
STRAINS = ("preemptions_total", "prefix_hit_tokens_total", "accepted_tokens_total", "requests_total cancelled")


class Traffic:
    """Each kind of request gives a path, a body, and a check of each choice's text, calls and reason to finish."""

    def __init__(self, served, known):
        self.served, self.known = served, known

    def known_answer(self, draw):
        prompt, text = draw.choice(self.known)

        def check(found, calls, reason):
            assert (found, reason) == (text, "length"), f"{found!r} is not the idle engine's {text!r}"

        return COMPLETIONS, {"prompt": prompt, "max_tokens": len(text), **GREEDY}, check

    def sampled(self, draw):
        body = {"prompt": draw.choice(self.known)[0], "max_tokens": draw.randint(1, 150), "stop": ["ab", "~"]}
        settings = {"top_k": 3, "top_p": 0.8, "logprobs": 2, "presence_penalty": 0.5, "min_tokens": 1, "user": "other"}

        def check(text, calls, reason):
            assert reason in ("stop", "length")
            assert not any(stop in text for stop in body["stop"])

        return COMPLETIONS, body | dict(draw.sample(sorted(settings.items()), 2)), check

    def schema(self, draw):
        name, schema = draw.choice(list(SCHEMAS.items()))

        def check(text, calls, reason):
            if reason != "length":
                jsonschema.validate(json.loads(text), schema)

        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        return CHAT, self._chat(name, max_tokens=100, response_format=form), check

    def tool(self, draw):
        choice = draw.choice(["required", {"type": "function", "function": {"name": "weather"}}])

        def check(text, calls, reason):
            assert (reason, len(calls), text) == ("tool_calls", 1, "")
            assert calls[0]["name"] == "weather"
            jsonschema.validate(json.loads(calls[0]["arguments"]), chat_models.CITY)

        options = {"tools": [chat_models.WEATHER], "tool_choice": choice, "parallel_tool_calls": False}
        return CHAT, self._chat(f"Day {draw.randrange(5)}?", **options), check

    def send(self, number):
        """Returns how it went. A number always stands for the same request."""
        draw = random.Random(number)
        if draw.random() < 0.05:
            assert self.served.ask(draw.choice(MALFORMED))[0] == 400
            return "refused"
        kind = draw.choice([self.known_answer, self.known_answer, self.sampled, self.schema, self.tool])
        path, body, check = kind(draw)
        body |= {"stream": draw.random() < 0.5, "n": draw.choice([1, 1, 1, 2]), "seed": number}
        with self.served.sending(body, path) as connection:
            if draw.random() < LEAVING:
                if body["stream"] and draw.random() < 0.7:
                    connection.getresponse().read(draw.randrange(1, 2000))
                else:
                    time.sleep(draw.random() ** 4)
                return "left"
            response = connection.getresponse()
            assert response.status == 200, response.read()
            *chunks, end = events_of(response) if body["stream"] else (response.read(), "[DONE]")
        assert end == "[DONE]", end
        choices = [choice for chunk in chunks for choice in json.loads(chunk)["choices"]]
        for index in range(body["n"]):
            check(*_joined([choice for choice in choices if choice["index"] == index]))
        return kind.__name__

    def _chat(self, text, **options):
        """With random weights, a thought would never end."""
        return {"messages": [{"role": "user", "content": text}], "reasoning_effort": "none", **options}


def _joined(pieces):
    messages = [piece.get("delta") or piece.get("message") or {"content": piece.get("text")} for piece in pieces]
    calls = [call["function"] for message in messages for call in message.get("tool_calls") or ()]
    return "".join(message.get("content") or "" for message in messages), calls, pieces[-1]["finish_reason"]


def save_model(folder, family):
    """It has the chat template and the tokens of Qwen, whatever its layers are."""
    torch.manual_seed(0)
    chat_models.save(folder, chat_models.FAMILIES["qwen"])
    family_models.save(folder, family, vocab_size=288, max_position_embeddings=2048)
    return folder


def known_answers(folder, device, count):
    """Prompts and their texts, from an engine with no drafts and room to spare. Prompts share starts, and repeat."""
    draw = random.Random(0)
    starts = [draw.choices(range(256), k=length) for length in (0, 20, 100, 180)]
    prompts = [draw.choice(starts) + draw.choices(range(256), k=draw.randint(1, 9)) * 3 for _ in range(count)]
    with tw.LLM(folder, device=device, dtype="float32", max_length=400, speculate=False, prefix_caching=False) as llm:
        answers = [llm.generate(prompts, tw.SamplingParams(max_tokens=48, **each)) for each in _nudged()]
    texts = (os.path.commonprefix([a.text for a in each]) for each in zip(*answers, strict=True))  # noqa: RUF071
    return [(prompt, text) for prompt, text in zip(prompts, texts, strict=True) if text]


def _nudged():
    """As far as a text stays the same when each letter in turn gains a little, no choice in it was close."""
    biases = GREEDY["logit_bias"]
    return [GREEDY | {"logit_bias": biases | {token: bias + CLEAR_LEAD}} for token, bias in biases.items()]


@mock.patch.object(speculation, "WORTHWHILE", 0)  # or a model this small would seldom get drafts
def soak(folder, seconds, place="cpu", speculate="lookup", fewest=0):
    """Returns the counts of requests, the server's last metrics, and what went wrong."""
    known = known_answers(folder, "cpu" if place == "ahead" else place, min(4 + int(seconds), 60))
    llm = tiny_models.llm_on(place, folder, dtype="float32", speculate=speculate, **CRAMPED)
    faults, numbers, resident = [], iter(range(2**62)), []

    def client(deadline):
        counts = Counter()
        while ((number := next(numbers)) < fewest or time.monotonic() < deadline) and not faults:
            try:
                counts[traffic.send(number)] += 1
            except Exception:
                faults.append(f"request {number}: {traceback.format_exc()}")
        return counts

    with llm, ThreadPoolExecutor(CLIENTS) as clients:
        llm._engine.warm_up()
        with serving(llm._engine) as served:
            traffic, counts = Traffic(served, known), Counter()
            for _ in range(2):  # the first half fills every cache, so the second shows what leaks
                counts += sum(clients.map(client, [time.monotonic() + seconds / 2] * CLIENTS), Counter())
                served.wait_for_idle()
                gc.collect()
                resident.append(psutil.Process().memory_info().rss)
            metrics = served.metrics() | {"growth": resident[1] - resident[0]}
            faults += [f"{pool.pages - pool.free_pages} of {pool.pages} pages are held" for pool in _held(llm._loop)]
    if metrics["requests_total failed"]:
        faults.append(f"{metrics['requests_total failed']:.0f} requests failed")
    return counts, metrics, faults


def _held(loop):
    """The metrics count one pool, but recurrent states have another."""
    pools = [each for each in vars(loop.scheduler.paging).values() if isinstance(each, BlockPool)]
    return [pool for pool in pools if pool.free_pages < pool.pages]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--family", default="llama", choices=["llama", *family_models.FAMILIES], metavar="MODEL_TYPE")
    parser.add_argument("--on", default="ahead", choices=["cpu", "ahead", "cuda"], help="ahead: on a CPU, as on a GPU")
    parser.add_argument("--draft", action="store_true", help="the model drafts for itself, in place of lookup")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = save_model(Path(scratch), options.family)
        counts, metrics, faults = soak(folder, options.seconds, options.on, folder if options.draft else "lookup")
    print(f"{counts.total():,} requests:", ", ".join(f"{count:,} {kind}" for kind, count in sorted(counts.items())))
    print(", ".join(f"{name} {metrics[name]:,.0f}" for name in ("completion_tokens_total", *STRAINS)))
    print(f"{metrics['cache_pages_free']:.0f} of {metrics['cache_pages']:.0f} pages are free")
    print(f"The process grew by {metrics['growth'] / 2**20:.1f} MiB in the second half")
    faults += [f"{name} is 0: soak for longer" for name in STRAINS if not metrics[name]]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
