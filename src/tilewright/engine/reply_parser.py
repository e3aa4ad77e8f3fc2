"""Takes a chat's reply apart as it comes: the thought, the content and the calls of tools.

transformers' response parser would not serve: it raises on a broken call, which must stay content, and its templates
give no grammar.
"""

import secrets
from collections.abc import Mapping

from tilewright.engine.reply import ReplyForm
from tilewright.engine.request import ToolCall

MOST_BROKEN_CALLS = 64  # each may cost a pass over the text; what follows so many is content


class ReplyParser:
    """`feed` returns the content that is now certain, and adds to `thoughts` and `calls`.

    A call is held back until it is whole, since one that turns out to be broken is content. `spellings` has what each
    mark is as text.
    """

    def __init__(self, form: ReplyForm, spellings: Mapping[int, str]) -> None:
        self.thoughts: list[str] = []
        self.calls: list[ToolCall] = []
        self._dialect, self._offer = form.dialect, form.offer
        self._spellings = {ord(mark): spellings[id_] for id_, mark in form.dialect.marks.items()}
        states = {"open": self._in_thought, "possible": self._before_thought, "over": self._before_answer}
        self._state = states[form.thought]
        self._held = self._content = self._space = self._gap = ""
        self._has_content = self._waits_for_last = False
        self._broken = 0

    @property
    def is_thinking(self) -> bool:
        return self._state == self._in_thought

    def feed(self, text: str, is_last: bool = False) -> str:
        self._held += text
        while self._state(is_last):
            pass
        content, self._content = self._content, ""
        return content + self._space if is_last and not self.calls else content

    # Each state takes what it can of `_held`, and says whether another has taken over.

    def _before_thought(self, is_last: bool) -> bool:
        assert self._dialect.thought is not None
        start, text = self._dialect.thought.start, self._held.lstrip()
        if text.startswith(start):
            self._held, self._state = text.removeprefix(start), self._in_thought
        elif is_last or not start.startswith(text):
            self._state = self._before_answer
        else:
            return False
        return True

    def _in_thought(self, is_last: bool) -> bool:
        assert self._dialect.thought is not None
        _, end, gap = self._dialect.thought
        text, has_ended = self._take_until(end, is_last)
        if text := self._trimmed(text, is_first=not self.thoughts):
            self.thoughts.append(text)
        if has_ended:
            self._held, self._gap, self._state = self._held.removeprefix(end), gap, self._before_answer
        if has_ended or is_last:
            self._space = ""
        return has_ended

    def _before_answer(self, is_last: bool) -> bool:
        while self._gap and self._held:
            is_gap = self._held[0] == self._gap[0]
            self._held, self._gap = (self._held[1:], self._gap[1:]) if is_gap else (self._held, "")
        text = self._held.lstrip()
        if not (text or is_last):
            return False
        is_call = self._offer and self._dialect.tools.is_bare and text.startswith("{")
        self._state = self._in_calls if is_call else self._in_content
        return True

    def _in_content(self, is_last: bool) -> bool:
        if self._offer and self._broken < MOST_BROKEN_CALLS:
            text, has_ended = self._take_until(self._dialect.tools.trigger, is_last)
        else:
            text, has_ended, self._held = self._held, False, ""
        self._add_content(text)
        if has_ended:
            self._state = self._in_calls
        return has_ended

    def _in_calls(self, is_last: bool) -> bool:
        assert self._offer is not None
        closing = self._dialect.tools.end.strip()
        if not is_last and (self._waits_for_last or not closing or not self._held.rstrip().endswith(closing)):
            return False
        text = self._held if is_last else self._held + "\0"  # only a reply's last call may lack its end
        calls, end = self._dialect.calls_at(text, 0, self._offer.functions)
        if not (calls or is_last):
            self._waits_for_last = True  # what looked like its end may be inside a string
            return False
        for name, arguments in calls:
            if self._offer.is_parallel or not self.calls:
                self.calls.append(ToolCall(f"call_{secrets.token_hex(12)}", name, arguments.translate(self._spellings)))
        if not calls:
            end, self._broken = 1, self._broken + 1
            self._add_content(self._held[0])
        self._held, self._state = self._held[end:], self._in_content
        return True

    def _take_until(self, marker: str, is_last: bool) -> tuple[str, bool]:
        """The text before the marker, or before what could begin it, and whether it is there."""
        text = self._held
        end = found = text.find(marker)
        if found < 0:
            starts = () if is_last else range(max(len(text) - len(marker) + 1, 0), len(text))
            end = next((start for start in starts if marker.startswith(text[start:])), len(text))
        self._held = text[end:]
        return text[:end], found >= 0

    def _add_content(self, text: str) -> None:
        if text := self._trimmed(text, is_first=bool(self.calls) and not self._has_content):
            self._content, self._has_content = self._content + text, True

    def _trimmed(self, text: str, is_first: bool) -> str:
        """White space waits for the text after it, since that around a thought or a call is dropped."""
        text = text if text.isascii() else text.translate(self._spellings)
        if not (core := text.rstrip()):
            self._space += text
            return ""
        core, self._space = self._space + core, text[len(core) :]
        return core.lstrip() if is_first else core
