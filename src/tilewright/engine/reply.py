"""What a chat's reply may hold, in terms of one vocabulary: how its calls are read, and the grammar that binds it.

A marker that the vocabulary has as a token counts only as that token, so a model that quotes one has written text. In
the text that is parsed, such a token is a "mark": half of a surrogate pair, which no decoded text has.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tilewright.engine.chat_template import any_of
from tilewright.engine.grammar import JSON_STYLE
from tilewright.engine.reply_formats import HARMONY_TOOLS, MESSAGE, Pairs, ThoughtFormat, ToolFormat
from tilewright.engine.reply_pairs import JSON, PairGrammar, PairReader
from tilewright.engine.tools import NAME, Json, Offer, schema_of

_BLANKS = {"NAME": f"(?P<name>{NAME}?)", "ID": r"[\w-]{0,64}+", "ARGUMENTS": r"(?:(?<=[({])|(?=[{<\ud800-\udfff]|\Z))"}
_LENIENT = {"lenient": True, "coerce_one_of": True}  # keywords that cannot be enforced are passed over


class Dialect:
    """A checkpoint's formats, with marks for those of its `markers` that they use."""

    def __init__(self, tools: ToolFormat, thought: ThoughtFormat | None, markers: Mapping[int, str]) -> None:
        written = "\0".join([*tools.texts, *(thought or ())])
        used = [id_ for id_, spelling in markers.items() if spelling in written]
        self.marks = {id_: chr(0xD800 + index) for index, id_ in enumerate(used)}
        self._tokens = {mark: f"<[{id_}]>" for id_, mark in self.marks.items()}
        mark_of = {markers[id_]: mark for id_, mark in self.marks.items()}

        def marked(text: str) -> str:
            return re.sub(any_of(mark_of), lambda spelling: mark_of[spelling[0]], text)

        self.thought = thought and ThoughtFormat(*map(marked, thought))
        self.has_channels, self.message_mark = tools is HARMONY_TOOLS, marked(MESSAGE)
        texts: dict[str, Any] = {
            name: marked(getattr(tools, name)) for name in ("start", "end", "between", "other_trigger")
        }
        pairs = tools.pairs and Pairs(*map(marked, tools.pairs))
        self.tools = tools = tools._replace(calls=tuple(map(marked, tools.calls)), pairs=pairs, **texts)
        self._pairs = pairs and PairReader(pairs)
        starts = (_pattern(tools.start.replace(tools.trigger, each, 1)).pattern for each in tools.triggers)
        self._start, self._between, self._end = (
            re.compile("|".join(starts)),
            _pattern(tools.between),
            _pattern(tools.end),
        )
        self._calls = [list(map(_pattern, re.split("(?<=ARGUMENTS)", call))) for call in tools.calls]

    def literal(self, text: str) -> str:
        """In Lark, with its white space optional.

        It is cut into JSON's lexemes: llguidance's lexer never backs up, and an answer may start as a call does.
        """

        def lexeme(part: str) -> str:
            if part in (": ", ", "):
                return f"/{part}?/"
            return self._tokens.get(part) or json.dumps(part, ensure_ascii=False) + "?" * part.isspace()

        return " ".join(map(lexeme, re.findall(r'"[^"]*"|[:,] |\w+|.', text, re.DOTALL)))

    def through(self, marker: str, name: str, rules: dict[str, str]) -> str:
        """Lark for any text up to the end of the marker, for which it may add a rule."""
        if marker[0] in self._tokens:
            return f"TEXT {self.literal(marker)}"
        rules[f"{name}[lazy]"] = f"TEXT {json.dumps(marker)}"
        return name

    def call(self, function: Json, index: int, rules: dict[str, str]) -> str:
        """Lark for a call of it, with rules for its arguments."""
        name, style = f"arguments_{index}", JSON_STYLE | ({} if function.get("strict") else _LENIENT)
        schema = schema_of(function) | {"x-guidance": style}
        if self.tools.pairs:
            PairGrammar(self.tools.pairs, schema, name, rules, self.literal, self._tokens)
        else:
            rules[name] = f"%json {json.dumps(schema)}"
        head, tail = (part.replace("NAME", function["name"]) for part in self.tools.calls[0].split("ARGUMENTS"))
        return f"{self.literal(head)} {name} {self.literal(tail)}"

    def calls_at(self, text: str, at: int, functions: Mapping[str, Json]) -> tuple[list[tuple[str, str]], int]:
        """The name and arguments of each call that starts there, and where they end. If any is broken, none."""
        found = self._start.match(text, at)
        if not (found or self.tools.is_bare):
            return [], at
        calls, end = [], found.end() if found else at
        following: int | None = end
        while following is not None and (call := self._call_at(text, following, functions)):
            calls.append(call[:2])
            end = call[2]
            found = self._between.match(text, end) if self.tools.between else None
            following = found and found.end()
        if found := self._end.match(text, end):
            return calls, found.end()
        is_cut_short = "".join(self.tools.end.split()).startswith(text[end:].strip())  # by a stop string, say
        return (calls, len(text)) if is_cut_short else ([], at)

    def arguments_at(self, text: str, at: int, function: Json) -> tuple[str, int]:
        """As a JSON object, with where they end. It raises if they are broken."""
        if self._pairs:
            return self._pairs.read(text, at, function.get("parameters"))
        value, end = JSON.raw_decode(text, at)
        if not isinstance(value, dict):
            raise ValueError("the arguments are no object")
        return text[at:end], end

    def _call_at(self, text: str, at: int, functions: Mapping[str, Json]) -> tuple[str, str, int] | None:
        for head, *tail in self._calls:
            if not (found := head.match(text, at)):
                continue
            name, arguments = found.groupdict().get("name"), "{}"
            if tail:
                try:
                    arguments, end = self.arguments_at(text, found.end(), functions.get(name or "", {}))
                except (ValueError, RecursionError):
                    continue
                if not (found := tail[0].match(text, end)):
                    continue
                name = name or found["name"]
            if name is not None and name in functions:
                return name, arguments, found.end()
        return None


def _pattern(written: str) -> re.Pattern[str]:
    parts = re.findall(r"\w+|\S", written)
    return re.compile("".join(r"\s*+" + _BLANKS.get(part, re.escape(part)) for part in parts))


@dataclass(frozen=True)
class ReplyForm:
    """What may follow a chat's prompt."""

    dialect: Dialect
    thought: Literal["open", "possible", "over"] = "over"
    offer: Offer | None = None
    continues: bool = False  # the last message, where a reply would start one

    @property
    def is_plain(self) -> bool:
        return self.thought == "over" and self.offer is None

    def lark(self, answer: bool) -> str | None:
        """The reply's grammar, if it needs one. With `answer`, its content must match another, named `@answer`."""
        offer, dialect = self.offer, self.dialect
        is_strict = offer and any(function.get("strict") for function in offer.functions.values())
        if self.is_plain or not (answer or (offer and (offer.is_required or offer.is_narrowed or is_strict))):
            return None
        rules = {"TEXT": "/(?s:.*)/"} | ({"content": "@answer"} if answer else {})
        if offer:
            calls = (dialect.call(function, index, rules) for index, function in enumerate(offer.functions.values()))
            rules["call"] = " | ".join(calls)
        start = self._messages(rules) if dialect.has_channels else self._thought_and_answer(rules)
        return "\n".join(f"{name}: {rule}" for name, rule in ({"start": start} | rules).items())

    def _messages(self, rules: dict[str, str]) -> str:
        """Harmony's: any thought, and then the answer or a call, which ends a reply."""
        form, literal = self.dialect.thought, self.dialect.literal
        assert form is not None
        answer, channel = "content" if "content" in rules else "TEXT", literal(self.dialect.tools.start)
        following = literal(form.end + form.gap)
        if self.thought == "over":  # the answer's header is in the prompt
            return f"{following} {channel} call" if self.offer and self.offer.is_required else answer
        body = f"{literal(self.dialect.message_mark)} TEXT {following}"
        endings = [f"{channel} call"] if self.offer else []
        if not (self.offer and self.offer.is_required):
            endings.append(f"{literal(form.answer_start)} {answer}")
        if self.offer and not self.offer.is_required and answer == "TEXT":
            endings.append(f'{channel} "commentary" {body} {channel} call')  # it says what it is about to do
        return f'({channel} "analysis" {body})? ({" | ".join(endings)})'

    def _thought_and_answer(self, rules: dict[str, str]) -> str:
        dialect = self.dialect
        body = f"({self._calls(self.offer, rules)})" if self.offer else "content"
        if self.thought == "over" or not dialect.thought:
            return body
        start, end, gap, *_ = dialect.thought  # the answer needs no markers around it
        thought = f"{dialect.through(end, 'thought', rules)} {json.dumps(gap) if gap else ''}"
        if self.thought == "open":
            return f"{thought} {body}"
        return f"({dialect.literal(start)} {thought})? {body}"

    def _calls(self, offer: Offer, rules: dict[str, str]) -> str:
        form, literal = self.dialect.tools, self.dialect.literal
        trigger, opening = literal(form.trigger), literal(form.start.removeprefix(form.trigger))
        rules["rest"] = f"{opening} call {literal(form.end)}"  # after the trigger
        if offer.is_parallel and form.between:
            rules["rest"] = f"{opening} call ({literal(form.between)} call)* {literal(form.end)}"
        elif offer.is_parallel:
            rules["rest"] += f' ("\\n"? {trigger} {rules["rest"]})*'
        at_once = f"({trigger})? rest" if form.is_bare else f"{trigger} rest"
        if offer.is_required:
            return at_once
        if "content" in rules:
            return f"{at_once} | content"
        if form.is_bare:
            return rf"{at_once} | /\s*([^\s{{](?s:.*))?/"
        preambles = (self.dialect.through(each, f"preamble_{i}", rules) for i, each in enumerate(form.triggers))
        return f"TEXT | ({' | '.join(preambles)}) rest"
