"""Turns messages into token ids, so that a marker such as `<|im_start|>` can come only from the template.

A conversation is rendered twice: as it is, and disguised, with a stand-in for each character of the messages that could
start or end a marker. The markers in the second are the template's own. Usually the first has no others, and is
tokenized as any text is. Otherwise the second is used, with a tokenizer that knows markers only by secret names.
"""

import itertools
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tokenizers

Messages = Sequence[Mapping[str, Any]]
Encode = Callable[[tokenizers.Tokenizer, str], list[int]]

_LITERAL = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_SEARCHES = r"r?split|r?partition|r?find|r?index|count|replace|startswith|endswith|removeprefix|removesuffix"
# A string that a template looks for, as in `'</think>' in content` and `content.split('</think>')`.
_SOUGHT = re.compile(
    rf"(?:\b(?:{_SEARCHES})\(|[=!]=)\s*{_LITERAL}|'[^'\s]+'(?= (not )?in )|\"[^\"\s]+\"(?= (not )?in )"
)


class Spliced(str):
    """Content that we put together. Its pieces are in turn ours, which may hold markers, and a user's."""

    pieces: Sequence[str]

    @classmethod
    def of(cls, *pieces: str) -> "Spliced":
        text = cls("".join(pieces))
        text.pieces = pieces
        return text


class ChatTemplate:
    """`renderer` is transformers' tokenizer, which has the variables that a template reads.

    An added token is also a marker if tokenizer_config.json calls it special, or if `others` spells it: the
    checkpoint's other templates, and the replies' formats.
    """

    def __init__(self, name: str, source: str, renderer: Any, backend: tokenizers.Tokenizer, others: str) -> None:
        self._name, self._renderer, self._backend = name, renderer, backend
        self.source = source.removeprefix("\ufeff")  # transformers would put a byte-order mark into every prompt

        added = backend.get_added_tokens_decoder()
        written = self.source + self._sample() + others + "".join(renderer.all_special_tokens)
        markers = {id_: token for id_, token in added.items() if _is_marker(token, written)}
        self.markers = {id_: token.content for id_, token in markers.items()}
        spellings = [token.content for token in markers.values()]
        self._marker, self._spellings = re.compile(any_of(spellings)), "\0".join(spellings)
        unknown = getattr(backend.model, "unk_token", None) or renderer.unk_token  # which any text may come to
        self._marker_ids = {id_ for id_, token in markers.items() if token.content != unknown}

        # Halves of surrogate pairs, since no text that can be tokenized has them.
        self._stand_in = {letter: chr(0xD800 + index) for index, letter in enumerate(set(self._spellings))}
        self._restore = {ord(stand_in): letter for letter, stand_in in self._stand_in.items()}
        self._edges = {spelling.strip()[end] for spelling in spellings if spelling.strip() for end in (0, -1)}
        self._disguised_source = _SOUGHT.sub(lambda sought: self._disguise(sought[0]), self.source)

        secret = secrets.token_hex(8)
        self._secret = {token.content: f"\0{secret}{id_}\0" for id_, token in markers.items()}
        self._strict, self._real_ids = _with_renamed_tokens(backend, self._secret)

    def encode(self, messages: Messages, variables: Mapping[str, Any], encode: Encode) -> tuple[list[int], str]:
        """The ids, and the text in disguise. `variables` are the template's others, such as the tools."""
        text = self._render(self.source, messages, variables)
        ids = encode(self._backend, text)
        disguised = self._render_disguised(messages, variables, text)
        own = self._marker.findall(disguised)
        # The ids are counted too, since a normalizer can make a marker of other characters.
        if own != self._marker.findall(text) or sum(id_ in self._marker_ids for id_ in ids) > len(own):
            text = self._marker.sub(lambda marker: self._secret[marker[0]], disguised).translate(self._restore)
            ids = [real for id_ in encode(self._strict, text) for real in self._real_ids.get(id_) or self._as_text(id_)]
        return ids, disguised

    def try_out(self, messages: Messages, **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self._render(self.source, messages, {"add_generation_prompt": True} | variables)
        except ValueError:
            return ""

    def _render(self, source: str, messages: Messages, variables: Mapping[str, Any]) -> str:
        try:
            return self._renderer.apply_chat_template(list(messages), chat_template=source, tokenize=False, **variables)
        except Exception as error:  # a template is a program, and can raise anything
            reason = str(error)[:500]
            raise ValueError(f"the chat template of {self._name} refused the messages: {reason}") from error

    def _render_disguised(self, messages: Messages, variables: Mapping[str, Any], text: str) -> str:
        disguised = list(map(self._disguise_message, messages))
        others = {name: self._disguise(value) for name, value in variables.items()}
        if disguised == messages and others == variables:
            return text
        rendered = self._render(self.source, disguised, others)
        if rendered.translate(self._restore) == text:
            return rendered
        return self._render(self._disguised_source, disguised, others)  # the template acts on a marker in a message

    def _sample(self) -> str:
        """Shows the markers that the template puts together, as `'<|' + role + '|>'` does."""
        turns = (("system", "user", "assistant", "user"), ("user", "assistant", "user"), ("user", "assistant", "tool"))
        return "".join(self.try_out([{"role": role, "content": "a"} for role in roles]) for roles in turns)

    def _disguise_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        disguised = {key: self._disguise(value, is_label=True) for key, value in message.items()}
        role = message["role"]
        return disguised | {"role": role} if role.isidentifier() else disguised  # it is meant to choose its marker

    def _disguise(self, value: Any, is_label: bool = False) -> Any:
        """A template might write both ends of a marker around a label: a field of a message, or a tool's name."""
        if isinstance(value, Spliced):
            return "".join(self._disguise(piece) if index % 2 else piece for index, piece in enumerate(value.pieces))
        if isinstance(value, str):
            for edge in self._edges:
                value = value.replace(edge, self._stand_in[edge])
            if is_label and (core := value.strip()) and core in self._spellings:
                value = value.replace(core[0], self._stand_in[core[0]])
        elif isinstance(value, Mapping):
            return {self._disguise(key): self._disguise(item, key == "name") for key, item in value.items()}
        elif isinstance(value, list | tuple):
            return [self._disguise(item) for item in value]
        return value

    def _as_text(self, id_: int) -> list[int]:
        """Some vocabularies hold their markers as ordinary pieces too, which text must not reach."""
        if id_ not in self._marker_ids:
            return [id_]
        return [piece.id for letter in self._backend.id_to_token(id_) for piece in self._backend.model.tokenize(letter)]


def any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words. It branches as a trie does, so a thousand are as quick as a few."""
    words = sorted(set(words))
    groups = itertools.groupby(filter(None, words), key=lambda word: word[0])
    branches = [re.escape(first) + any_of(word[1:] for word in group) for first, group in groups]
    if not words:
        return "(?!)"
    branches += [""] * (not words[0])
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"


def _is_marker(token: tokenizers.AddedToken, written: str) -> bool:
    """Qwen3's `<think>` is one, though not flagged as special. An added word, or a run of spaces, is only text."""
    spelling = token.content.strip()
    return bool(token.special or (len(spelling) > 1 and not spelling.isalnum() and spelling in written))


def _with_renamed_tokens(
    backend: tokenizers.Tokenizer, names: Mapping[str, str]
) -> tuple[tokenizers.Tokenizer, dict[int, list[int]]]:
    """A tokenizer that shares the vocabulary, and for each of its added tokens the original id."""
    renamed = tokenizers.Tokenizer(backend.model)
    renamed.normalizer, renamed.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    added = backend.get_added_tokens_decoder()
    for id_, token in added.items():
        if token.content in names:
            added[id_] = tokenizers.AddedToken(
                names[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
    renamed.add_tokens(list(added.values()))
    return renamed, {renamed.token_to_id(token.content): [id_] for id_, token in added.items()}
