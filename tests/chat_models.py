"""Checkpoints that chat as each family does, and a model that writes a set text."""

import json
from typing import NamedTuple

import tilewright as tw
import tiny_models

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
CITY["additionalProperties"] = False
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
ASK = [{"role": "user", "content": "Hi"}]

HERMES = """{% if tools %}<turn>system {{ tools | tojson }} Call with <tool_call>.<end>{% endif %}
{% for m in messages %}<turn>{{ m.role }} \
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<end>{% endfor %}
{% if add_generation_prompt %}<turn>assistant {{ mood }}{% if opens %}<think>\n{% endif %}
{% if enable_thinking is false %}<think></think>\n{% endif %}{% endif %}"""
LLAMA = """{% if tools is not none %}{{ tools | tojson }}{% endif %}{% for m in messages %}<turn>{{ m.role }} \
{% if 'tool_calls' in m %}{% if m.tool_calls | length != 1 %}{{ raise_exception('one call') }}{% endif %}\
{% set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}\
{% else %}{{ m.content }}{% endif %}<end>{% endfor %}<turn>assistant """
_MISTRAL = """{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{% if m.tool_calls %}CALLS\
{% elif m.role == 'tool' %}{% if m.tool_call_id | length != 9 %}{{ raise_exception('nine') }}{% endif %}\
[TOOL_RESULTS]{{ m.tool_call_id }}{{ m.content }}{% else %}<turn>{{ m.content }}{% endif %}<end>{% endfor %}"""
_LISTED = "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}"
_NAMED = """{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}\
[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"""


class Family(NamedTuple):
    template: str
    special: tuple[str, ...]
    added: tuple[str, ...]  # and not flagged as special
    call: str  # with NAME and ARGUMENTS
    between: str
    start: str = ""
    end: str = ""

    def calls(self, *calls):
        written = (self.call.replace("NAME", name).replace("ARGUMENTS", arguments) for name, arguments in calls)
        return self.start + self.between.join(written) + self.end


_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
_BRACKETS = ("[TOOL_CALLS]", "[TOOL_RESULTS]", "[ARGS]", "[CALL_ID]")
FAMILIES = {
    "qwen": Family(HERMES, (), _TAGS, f"<tool_call>\n{_CALL}\n</tool_call>", "\n"),
    "spelled": Family(HERMES, (), (), f"<tool_call>\n{_CALL}\n</tool_call>", "\n"),  # its markers are no tokens
    "llama": Family(LLAMA, ("<|python_tag|>",), (), _CALL.replace("arguments", "parameters"), "; "),
    "mistral-list": Family(_MISTRAL.replace("CALLS", _LISTED, 1), _BRACKETS, (), _CALL, ", ", "[TOOL_CALLS][", "]"),
    "mistral": Family(
        _MISTRAL.replace("CALLS", _NAMED, 1),
        (*_BRACKETS, "[THINK]", "[/THINK]"),
        (),
        "[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
        "",
    ),
}
HARMONY = Family(
    """{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}{% for m in messages %}\
{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}<|start|>\
{{ m.role }}{% if m.tool_calls %} to=functions.{{ m.tool_calls[0].function.name }}{% endif %}<|message|>{{ m.content }}\
<|end|>{% endfor %}<|start|>assistant""",
    ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    (),
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
    "<|end|><|start|>assistant",
)


def save(folder, family, template=None):
    tiny_models.save(folder, vocab_size=288, max_position_embeddings=2048, num_hidden_layers=1, tokenizer=False)
    tokenizer = tiny_models.byte_tokenizer()
    tokenizer.add_tokens(["<turn>", *family.special], special_tokens=True)
    tokenizer.add_tokens(list(family.added))
    tokenizer.chat_template = template or family.template
    tokenizer.save_pretrained(folder)
    return folder


class Actor:
    """Takes the place of an `LLM`'s model, and writes `script`, which the request's grammar must allow."""

    runs_ahead = False

    def __init__(self, folder, family, template=None, **settings):
        self.family, self.llm = family, tw.LLM(save(folder, family, template), device="cpu", **settings)
        self.engine, self.backend = self.llm._engine, self.llm._engine.tokenizer.required()
        self.model, self.engine.loop.model = self.engine.loop.model, self
        self.engine.loop.speculator = None
        self.script, self.prompt = [], ""

    def will_write(self, *parts):
        """A part is text, in which a marker is its token, or a list of ids."""
        parts = (self.backend.encode(part).ids if isinstance(part, str) else part for part in parts)
        self.script = [*(token for part in parts for token in part), tiny_models.EOS]

    def answer(self, *parts, params=None, messages=ASK, **options):
        self.will_write(*parts)
        return self.llm.chat(messages, tw.SamplingParams(**{"max_tokens": 2000} | (params or {})), **options)

    def text_of(self, ids):
        return self.backend.decode(list(ids), skip_special_tokens=False)

    def letters(self, text):
        """The ids that spell a marker without being it."""
        return [token for letter in text for token in self.backend.encode(letter).ids]

    def launch(self, pieces, drafts):
        draws = []
        for job, _, stop, samples in pieces:
            if samples and stop == job.prompt_length:
                self.prompt = self.text_of(job.tokens)
                if job.guide and job.guide.build.start.validate_tokens(self.script) < len(self.script):
                    raise ValueError(f"the grammar forbids {json.dumps(self.text_of(self.script))}")
            if samples:
                draws.append((job, self.script[stop - job.prompt_length], -1.0, None))
        return lambda: draws
