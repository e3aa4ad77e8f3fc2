"""Takes a chat's reply apart as it comes: the thought, the content and the calls of tools.

transformers' response parser would not serve: it raises on a broken call, which must stay content, and its templates
give no grammar.
"""

import re
import secrets
from collections.abc import Mapping

from tilewright.engine.reply import ReplyForm
from tilewright.engine.request import ToolCall

MOST_BROKEN_CALLS = 64  # each may cost a pass over the text; what follows so many is content
_MARK = "\ud800-\udfff"
_HEADER = re.compile(rf"\s*+(?:[{_MARK}]|to=|(?:to?)?\Z)")  # or what may become the start of one
_CHANNEL, _RECIPIENT = re.compile(rf"[{_MARK}]\s*+(analysis|commentary|final)"), re.compile(rf"to=([^\s{_MARK}]+)")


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
        if form.dialect.has_channels:
            states = {"possible": self._in_header, "over": self._in_message}
        self._state = states[form.thought]
        self._channel = self._recipient = self._answer_end = ""
        self._may_be_wrapped = False
        self._held = self._content = self._space = self._gap = ""
        self._has_content = self._waits_for_last = False
        self._broken = 0

    @property
    def is_thinking(self) -> bool:
        return self._state == self._in_thought or self._channel == "analysis"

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
        _, end, gap, *_ = self._dialect.thought
        text, has_ended = self._take_until(is_last, end)
        self._add_thought(text)
        if has_ended:
            self._held, self._gap, self._state = self._held.removeprefix(end), gap, self._before_answer
            self._may_be_wrapped = bool(self._dialect.thought.answer_start)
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
        if self._may_be_wrapped:
            assert self._dialect.thought is not None
            *_, start, end = self._dialect.thought
            if text.startswith(start):
                self._held, self._answer_end, self._state = text.removeprefix(start), end, self._in_wrapped
                return True
            if start.startswith(text) and not is_last:
                return False
        is_call = self._offer and self._dialect.tools.is_bare and text.startswith("{")
        self._state = self._in_calls if is_call else self._in_content
        return True

    def _in_wrapped(self, is_last: bool) -> bool:
        text, has_ended = self._take_until(is_last, self._answer_end)
        self._add_content(text if self._has_content else text.lstrip())
        if has_ended:
            self._held, self._space, self._state = self._held.removeprefix(self._answer_end), "", self._in_content
        return has_ended

    def _in_content(self, is_last: bool) -> bool:
        if self._offer and self._broken < MOST_BROKEN_CALLS:
            text, has_ended = self._take_until(is_last, *self._dialect.tools.triggers)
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
            self._add_call(name, arguments)
        if not calls:
            end, self._broken = 1, self._broken + 1
            self._add_content(self._held[0])
        self._held, self._state = self._held[end:], self._in_content
        return True

    def _in_header(self, is_last: bool) -> bool:
        """Of one of harmony's messages. What has none is content."""
        header, has_ended, rest = self._held.partition(self._dialect.message_mark)
        if not _HEADER.match(header):
            self._state = self._in_message
        elif has_ended:
            channel, recipient = _CHANNEL.search(header), _RECIPIENT.search(header)
            self._channel, self._recipient = channel[1] if channel else "", recipient[1] if recipient else ""
            follows_another = self.thoughts if self._channel == "analysis" else self._has_content
            self._held, self._space, self._state = rest, "\n\n" if follows_another else "", self._in_message
        return self._state != self._in_header

    def _in_message(self, is_last: bool) -> bool:
        assert self._dialect.thought is not None
        end, name = self._dialect.thought.end, self._recipient.removeprefix("functions.")
        is_call = self._offer is not None and name in self._offer.functions
        if is_call and not is_last and end not in self._held:
            return False
        text, has_ended = self._take_until(is_last, end)
        if is_call and self._is_object(text.strip()):
            self._add_call(name, text.strip())
        elif self._channel == "analysis":
            self._add_thought(text)
        else:
            self._add_content(text)
        if has_ended or (is_last and self._channel == "analysis"):
            self._space = ""
        if has_ended:
            self._held, self._state = self._held.removeprefix(end), self._in_header
            self._channel = self._recipient = ""
        return has_ended

    def _is_object(self, text: str) -> bool:
        try:
            return self._dialect.arguments_at(text, 0, {})[1] == len(text)
        except (ValueError, RecursionError):
            return False

    def _take_until(self, is_last: bool, *markers: str) -> tuple[str, bool]:
        """The text before the first marker, or before what could begin one, and whether it is there."""
        text = self._held
        end = found = min((at for at in map(text.find, markers) if at >= 0), default=-1)
        if found < 0:
            starts = () if is_last else range(max(len(text) - max(map(len, markers)) + 1, 0), len(text))
            end = next((at for at in starts for marker in markers if marker.startswith(text[at:])), len(text))
        self._held = text[end:]
        return text[:end], found >= 0

    def _add_call(self, name: str, arguments: str) -> None:
        if self._offer and (self._offer.is_parallel or not self.calls):
            self.calls.append(ToolCall(f"call_{secrets.token_hex(12)}", name, arguments.translate(self._spellings)))

    def _add_thought(self, text: str) -> None:
        if text := self._trimmed(text, is_first=not self.thoughts):
            self.thoughts.append(text)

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
