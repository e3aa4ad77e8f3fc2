"""One of a request's completions, read as far as the engine has come."""

from collections.abc import Callable, Sequence

from tilewright.engine.job import Job
from tilewright.engine.reader import Reader
from tilewright.serve.errors import ApiError
from tilewright.serve.formats import Part, Scored


class Choice:
    def __init__(self, index: int, job: Job, decode: Callable[[Sequence[int]], str]) -> None:
        self.index = index
        self.finish_reason: str | None = None
        self.failure: ApiError | None = None
        self._reader = Reader(job, decode)
        self._pieces: list[str] = []
        self._scored: list[Scored] | None = [] if job.params.wants_logprobs else None

    def catch_up(self) -> int:
        """How many tokens it read."""
        reader, start = self._reader, self._reader.position
        while reader.result is None and reader.has_news():
            self._pieces.append(reader.read_all() if self._scored is None else self._read_scoring(self._scored))
        if isinstance(reader.result, ApiError):
            self.failure = reader.result
        elif isinstance(reader.result, Exception):
            self.failure = ApiError(f"generation failed: {reader.result}", status=500)
        elif reader.result is not None:
            self.finish_reason = reader.result.finish_reason
        return reader.position - start

    def take(self) -> Part:
        """What has been read since the last call."""
        part = Part(self.index, "".join(self._pieces), self._scored)
        self._pieces, self._scored = [], None if self._scored is None else []
        return part

    def _read_scoring(self, scored: list[Scored]) -> str:
        job, at, offset = self._reader.job, self._reader.position, self._reader.characters
        piece = self._reader.read()
        if self._reader.position > at:  # or it read an error
            scored.append(Scored(job.tokens[at], job.logprobs[at], job.top_logprobs.get(at, {}), offset))
        return piece
