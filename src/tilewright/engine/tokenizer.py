"""A checkpoint's tokenizer and chat template. It may have neither: token ids need none."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.engine.detokenizer import INCOMPLETE
from tilewright.models.checkpoint import Checkpoint

Messages = Sequence[Mapping[str, Any]]
_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# A byte-level vocabulary spells a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))}


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        self._name = checkpoint.name
        self._loaded = _load(checkpoint, config) if any(map(checkpoint.has, _FILES)) else None
        self._backend = getattr(self._loaded, "backend_tokenizer", None)
        generation = checkpoint.read_json("generation_config.json") if checkpoint.has("generation_config.json") else {}
        self.stop_tokens: set[int | None] = set()
        for ids in (generation.get("eos_token_id"), config.eos_token_id, getattr(self._loaded, "eos_token_id", None)):
            for token in ids if isinstance(ids, list) else [ids]:
                if not isinstance(token, int | None):
                    raise ValueError(f"{self._name} has eos_token_id {ids!r}; it must be an integer or a list of them")
                self.stop_tokens.add(token)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._loaded is not None and self._loaded.chat_template)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        text.encode()  # names a lone surrogate, where the tokenizer would only say that it wants a string
        return self._required().encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_chat(self, messages: Messages) -> list[int]:
        if not isinstance(messages, Sequence) or not messages or not all(map(_is_message, messages)):
            raise ValueError('messages must be a non-empty list like [{"role": "user", "content": "Hello"}]')
        if not self._required().chat_template:
            raise ValueError(f"{self._name} has no chat template")
        try:
            text = self._required().apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the chat template of {self._name} refused the messages: {error}") from error
        return self.encode(text, add_special_tokens=False)  # the template has placed them

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        if self._backend is not None:  # for a token or two, transformers' wrapper takes most of the time
            return self._backend.decode(ids, skip_special_tokens)
        if self._loaded is None:
            return ""
        # The clean-up rewrites text around punctuation, which a stream would already have sent.
        return self._loaded.decode(list(ids), skip_special_tokens, clean_up_tokenization_spaces=False)

    def token_bytes(self, token: int) -> bytes:
        """What it stands for in the middle of a text, which may be part of a character."""
        alone = self.decode([token], skip_special_tokens=False)
        if INCOMPLETE in alone:
            spelling = self._required().convert_ids_to_tokens(token)
            if byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
                return bytes.fromhex(byte[1])
            if set(spelling) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[symbol] for symbol in spelling)
        return self.decode([token, token], skip_special_tokens=False)[
            len(alone) :
        ].encode()  # the first may lose a space

    def _required(self) -> Any:
        if self._loaded is None:
            raise FileNotFoundError(f"tokenizer.json is missing from {self._name}; without it, prompts must be ids")
        return self._loaded


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _load(checkpoint: Checkpoint, config: Any) -> Any:
    from transformers import AutoTokenizer

    try:
        # The engine has its own limit on length.
        loaded = AutoTokenizer.from_pretrained(
            checkpoint.folder, config=config, trust_remote_code=False, model_max_length=None
        )
    except Exception as error:  # the tokenizers library raises plain Exception
        for name in filter(checkpoint.has, ("tokenizer_config.json", "tokenizer.json")):
            try:
                json.loads(checkpoint.path(name).read_text(encoding="utf-8"))
            except ValueError as cause:
                raise ValueError(f"{checkpoint.path(name)} is not valid JSON in plain UTF-8: {cause}") from None
        if not checkpoint.has("tokenizer.json"):
            raise FileNotFoundError(f"tokenizer.json is missing from {checkpoint.name}") from error
        raise ValueError(f"the tokenizer files of {checkpoint.name} could not be read: {error}") from error
    if isinstance(loaded.chat_template, str):  # transformers would put a byte-order mark into every prompt
        loaded.chat_template = loaded.chat_template.removeprefix("\ufeff")
    return loaded
