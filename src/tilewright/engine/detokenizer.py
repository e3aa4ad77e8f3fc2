"""Turns tokens into text as they come, releasing only what later tokens cannot change."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
MOST_CONTEXT_TOKENS = 8


class Detokenizer:
    """Holds back a character whose bytes are still arriving, and text that may turn out to be a stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.stopped = False
        self.characters = 0  # so far, whether released or held
        self._decode, self._stop = decode, stop
        self._held = ""
        # A token's text can depend on the ones before it (a leading space is dropped), so some are decoded with it.
        tails = (list(prompt[-count:]) for count in range(1, MOST_CONTEXT_TOKENS + 1))
        self._context = next((tail for tail in tails if (text := decode(tail)) and INCOMPLETE not in text), [])
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._text_after_context(self._pending)
        if not text or text.endswith(INCOMPLETE):
            return ""
        self._context, self._pending = self._pending, []
        return self._release(text)

    def add_at_once(self, tokens: list[int]) -> str | None:
        """What `add` would give for them all. None, with nothing added, where it takes `add` to tell."""
        if self._stop or self._pending:
            return None
        text, last = self._text_after_context(tokens), self._decode(tokens[-1:])
        if not last or INCOMPLETE in last or INCOMPLETE in text:
            return None
        self._context = tokens[-1:]
        return self._release(text)

    def finish(self) -> str:
        """Whatever is still held, now that nothing follows it, less a character that was cut short."""
        if self.stopped:
            return ""
        return self._release(self._text_after_context(self._pending).rstrip(INCOMPLETE)) + self._held

    def _text_after_context(self, tokens: list[int]) -> str:
        return self._decode(self._context + tokens)[len(self._decode(self._context)) :]

    def _release(self, new: str) -> str:
        self.characters += len(new)
        if not self._stop:
            return new
        text = self._held + new
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        undecided = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop))
        cut = next(undecided, len(text))
        self._held = text[cut:]
        return text[:cut]
