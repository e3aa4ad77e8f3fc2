"""The JSON of a choice, as each of the two routes spells it."""

from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Scored(NamedTuple):
    token: int
    logprob: float
    likeliest: dict[int, float]
    offset: int  # in the choice's text


class Part(NamedTuple):
    """A stretch of one choice, or all of it."""

    choice: int
    text: str
    scored: list[Scored] | None = None
    finish_reason: str | None = None


class TextFormat:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes

    def opening(self, choice: int) -> list[Json]:
        return []

    def chunk(self, part: Part) -> Json:
        return self.whole(part)

    def whole(self, part: Part) -> Json:
        return self._choice(part, text=part.text)

    def _choice(self, part: Part, **content: Any) -> Json:
        logprobs = None if part.scored is None else self._logprobs(part.scored)
        return {"index": part.choice, **content, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def _logprobs(self, scored: list[Scored]) -> Json:
        with_chosen = (place.likeliest | {place.token: place.logprob} for place in scored)
        return {
            "tokens": [self._name(place.token) for place in scored],
            "token_logprobs": [place.logprob for place in scored],
            "top_logprobs": [
                {self._name(token): max(logprob, LOWEST_LOGPROB) for token, logprob in top.items()}
                for top in with_chosen
            ],
            "text_offset": [place.offset for place in scored],
        }

    def _name(self, token: int) -> str:
        data = self._token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"  # a model may have more tokens than its tokenizer
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatFormat(TextFormat):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, choice: int) -> list[Json]:
        return [self._choice(Part(choice, ""), delta={"role": "assistant", "content": ""})]

    def chunk(self, part: Part) -> Json:
        return self._choice(part, delta={} if part.finish_reason else {"content": part.text})

    def whole(self, part: Part) -> Json:
        return self._choice(part, message={"role": "assistant", "content": part.text, "refusal": None})

    def _logprobs(self, scored: list[Scored]) -> Json:
        content = [
            self._entry(place.token, place.logprob)
            | {"top_logprobs": [self._entry(*candidate) for candidate in place.likeliest.items()]}
            for place in scored
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self._token_bytes(token))
        return {"token": self._name(token), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": data}
