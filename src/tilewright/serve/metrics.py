"""What `/metrics` reports."""

import bisect
import itertools
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tilewright.engine.core import Engine
from tilewright.engine.loop import Loop

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)
GAP_SECONDS = (0.001, 0.0025, *SECONDS[:-3])


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_StepMetrics(engine.loop))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="tilewright", registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, namespace="tilewright", registry=registry, buckets=SECONDS)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(name, meaning, namespace="tilewright", registry=registry).set_function(read)

        self.refusals = counter("refusals", "Requests turned away, by HTTP status.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts taken.")
        self.completion_tokens = counter("completion_tokens", "Tokens generated.")
        self.first_token_seconds = histogram("first_token_seconds", "From a request's arrival to its first token.")
        self._request_seconds = histogram("request_seconds", "From a completed request's arrival to its end.")
        requests = counter("requests", "Requests taken, by how they ended.", "outcome")
        self._requests = {outcome: requests.labels(outcome) for outcome in ("completed", "cancelled", "failed")}

        scheduler = engine.loop.scheduler
        gauge("running", "Completions that hold pages.", lambda: sum(bool(job.pages) for job in scheduler.jobs[:]))
        gauge("waiting", "Completions that hold none yet.", lambda: sum(not job.pages for job in scheduler.jobs[:]))
        gauge("cache_pages", "Pages in the KV cache.", lambda: scheduler.pool.pages)
        gauge("cache_pages_free", "Pages that no completion holds.", lambda: scheduler.pool.free_pages)
        gauge("engine_up", "0 once the engine has stopped for good.", lambda: engine.failure is None)

    def count_request(self, outcome: str, seconds: float) -> None:
        self._requests[outcome].inc()
        if outcome == "completed":
            self._request_seconds.observe(seconds)


class _StepMetrics(Collector):
    """Counted by the thread that steps the model: with no lock, and a whole batch's tokens at a time."""

    def __init__(self, loop: Loop) -> None:
        self._scheduler, self._gaps, self._seconds = loop.scheduler, [0] * (len(GAP_SECONDS) + 1), 0.0
        loop.on_token_gap = self._observe

    def collect(self) -> Iterator[Metric]:
        for name, meaning in (
            ("prefix_query_tokens", "Tokens of prompts that were sought in the prefix cache."),
            ("prefix_hit_tokens", "Tokens of prompts that were found in the prefix cache."),
            ("preemptions", "Times that a completion gave its pages up before its end."),
            ("drafted_tokens", "Tokens that speculation proposed."),
            ("accepted_tokens", "Tokens that speculation proposed, and that were right."),
        ):
            yield CounterMetricFamily(f"tilewright_{name}", meaning, getattr(self._scheduler, name))
        buckets = list(zip([*map(str, GAP_SECONDS), "+Inf"], itertools.accumulate(self._gaps), strict=True))
        meaning = "From a token to the next of its completion."
        yield HistogramMetricFamily("tilewright_between_tokens_seconds", meaning, buckets, self._seconds)

    def _observe(self, seconds: float, count: int) -> None:
        self._gaps[bisect.bisect_left(GAP_SECONDS, seconds)] += count
        self._seconds += seconds * count
