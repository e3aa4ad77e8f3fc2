"""What schemas and penalties cost: `LLM.generate` with every request under one, beside plain requests."""

import json
import random
import string
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.bench import decode
from tilewright.bench.method import new_run
from tilewright.bench.table import Row, Run, Suite, Table
from tilewright.engine.llm import LLM
from tilewright.engine.params import SamplingParams
from tilewright.engine.placement import choose_device

SUITE: Suite = {"schemas and penalties": {}}
_FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "reader"]},
    "email": {"type": "string", "pattern": r"^[a-z]{3,10}@[a-z]{3,10}\.(com|org)$"},
    "active": {"type": "boolean"},
    "note": {"type": "string", "maxLength": 200},
}
RECORD = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
KINDS: dict[str, dict[str, Any]] = {
    "plain": {},
    "schema": {"json_schema": {"type": "array", "items": RECORD, "minItems": 100}},  # so that it is never complete
    "penalties": {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
}


def measure(
    model: Annotated[str | None, typer.Option(help=f"{decode.MODEL_HELP}  [default: 8b; CPU: 135m]")] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Requests at once.  [default: 64; CPU: 4]")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="After a prompt of 32.  [default: 160; CPU: 8]")] = None,
    device: decode.Device = None,
    dtype: decode.Dtype = "auto",
) -> Run:
    place = choose_device(device)
    usual = ("8b", 64, 160) if place.type == "cuda" else ("135m", 4, 8)
    model, batch, tokens = model or usual[0], batch or usual[1], tokens or usual[2]
    with decode.folder_of(model) as source:
        if model in decode.SHAPES:
            write_tokenizer(source)
        with decode.load(model, source, device=place, dtype=dtype, max_batch=batch) as llm:
            if decode.PROMPT_TOKENS + tokens > llm.max_length:
                raise ValueError(f"this model has room for {llm.max_length:,} tokens; lower --tokens")
            _require_valid_record(llm)
            plain = SamplingParams(max_tokens=tokens, temperature=1, repetition_penalty=1, ignore_eos=True)
            contenders = {name: partial(generate, llm, batch, replace(plain, **kind)) for name, kind in KINDS.items()}
            rates = decode.tokens_per_second(dict(contenders))
            about = {"model": model, "dtype": str(llm.dtype).removeprefix("torch."), "batch": batch}
    return new_run("sampling", place) | about | {"new_tokens": tokens, "tokens_per_second": rates}


def tables(run: Run) -> Iterator[Table]:
    rates, name = run["tokens_per_second"], f"{run['model']}, batch {run['batch']}"
    rows = [Row(f"{name}, {kind}", {"with": rates[kind], "plain": rates["plain"]}) for kind in ("schema", "penalties")]
    yield Table("schemas", f"Schemas and penalties, {run['dtype']}", "tokens/s", rows, ("with",))


def generate(llm: LLM, batch: int, params: SamplingParams) -> int:
    prompts = decode.prompts(llm, batch, decode.PROMPT_TOKENS)
    return sum(len(completion.token_ids) for completion in llm.generate(prompts, params))


def _require_valid_record(llm: LLM) -> None:
    (completion,) = llm.generate([[1]], SamplingParams(max_tokens=llm.max_length, json_schema=RECORD, seed=0))
    if list(json.loads(completion.text)) != list(_FIELDS):
        raise AssertionError(f"the answer does not follow its schema: {completion.text!r}")


def write_tokenizer(folder: str) -> None:
    """Byte-level like Llama 3's: a token for each byte, made-up words, numbers and punctuation, and an end token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    size, draw = json.loads(Path(folder, "config.json").read_text())["vocab_size"], random.Random(0)
    # Nine in ten are words. Each kind has its letters, and the most of them in a token.
    kinds = [(string.ascii_lowercase, 10)] * 18 + [(string.digits, 3), (string.punctuation, 4)]
    spellings = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    while len(spellings) < size - 1:
        letters, longest = draw.choice(kinds)
        spellings[draw.choice(("", "Ġ")) + "".join(draw.choices(letters, k=draw.randint(2, longest)))] = None
    tokenizer = Tokenizer(models.BPE({spelling: id_ for id_, spelling in enumerate(spellings)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
