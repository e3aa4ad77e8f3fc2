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
        self._reader = Reader(job, decode)
        self._pieces: list[str] = []
        self._scored: list[Scored] | None = [] if job.params.wants_logprobs else None

    @property
    def tokens(self) -> int:
        return self._reader.position - self._reader.job.prompt_length

    def catch_up(self) -> None:
        reader, job = self._reader, self._reader.job
        while reader.result is None and reader.has_news():
            if self._scored is not None and (at := reader.position) < len(job.tokens):
                likeliest = job.top_logprobs.get(at, {})
                self._scored.append(Scored(job.tokens[at], job.logprobs[at], likeliest, reader.characters))
            self._pieces.append(reader.read())
        if reader.result is not None and not isinstance(reader.result, Exception):
            self.finish_reason = reader.result.finish_reason

    @property
    def failure(self) -> ApiError | None:
        result = self._reader.result
        if not isinstance(result, Exception):
            return None
        return result if isinstance(result, ApiError) else ApiError(f"generation failed: {result}", status=500)

    def take(self) -> Part:
        """What has been read since the last call."""
        part = Part(self.index, "".join(self._pieces), self._scored)
        self._pieces, self._scored = [], None if self._scored is None else []
        return part
