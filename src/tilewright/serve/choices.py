"""A choice: what has been read of its job, and its JSON on the two routes of completions."""

import functools
import itertools
import marshal
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

from tilewright.engine.request import Job
from tilewright.engine.text import Reader, Tokenizer
from tilewright.serve.protocol import Json

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
SCORED_AT_ONCE = 16  # tokens


class Scored(NamedTuple):
    token: int
    logprob: float | None  # a prompt's first token has none
    likeliest: dict[int, float]
    offset: int  # in the choice's text


class Echo(NamedTuple):
    """A prompt as the start of a choice's text."""

    text: str
    offsets: "array[int]"  # of its tokens

    @classmethod
    def of(cls, given: str | list[int], ids: list[int], tokenizer: Tokenizer) -> "Echo":
        pieces = tokenizer.spell(ids)
        if isinstance(given, str) and ids[0] in tokenizer.special and not given.startswith(pieces[0]):
            pieces[0] = ""  # the tokenizer added it
        text = given if isinstance(given, str) else "".join(pieces)
        return cls(text, array("i", itertools.accumulate(map(len, pieces[:-1]), initial=0)))


class Choice:
    """What has been read of one job, and not yet sent."""

    def __init__(self, index: int, job: Job, tokenizer: Tokenizer, echo: Echo | None) -> None:
        self.index, self.echo = index, echo
        self.reader = Reader(job, tokenizer)
        self.reader.characters = len(echo.text) if echo else 0
        self.is_scored = job.params.wants_logprobs
        self.pieces: list[str] = []
        self.scored: list[bytes] = []  # one for each piece; packed, they take a fifth of the memory
        self.thoughts_sent = self.calls_sent = 0

    def catch_up(self) -> int:
        """Returns the bytes that it added to `scored`."""
        reader, job, size = self.reader, self.reader.job, 0
        if not self.is_scored:
            self.pieces.append(reader.read_all())
        while self.is_scored and not (reader.finish_reason or reader.error) and reader.has_news():
            at, offset = reader.position, reader.characters
            piece = reader.read()
            if reader.position > at:
                packed = marshal.dumps((job.tokens[at], job.logprobs.pop(at), job.top_logprobs.pop(at, {}), offset))
                self.pieces.append(piece)
                self.scored.append(packed)
                size += len(packed)
        return size

    def take_text(self) -> str:
        text = "".join(self.pieces)
        self.pieces.clear()
        return text

    def take_thought(self) -> str:
        thoughts = self.reader.thoughts[self.thoughts_sent :]
        self.thoughts_sent += len(thoughts)
        return "".join(thoughts)

    def take_calls(self) -> list[Json]:
        calls = list(enumerate(self.reader.calls[self.calls_sent :], self.calls_sent))
        self.calls_sent += len(calls)
        return [{"index": index, **call.as_json()} for index, call in calls]

    def echoed(self) -> Iterator[list[Scored]]:
        """The prompt's tokens, a few at a time. The engine has scored them once there is any news."""
        job, offsets = self.reader.job, self.echo.offsets if self.echo else ()
        for start in range(0, len(offsets), SCORED_AT_ONCE):
            places = enumerate(offsets[start : start + SCORED_AT_ONCE], start)
            yield [Scored(job.tokens[at], job.logprobs.get(at), job.top_logprobs.get(at, {}), to) for at, to in places]

    def all_scored(self) -> Iterator[list[Scored]]:
        yield from self.echoed()
        for start in range(0, len(self.scored), SCORED_AT_ONCE):
            yield unpacked(self.scored[start : start + SCORED_AT_ONCE])


def unpacked(packed: Iterable[bytes]) -> list[Scored]:
    return list(map(Scored._make, map(marshal.loads, packed)))


def _finite(logprob: float | None) -> float | None:
    return logprob and max(logprob, LOWEST_LOGPROB)


class CompletionFormat:
    """The JSON of a choice. Its `logprobs` are `columns`: lists with an item for each token."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    opening: ClassVar[Json | None] = None  # a stream's first chunk
    beside_columns: ClassVar[Json] = {}

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes, self._name = token_bytes, functools.cache(self._spell)

    def chunk(self, text: str) -> Json:
        return {"text": text}

    def last_chunk(self) -> Json:
        return {"text": ""}

    def whole(self, choice: Choice) -> Json:
        return {"text": (choice.echo.text if choice.echo else "") + choice.take_text()}

    @functools.cached_property
    def columns(self) -> dict[str, Callable[[Scored], Any]]:
        return {
            "tokens": lambda place: self._name(place.token),
            "token_logprobs": lambda place: _finite(place.logprob),
            "top_logprobs": self._by_name,
            "text_offset": lambda place: place.offset,
        }

    def _by_name(self, place: Scored) -> dict[str, float] | None:
        """Two tokens may share a name, as `.` and `<0x2E>` do. The likelier comes first, and keeps it."""
        if place.logprob is None:
            return None
        named: dict[str, float] = {}
        for token, logprob in (*place.likeliest.items(), (place.token, place.logprob)):
            named.setdefault(self._name(token), max(logprob, LOWEST_LOGPROB))
        return named

    def _spell(self, token: int) -> str:
        data = self._token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"  # a model may have more tokens than its tokenizer
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatFormat(CompletionFormat):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    opening: ClassVar = {"delta": {"role": "assistant", "content": ""}}
    beside_columns: ClassVar = {"refusal": None}

    def chunk(self, text: str) -> Json:
        return {"delta": {"content": text}}

    def last_chunk(self) -> Json:
        return {"delta": {}}

    def whole(self, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": choice.take_text(), "refusal": None}
        if thought := choice.take_thought():
            message["reasoning_content"] = thought
        if calls := choice.reader.calls:
            message |= {"content": message["content"] or None, "tool_calls": [call.as_json() for call in calls]}
        return {"message": message}

    @functools.cached_property
    def columns(self) -> dict[str, Callable[[Scored], Any]]:
        return {"content": self._with_alternatives}

    def _with_alternatives(self, place: Scored) -> Json:
        alternatives = [self._entry(token, logprob) for token, logprob in place.likeliest.items()]
        return self._entry(place.token, place.logprob) | {"top_logprobs": alternatives}

    def _entry(self, token: int, logprob: float | None) -> Json:
        data = list(self._token_bytes(token))
        return {"token": self._name(token), "logprob": _finite(logprob), "bytes": data}
