"""Text to tokens and back: a checkpoint's tokenizer, and the reading of a job's tokens as they come."""

import codecs
import functools
import itertools
import json
import os
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Literal

import tokenizers

from tilewright.engine.chat import Chat, ChatPrompt, load_chats
from tilewright.engine.chat_template import Messages, any_of
from tilewright.engine.reply_parser import ReplyParser
from tilewright.engine.request import Completion, Job
from tilewright.engine.tools import Json
from tilewright.models.checkpoint import Checkpoint

SLICE = 2**15  # characters of a long text that are counted at a time
MARGIN = 256  # characters at each end of a slice, where the cut may have split a token and nothing is counted
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"

# A byte-level vocabulary spells a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))}

# No decoded text has half of a surrogate pair. So one stands for invalid bytes, apart from a U+FFFD that the model
# meant, and the others for special tokens in stop strings.
_INVALID, _FIRST_MARK = "\udfff", 0xD800
_MARK = re.compile("[\ud800-\udffe]")
codecs.register_error("tilewright.invalid", lambda error: (_INVALID, error.end))
GATHERED = 16  # tokens; see `Reader.is_due`


class PromptTooLongError(ValueError):
    def __init__(self, tokens: str, limit: int) -> None:
        room = f"max_length is {limit:,} for the prompt and at least one new token"
        super().__init__(f"the prompt is too long: {tokens} tokens, where {room}")


class Tokenizer:
    """A checkpoint may have none: token ids need none.

    To encode, `limit` is the count of tokens that is too many, and `check` may raise to give a long text up.
    """

    def __init__(self, checkpoint: Checkpoint, chat_template: str | os.PathLike[str] | None = None) -> None:
        self._name = checkpoint.name
        self._backend: tokenizers.Tokenizer | None = None
        self._chats: dict[str, Chat] = {}
        self.stop_tokens = checkpoint.stop_tokens()
        self.special: dict[int, str] = {}  # the tokens that text leaves out, and their spellings
        if any(map(checkpoint.has, ("tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json"))):
            loaded, self._backend = _load(checkpoint)
            # transformers calls whatever pads special, even a token of ordinary text such as "!".
            named, added = loaded.added_tokens_decoder, self._backend.get_added_tokens_decoder()
            ordinary = {loaded.pad_token_id} - added.keys() - {loaded.bos_token_id, loaded.eos_token_id}
            self.special = {id_: token.content for id_, token in named.items() if token.special and id_ not in ordinary}
            self._chats = load_chats(self._name, loaded, self._backend, chat_template)
            if _names_its_eos(checkpoint) and loaded.eos_token_id is not None:
                self.stop_tokens.add(loaded.eos_token_id)
        self.has_chat_template = "default" in self._chats
        self.special_pattern = re.compile(any_of(self.special.values()))
        self.token_bytes = functools.cache(functools.partial(_token_bytes, self._backend))

    def encode(
        self,
        text: str,
        *,
        limit: int | None = None,
        check: Callable[[], None] = lambda: None,
        add_special_tokens: bool = True,
    ) -> list[int]:
        return _encode(self.required(), text, limit=limit, check=check, add_special_tokens=add_special_tokens)

    def encode_chat(
        self,
        messages: Messages,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json = "auto",
        template_kwargs: Json | None = None,
        *,
        parallel_tool_calls: bool = True,
        limit: int | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> ChatPrompt:
        self.required()
        chat = self._chats.get("tool_use") if tools and tool_choice != "none" else None
        if (chat := chat or self._chats.get("default")) is None:
            raise ValueError(f"{self._name} has no chat template")
        encode = functools.partial(_encode, limit=limit, check=check, add_special_tokens=False)
        try:
            return chat.encode(messages, tools, tool_choice, parallel_tool_calls, template_kwargs, encode)
        except RecursionError:
            raise ValueError("the messages or the tools are nested too deeply") from None

    def spell(self, tokens: Sequence[int]) -> list[str]:
        """The text that each token completes, special ones included."""
        data = list(map(self.token_bytes, tokens))
        for index in itertools.islice((i for i, token in enumerate(tokens) if token not in self.special), 1):
            data[index] = data[index][self.opening_space(tokens[index]) :]
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [decoder.decode(part, final=index == len(data)) for index, part in enumerate(data, 1)]

    def opening_space(self, token: int) -> int:
        """How many bytes the token loses at the start of a text: SentencePiece drops the space that it put there."""
        alone = self._backend.decode([token], skip_special_tokens=False) if self._backend else ""
        data = self.token_bytes(token)
        return (len(data) - len(data.lstrip(b" "))) - (len(alone) - len(alone.lstrip(" ")))

    def required(self) -> tokenizers.Tokenizer:
        if self._backend is None:
            raise FileNotFoundError(f"tokenizer.json is missing from {self._name}; without it, prompts must be ids")
        return self._backend


def _load(checkpoint: Checkpoint) -> tuple[Any, tokenizers.Tokenizer]:
    """transformers' tokenizer, for the chat template and the names of tokens, and the one that makes the ids."""
    from transformers import AutoTokenizer, TokenizersBackend
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    has_json, has_tekken = checkpoint.has("tokenizer.json"), checkpoint.has("tekken.json")
    options: dict[str, Any] = {"trust_remote_code": False, "model_max_length": None}
    loaded: Any
    try:
        if has_json or has_tekken:  # the class that tokenizer_config.json names would rebuild it by rules of its own
            loaded = TokenizersBackend.from_pretrained(checkpoint.folder, fix_mistral_regex=False, **options)
        else:
            loaded = AutoTokenizer.from_pretrained(checkpoint.folder, config=checkpoint.config, **options)
        if not loaded.chat_template:  # a multimodal model's processor saved it, in transformers 4
            loaded.chat_template = _read_if_there(checkpoint, "chat_template.json").get("chat_template")
        if has_tekken and not (has_json and loaded.chat_template):  # mistral-common, if installed, makes a template
            loaded = convert_tekken_tokenizer(str(checkpoint.path("tekken.json")), loaded.chat_template)
            loaded.add_bos_token = True  # as mistral-common does, and the conversion does not
        backend = loaded.backend_tokenizer
        if has_json:
            backend = tokenizers.Tokenizer.from_file(str(checkpoint.path("tokenizer.json")))
    except Exception as error:  # the tokenizers library raises plain Exception
        for name in filter(checkpoint.has, ("tokenizer_config.json", "tokenizer.json", "tekken.json")):
            try:
                json.loads(checkpoint.path(name).read_text(encoding="utf-8"))
            except ValueError as cause:
                raise ValueError(f"{checkpoint.path(name)} is not valid JSON in plain UTF-8: {cause}") from None
        if not (has_json or has_tekken):
            raise FileNotFoundError(f"tokenizer.json is missing from {checkpoint.name}") from error
        raise ValueError(f"the tokenizer files of {checkpoint.name} could not be read: {error}") from error
    # Some publishers list a template's markers only in tokenizer_config.json.
    listed = _read_if_there(checkpoint, "tokenizer_config.json").get("added_tokens_decoder") or {}
    added, size = sorted(loaded.added_tokens_decoder.items()), backend.get_vocab_size()
    backend.add_tokens([token for id_, token in added if id_ >= size and str(id_) in listed])
    backend.no_truncation()
    backend.no_padding()
    return loaded, backend


def _names_its_eos(checkpoint: Checkpoint) -> bool:
    """A tokenizer's class has a default, which may be an ordinary token in this vocabulary."""
    files = (_read_if_there(checkpoint, name) for name in ("tokenizer_config.json", "special_tokens_map.json"))
    return checkpoint.has("tekken.json") or any(file.get("eos_token") for file in files)


def _read_if_there(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    return checkpoint.read_json(name) if checkpoint.has(name) else {}


def _encode(
    backend: tokenizers.Tokenizer, text: str, *, limit: int | None, check: Callable[[], None], add_special_tokens: bool
) -> list[int]:
    """Tokenizing takes some 200 bytes a character, so a text that may not fit is first counted a slice at a time."""

    def tokenize(*texts: str) -> list[tokenizers.Encoding]:
        check()
        # Unlike `encode`, this releases the GIL.
        return [backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0] for text in texts]

    size = len(text.encode())  # also names a lone surrogate, where the tokenizer would only ask for a string
    if limit is not None and size >= limit and len(text) > SLICE:
        count = 0
        for start in range(0, len(text), SLICE):
            part = text[start : start + SLICE]
            whole, head, tail = map(len, tokenize(part, part[:MARGIN], part[-MARGIN:]))
            count += whole - head - tail
            if count >= limit:
                raise PromptTooLongError(f"over {count:,}", limit)
    (encoding,) = tokenize(text)
    if limit is not None and len(encoding) >= limit:
        raise PromptTooLongError(f"{len(encoding):,}", limit)
    return encoding.ids


def _token_bytes(backend: tokenizers.Tokenizer | None, token: int) -> bytes:
    """What a token stands for in the middle of a text, which may be part of a character."""
    if backend is None:
        return b""
    alone = backend.decode([token], skip_special_tokens=False)
    if REPLACEMENT in alone:
        spelling = backend.id_to_token(token)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(byte[1])
        if set(spelling) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[symbol] for symbol in spelling)
    twice = backend.decode([token, token], skip_special_tokens=False)  # the first may lose a space
    return twice[len(alone) :].encode()


class StopStrings:
    """Holds back text that may turn out to be a stop string.

    Text leaves special tokens out, so a stop string that spells one is also sought in a copy that marks their places.
    """

    def __init__(self, stops: Sequence[str], special: re.Pattern[str]) -> None:
        self.found = False
        self._marks: dict[str, str] = {}
        marked = [special.sub(self._mark, stop) for stop in stops]
        self._stops, self._marked_stops = stops, [stop for stop in marked if stop not in stops]
        self._tail = self._marked_tail = self.held = ""

    def release(self, text: str, special: str = "") -> str:
        """What is now sure to come before any stop string. `special` is a token that follows the text, unseen."""
        self.found, self._tail = _search(self._tail + text, self._stops)
        undecided = len(self._tail)
        if self._marked_stops:
            marked = self._marked_tail + text + self._marks.get(special, "")
            found, self._marked_tail = _search(marked, self._marked_stops)
            self.found, undecided = max((self.found, undecided), (found, len(_MARK.sub("", self._marked_tail))))
        text = self.held + text
        cut = max(len(text) - undecided, 0)  # a marker makes the reader take what is held
        self.held = "" if self.found else text[cut:]
        return text[:cut]

    def _mark(self, special: re.Match[str]) -> str:
        return self._marks.setdefault(special[0], chr(_FIRST_MARK + len(self._marks)))


def _search(text: str, stops: Sequence[str]) -> tuple[bool, str]:
    """Whether the text has a stop string, and its tail: from the first one on, or else what could begin one."""
    if starts := [text.index(stop) for stop in stops if stop in text]:
        return True, text[min(starts) :]
    return False, next((text[i:] for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops)), "")


class Reader:
    """A job's tokens as text. The job may be any number of tokens ahead, even past a stop string.

    It decodes the bytes of each token once. tokenizers' `DecodeStream` withholds a U+FFFD that the model wrote, takes
    quadratic time over a run of them, and raises on a stray byte.
    """

    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self.job = job
        self.position = job.prompt_length  # of the next token to read
        self._due_at = self.position + 1  # a length of the job's
        self.characters = 0  # where in the text that token starts
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None
        self.error: Exception | None = None
        self.thought_tokens = 0  # its markers included
        self._tokenizer = tokenizer
        self._hidden = tokenizer.special if job.params.skip_special_tokens else {}
        self._stops = StopStrings(job.params.stop, tokenizer.special_pattern) if job.params.stop else None
        prompt = itertools.islice(job.tokens, job.prompt_length)
        is_reply = job.reply is not None and not job.reply.continues
        # No text comes before. But a constraint has counted the space that SentencePiece would drop.
        self._opening = not job.params.is_constrained and (
            is_reply or all(token in tokenizer.special for token in prompt)
        )
        self._unfinished = b""  # a character whose bytes are still arriving
        self._invalid = 0  # runs of bytes that make no character, which are left out if no text follows
        self._pieces: list[str] = []
        self._marks: Mapping[int, str] = {}
        self._parser: ReplyParser | None = None
        if job.reply is not None and not job.reply.is_plain:
            self._marks = job.reply.dialect.marks
            self._parser = ReplyParser(job.reply, {id_: self._bytes_of(id_).decode() for id_ in self._marks})
        # Both grow as it reads. The text that it returns is the rest of the reply.
        self.thoughts = self._parser.thoughts if self._parser else []
        self.calls = self._parser.calls if self._parser else []

    @property
    def result(self) -> Completion | Exception | None:
        if self.finish_reason is None:
            return self.error
        text, reasoning = "".join(self._pieces), "".join(self.thoughts) or None
        return self.job.completion(
            self.position, text=text, finish_reason=self.finish_reason, reasoning=reasoning, tool_calls=self.calls
        )

    def has_news(self) -> bool:
        return self.position < len(self.job.tokens) or self.job.error is not None

    def is_due(self) -> bool:
        """For a caller that wants only the result: tokens that need no watching may gather, for `read_all`."""
        tokens = self.job.tokens
        if len(tokens) >= self._due_at or self.job.error is not None:
            return True
        return tokens[-1] in self.job.stop_tokens and len(tokens) > self.position

    def read_all(self) -> str:
        """The text of all the tokens so far, for less than reading each."""
        text, end = "", len(self.job.tokens) - 1  # only the last can have ended the job
        tokens = self.job.tokens[self.position : end]
        has_no_marker = not self._parser or (self._marks and self._marks.keys().isdisjoint(tokens))
        if len(tokens) > 1 and not (self._stops or self._opening) and has_no_marker:
            self.position = end
            shown = itertools.filterfalse(self._hidden.__contains__, tokens)
            text = self._decode(b"".join(map(self._tokenizer.token_bytes, shown)))
            if self._parser:
                self.thought_tokens += len(tokens) * self._parser.is_thinking
                text = self._parser.feed(text)
            self._pieces.append(text)
        while not (self.finish_reason or self.error) and self.has_news():
            text += self.read()
        is_watched = self._stops or self._parser or self._opening
        gathered = 1 if is_watched else GATHERED + self.job.serial % GATHERED  # not all of a batch in one step
        self._due_at = min(self.position + gathered, self.job.limit)
        return text

    def read(self) -> str:
        """The text of one more token, which may be none yet. After the last, there is a `result`."""
        job, stops = self.job, self._stops
        if self.position == len(job.tokens):
            self.error = job.error
            return ""
        if job.params.max_tokens == 0:  # the engine has drawn a token all the same
            self.finish_reason = "length"
            return ""
        token = job.tokens[self.position]
        self.position += 1
        stopped = token in job.stop_tokens
        data = b"" if stopped else self._bytes_of(token)
        if data and self._opening:
            data, self._opening = data[self._tokenizer.opening_space(token) :], False
        piece = self._decode(data)
        if stops:
            piece = stops.release(piece, "" if data else self._tokenizer.special.get(token, ""))
            stopped |= stops.found
        is_last, mark = stopped or self.position == job.limit, self._marks.get(token)
        if stops and (is_last or mark):
            piece, stops.held = piece + stops.held, ""
        if self._parser:
            piece = piece.removesuffix(data.decode()) + mark if mark and not stopped else piece
            was_thinking = self._parser.is_thinking
            piece = self._parser.feed(piece, is_last)
            self.thought_tokens += was_thinking or self._parser.is_thinking
        if is_last:
            job.cancelled = True  # the engine knows nothing of stop strings
            self.finish_reason = "length" if not stopped else "tool_calls" if self.calls else "stop"
        self._pieces.append(piece)
        return piece

    def _bytes_of(self, token: int) -> bytes:
        return b"" if token in self._hidden else self._tokenizer.token_bytes(token)

    def _decode(self, data: bytes) -> str:
        data = self._unfinished + data
        text, used = codecs.utf_8_decode(data, "tilewright.invalid", False)
        self._unfinished = data[used:]
        self.characters += len(text)
        if self._invalid or _INVALID in text:
            valid = text.rstrip(_INVALID)
            held, self._invalid = (self._invalid, len(text) - len(valid)) if valid else (0, self._invalid + len(text))
            return REPLACEMENT * held + valid.replace(_INVALID, REPLACEMENT)
        return text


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
