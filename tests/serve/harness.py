"""A server on loopback, with clients for it, and a model whose answers are known."""

import contextlib
import http.client
import json
import time

import openai
from prometheus_client.parser import text_string_to_metric_families

from tilewright.serve.options import Options, listen
from tilewright.serve.server import Server

NAME = "tiny/model"
PATIENCE = 60
KEYS = ("first", "second")
FIRST, SECOND = ({"Authorization": f"Bearer {key}"} for key in KEYS)
ENDLESS = {"prompt": "on and ", "max_tokens": 10**6}


class Parrot:
    """Repeats the prompt for ever."""

    runs_ahead = False
    error = None

    def draw(self, job, position):
        token = job.tokens[position - job.prompt_length]
        likeliest = {(token + rank) % 256: -1.0 - rank for rank in range(job.params.top_logprobs)}
        return job, token, -1.0, likeliest or None

    def launch(self, pieces, drafts):
        def results():
            time.sleep(0.001)
            if self.error:
                raise self.error
            return [self.draw(job, stop) for job, _, stop, samples in pieces if samples]

        return results


class Served:
    def __init__(self, engine, server, port):
        self.engine, self.server, self.port = engine, server, port

    def client(self, key="unused"):
        return openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=key, max_retries=0, timeout=PATIENCE)

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE))

    @contextlib.contextmanager
    def sending(self, body=None, path="/v1/completions", **headers):
        """The connection, which is dropped on leaving."""
        with self.connect() as connection:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, headers)
            yield connection

    def ask(self, body=None, path="/v1/completions", **headers):
        with self.sending(body, path, **headers) as connection:
            return status_and_json(connection)

    def metrics(self):
        with self.sending(path="/metrics", **FIRST) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([s.name.removeprefix("tilewright_"), *s.labels.values()]): s.value for s in samples}

    def wait_for(self, **wanted):
        wait_until(lambda: wanted.items() <= self.metrics().items())

    def wait_for_idle(self):
        self.wait_for(running=0, waiting=0, cache_pages_free=self.metrics()["cache_pages"])
        wait_until(lambda: not self.server.stepper.open)


@contextlib.contextmanager
def serving(engine, **options):
    server = Server(engine, Options(NAME, **options))
    with listen("127.0.0.1", 0) as listener, server.in_background(listener):
        yield Served(engine, server, listener.getsockname()[1])


def status_and_json(connection):
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def events_of(response):
    return [line.removeprefix("data: ") for line in response.read().decode().split("\n\n") if line]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
