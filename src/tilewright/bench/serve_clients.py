"""The clients of the server's benchmark, as a program, so that they do not share the server's GIL.

Each line of input is a `Load` to put on the server, and the line of output is a `Timing` for each of its requests.
"""

import http.client
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

PATIENCE_SECONDS = 300


class Load(NamedTuple):
    port: int
    clients: int
    requests: int  # from each, the next as soon as the last has ended
    vocabulary: int
    prompt_tokens: int
    new_tokens: int


class Timing(NamedTuple):
    """By a clock that all processes share."""

    sent: float
    first_text: float
    ended: float
    tokens: int
    chunks: int


def _client(load: Load) -> list[Timing]:
    with closing(http.client.HTTPConnection("127.0.0.1", load.port, timeout=PATIENCE_SECONDS)) as connection:
        return [_request(connection, load) for _ in range(load.requests)]


def _request(connection: http.client.HTTPConnection, load: Load) -> Timing:
    prompt = random.choices(range(load.vocabulary), k=load.prompt_tokens)
    body = {"prompt": prompt, "max_tokens": load.new_tokens, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    sent = time.monotonic()
    connection.request("POST", "/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(f"the server answered {response.status}: {response.read().decode()}")
    texts_at, reasons, tokens, event = [], [], 0, b""
    for line in response:
        event = line.removeprefix(b"data:").strip() or event
        if line.startswith(b"data: {"):
            chunk = json.loads(event)
            if "error" in chunk:
                raise RuntimeError(chunk["error"]["message"])
            texts_at += [time.monotonic() for choice in chunk["choices"] if choice["text"]]
            reasons += [choice["finish_reason"] for choice in chunk["choices"] if choice["finish_reason"]]
            tokens += chunk["usage"]["completion_tokens"] if chunk["usage"] else 0
    if not texts_at or (reasons, tokens, event) != (["length"], load.new_tokens, b"[DONE]"):
        raise RuntimeError(f"a stream had {len(texts_at)} texts, {tokens} tokens and the finish reasons {reasons}")
    return Timing(sent, texts_at[0], time.monotonic(), tokens, len(texts_at))


def main() -> None:
    for line in sys.stdin:
        load = Load(*json.loads(line))
        try:
            with ThreadPoolExecutor(load.clients) as pool:
                timings = [timing for client in pool.map(_client, [load] * load.clients) for timing in client]
        except (RuntimeError, OSError, http.client.HTTPException) as error:
            sys.exit(f"a client failed: {error}")
        print(json.dumps(timings), flush=True)


if __name__ == "__main__":
    main()
