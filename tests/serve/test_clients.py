"""One client cannot observe, starve, freeze or exhaust another."""

import contextlib
import json
import socket
import threading

import pytest

from serve.harness import ENDLESS, FIRST, KEYS, SECOND, events_of, serving, wait_until
from tilewright.serve import app, response
from tilewright.serve.admission import Quota

CHAT = "/v1/chat/completions"
SCORED = {"messages": [{"role": "user", "content": "abc"}], "logprobs": True, "top_logprobs": 20}


def test_a_prefix_is_shared_only_within_a_key_user_and_salt(parrot):
    launch, computed = parrot.loop.model.launch, []
    parrot.loop.model.launch = lambda pieces, _: computed.extend(piece.size for piece in pieces) or launch(pieces, _)

    def is_cached(key, **labels):
        computed.clear()
        assert served.ask({"prompt": "x" * 400, "max_tokens": 1, **labels}, **key)[0] == 200
        return sum(computed) < 400

    labels = [{}, {"user": "a"}, {"cache_salt": "a"}, {"safety_identifier": "a"}, {"user": "a", "cache_salt": "b"}]
    with serving(parrot, api_keys=KEYS) as served:
        for expected in (False, True):
            assert {is_cached(key, **label) for key in (FIRST, SECOND) for label in labels} == {expected}
        assert served.ask(path="/metrics", **SECOND)[0] == 403


def test_a_short_request_passes_long_ones(echo):
    with echo.sending(ENDLESS | {"n": 128}), echo.sending(ENDLESS | {"n": 128}):
        echo.wait_for(waiting=254)
        assert echo.ask({"prompt": "a", "max_tokens": 1})[1]["choices"][0]["text"] == "a"
    echo.wait_for_idle()


def test_a_full_queue_refuses_only_the_client_that_filled_it(parrot):
    with serving(parrot, max_queue=1, api_keys=KEYS) as served:
        with served.sending(ENDLESS | {"n": 2}, **FIRST):
            served.wait_for(running=2)
            assert served.ask({"prompt": "a", "n": 2}, **FIRST)[0] == 429
            with served.sending(ENDLESS, **FIRST):
                served.wait_for(waiting=1)
                status, body = served.ask({"prompt": "a", "stream": True}, **FIRST)
                assert (status, body["error"]["code"]) == (429, "queue_full")
                assert served.ask({"prompt": "a", "user": "another"}, **FIRST)[0] == 200
                assert served.ask({"prompt": "a"}, **SECOND)[0] == 200
        served.wait_for_idle()
        assert served.ask({"prompt": "a", "n": 3}, **FIRST)[0] == 200


def test_made_up_users_and_addresses_leave_room_for_other_keys():
    quota = Quota(16)
    assert sum(quota.take(("key", "address", user), 1) for user in range(99)) == 20
    assert sum(quota.take(("key", address, "user"), 1) for address in range(99)) == 4
    assert sum(quota.take((key, "address", "user"), 1) for key in range(99)) == 8


@contextlib.contextmanager
def tokenizing_slowly(engine):
    """Long prompts wait in the tokenizer until the block ends. Gives the lengths of those that have come to it."""
    encode, lengths, may_end = engine.tokenizer.encode, [], threading.Event()

    def slow_if_long(text, **options):
        if len(text) > 40_000:
            lengths.append(len(text))
            may_end.wait()
        return encode(text, **options)

    engine.tokenizer.encode = slow_if_long
    try:
        yield lengths
    finally:
        may_end.set()


def test_long_prompts_hold_up_no_other_and_are_dropped_when_their_clients_leave(parrot):
    with serving(parrot, api_keys=KEYS) as served:
        with tokenizing_slowly(parrot) as lengths:
            for length in range(50_000, 50_008):
                with served.sending({"prompt": "x" * length}, **FIRST):
                    wait_until(lambda: lengths)
                    served.ask(path="/health")
            assert [served.ask({"prompt": "y" * length}, **FIRST)[0] for length in (1, 5000)] == [200, 200]
            assert served.ask(b'{"prompt": "y"}'.ljust(50_000), **SECOND)[0] == 200
        served.wait_for(**{"refusals_total 499": 8})
        assert lengths == [50_000]
        assert served.ask({"prompt": "x" * 50_000}, **FIRST)[1]["usage"]["prompt_tokens"] == 50_000


def test_waiting_bodies_are_bounded(parrot, monkeypatch):
    monkeypatch.setattr(app, "WAITING_BODIES", 1)
    with (
        serving(parrot, max_body_bytes=60_000, api_keys=KEYS) as served,
        tokenizing_slowly(parrot) as lengths,
        served.sending({"prompt": "x" * 59_000}, **FIRST),
    ):
        wait_until(lambda: lengths)
        assert [served.ask({"prompt": "y" * 9000}, **key)[0] for key in (FIRST, SECOND)] == [429, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_response_is_made_only_as_fast_as_it_is_read(echo, monkeypatch, stream):
    made, dumps = [], json.dumps
    monkeypatch.setattr(
        response.json, "dumps", lambda *given, **options: made.append(len(text := dumps(*given, **options))) or text
    )
    echo.server.servers[0].sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
    with echo.connect() as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.sock.connect(("127.0.0.1", echo.port))
        before = echo.metrics()["completion_tokens_total"]
        connection.request("POST", CHAT, dumps(SCORED | {"n": 2, "max_tokens": 400, "stream": stream}))
        echo.wait_for(completion_tokens_total=before + 800)
        assert echo.ask({"prompt": "a"})[0] == 200
        unread, answer = sum(made), connection.getresponse()
        chunks = list(map(json.loads, events_of(answer)[:-1] if stream else [answer.read()]))
    assert unread < sum(made) / 2
    assert max(made) < 2 * response.WRITE_BYTES
    parts = [choice["logprobs"] for chunk in chunks for choice in chunk["choices"] if choice["index"] == 1]
    assert "".join(entry["token"] for part in parts if part for entry in part["content"]) == "[user]abc>" * 40


def test_unsent_log_probabilities_are_bounded(parrot, monkeypatch):
    monkeypatch.setattr(app, "UNSENT_LOGPROB_BYTES", 30_000)
    with serving(parrot) as served:
        status, body = served.ask(SCORED, CHAT)
        assert (status, body["error"]["code"]) == (400, "response_too_large")
        served.wait_for_idle()
        assert [served.ask(SCORED | {"max_tokens": 90}, CHAT)[0] for _ in range(2)] == [200, 200]
        with served.sending(SCORED | {"max_tokens": 300, "stream": True}, CHAT) as connection:
            assert events_of(connection.getresponse())[-1] == "[DONE]"
