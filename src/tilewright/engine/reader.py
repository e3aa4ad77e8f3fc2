"""The caller's side of a job: its tokens as text, piece by piece, and in the end as a `Completion`."""

from collections.abc import Callable, Generator, Iterator, Sequence

from tilewright.engine.detokenizer import Detokenizer
from tilewright.engine.job import Job
from tilewright.engine.request import Completion


class Reader:
    """The job may be any number of tokens ahead, even past a stop string; the result is the same."""

    def __init__(self, job: Job, decode: Callable[[Sequence[int]], str]) -> None:
        self.job = job
        self.result: Completion | Exception | None = None
        self._detokenizer = Detokenizer(decode, job.tokens, job.params.stop)
        self.position = job.prompt_length  # of the next token to read
        self._pieces: list[str] = []

    @property
    def characters(self) -> int:
        """Where in the text the next token starts."""
        return self._detokenizer.characters

    def has_news(self) -> bool:
        return self.position < len(self.job.tokens) or self.job.error is not None

    def read_all(self) -> str:
        """The text of all the tokens so far, for much less than reading each."""
        pieces, end = [], len(self.job.tokens) - 1  # only the last can have ended the job
        if end > self.position + 1 and self.result is None:
            piece = self._detokenizer.add_at_once(self.job.tokens[self.position : end])
            if piece is not None:
                self.position = end
                self._pieces.append(piece)
                pieces.append(piece)
        while self.result is None and self.has_news():
            pieces.append(self.read())
        return "".join(pieces)

    def read(self) -> str:
        """The text of one more token, which may be none yet. After the last, `result` is set."""
        job = self.job
        if self.position == len(job.tokens):
            self.result = job.error
            return ""
        token = job.tokens[self.position]
        self.position += 1
        stopped = token in job.stop_tokens
        piece = "" if stopped else self._detokenizer.add(token)
        if not (stopped or self._detokenizer.stopped or self.position == job.limit):
            self._pieces.append(piece)
            return piece
        job.cancelled = True  # the engine knows nothing of stop strings
        piece += self._detokenizer.finish()
        new = range(job.prompt_length, self.position)
        self.result = Completion(
            "".join(self._pieces) + piece,
            job.tokens[new.start : new.stop],
            "stop" if stopped or self._detokenizer.stopped else "length",
            [job.logprobs[position] for position in new] if job.params.wants_logprobs else None,
            [job.top_logprobs[position] for position in new] if job.params.top_logprobs else None,
        )
        return piece


class Stream(Iterator[str]):
    """Pieces of text as they are made. After the last one, `completion` holds the whole."""

    def __init__(self, pieces: Generator[str, None, Completion]) -> None:
        self.completion: Completion | None = None
        self._pieces = pieces

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.completion = self.completion or end.value
            raise StopIteration from None

    def close(self) -> None:
        """Stops early, and gives the request's share of the cache back."""
        self._pieces.close()
