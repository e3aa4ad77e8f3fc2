"""Arguments that a model writes as pairs of a key and a value: reading them into JSON, and the grammar for them."""

import ast
import json
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import llguidance

from tilewright.engine.grammar import LARGEST_GRAMMAR, GrammarError
from tilewright.engine.reply_formats import Pairs

Schema = Any  # a JSON Schema, as a user gave it
# Only to find where a value ends. It is passed on as written, so that no number is rounded.
JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=int)
_WORDS = {"True": "true", "False": "false", "None": "null"}
_AS_WORDS = {"boolean": '"true" | "false" | "True" | "False"', "null": '"null" | "None"'}
_TYPES = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}  # or it is a number
_KEY = r"""[^\s:=,{}()\[\]"'<>\ud800-\udfff][^\n:=,{}()"'<>\ud800-\udfff]{0,255}"""
_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", "$defs", "definitions"}
_OF_OBJECT = {"type", "properties", "required", "additionalProperties"}
_OF_STRING = {"type", "enum", "const", "pattern", "minLength", "maxLength"}


class PairReader:
    def __init__(self, form: Pairs) -> None:
        before, between, after = re.split("KEY|VALUE", form.pair)
        key = r"[^\n<>\ud800-\udfff]{1,256}" if before else _KEY
        head, tail = (r"\s*+".join(map(re.escape, text.split())) for text in (before, between))
        self._key = re.compile(rf"\s*+{head}({key}){tail}" + "\n?" * between.endswith("\n"))
        self._between = re.compile(rf"\s*+{re.escape(form.between.strip())}")
        self._closing, self._padding = after.strip(), after[: len(after) - len(after.lstrip())]
        self._quote = quote = re.escape(form.quote) or "(?!)"
        self._token = re.compile(
            rf"""\s*+(?:{quote}(?P<quoted>.*?){quote}|(?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
            rf"""|(?P<sign>[][{{}}:,])|(?P<key>{_KEY})(?=:)|(?P<word>[\w.+-]++))""",
            re.DOTALL,
        )

    def read(self, text: str, at: int, parameters: Schema) -> tuple[str, int]:
        """A JSON object of the pairs that start there, and where they end. It raises if one is broken."""
        members, end = [], at
        while found := self._key.match(text, at):
            key = found[1].strip()
            if self._closing:
                end = text.index(self._closing, found.end())
                types = _types_of(_properties(parameters).get(key), parameters)
                value = self._bare(text[found.end() : end].removesuffix(self._padding), types)
                end += len(self._closing)
            else:
                value, end = self._literal(text, found.end())
            members.append(f"{_json(key)}: {value}")
            if not (following := self._between.match(text, end)):
                break
            at = following.end()
        return f"{{{', '.join(members)}}}", end

    def _bare(self, text: str, types: set[str]) -> str:
        """Only the schema tells the string 5 from the number."""
        try:
            value, end = self._literal(text, 0)
        except (ValueError, RecursionError):
            return _json(text)
        fits = "string" not in types or (types != {"string"} and _TYPES.get(value[0], "number") in types)
        return value if fits and not text[end:].strip() else _json(text)

    def _literal(self, text: str, at: int) -> tuple[str, int]:
        parts: list[str] = []
        depth = 0
        while depth or not parts:
            if not (token := self._token.match(text, at)):
                raise ValueError("a value is broken")
            at, kind = token.end(), str(token.lastgroup)
            part = token[kind]
            depth += (part in "[{") - (part in "]}") if kind == "sign" else 0
            if kind == "string":
                part = self._string(part)
            elif kind in ("quoted", "key"):
                part = _json(part)
            parts.append(f"{part} " if part in (",", ":") else _WORDS.get(part, part))
        if JSON.raw_decode(value := "".join(parts))[1] < len(value):
            raise ValueError("a value is broken")
        return value, at

    def _string(self, written: str) -> str:
        if re.search(self._quote, written):
            raise ValueError("a string has two kinds of quotes")
        try:
            JSON.decode(written)
        except ValueError:
            try:
                with warnings.catch_warnings(action="ignore"):  # of an unknown escape, which stays as it is
                    return _json(ast.literal_eval(written)).encode(errors="backslashreplace").decode()  # surrogates
            except SyntaxError:
                raise ValueError("a string is broken") from None
        return written


def written(form: Pairs, arguments: Mapping[str, Any]) -> str:
    """Near enough to how the model would write them, for a template that has no place for calls."""
    before, between, after = re.split("KEY|VALUE", form.pair)
    values = {key: value if after and isinstance(value, str) else _json(value) for key, value in arguments.items()}
    return form.between.join(f"{before}{key}{between}{value}{after}" for key, value in values.items())


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _properties(schema: Schema) -> Mapping[str, Schema]:
    listed = schema.get("properties") if isinstance(schema, Mapping) else None
    return listed if isinstance(listed, Mapping) else {}


def _branches(schema: Schema, root: Schema) -> list[Schema]:
    """The schemas of which a value must fit one, if that is all that this says."""
    said = {key: value for key, value in schema.items() if key not in _NOTES} if isinstance(schema, Mapping) else {}
    match said:
        case {"anyOf": list(branches)} | {"oneOf": list(branches)} if len(said) == 1:
            return branches
        case {"type": list(types)} if "enum" not in said:
            return [said | {"type": each} for each in types]
        case {"$ref": str(path)} if len(said) == 1 and path.startswith("#"):
            for key in path.split("/")[1:]:
                root = root.get(key) if isinstance(root, Mapping) else None
            return [] if root is None else [root]
    return []


def _types_of(schema: Schema, root: Schema) -> set[str]:
    """With "number" for integers too. It is empty if the schema does not say."""
    types: set[str] = set()
    schemas, seen = [schema], {}
    while schemas:
        if not isinstance(each := schemas.pop(), Mapping) or id(each) in seen:
            continue
        seen[id(each)] = each
        schemas += (branches := _branches(each, root))
        if isinstance(values := [each["const"]] if "const" in each else each.get("enum"), list):
            types |= {_TYPES.get(json.dumps(value)[0], "number") for value in values}
        elif not branches and isinstance(each.get("type"), str):
            types.add(each["type"].replace("integer", "number"))
    return types


class PairGrammar:
    """Adds the rules for one function's arguments. A value that it cannot put in the format's own way is JSON.

    `literal` gives the Lark for a text whose white space is optional, and `tokens` that for each mark.
    """

    def __init__(
        self,
        form: Pairs,
        parameters: Schema,
        name: str,
        rules: dict[str, str],
        literal: Callable[[str], str],
        tokens: Mapping[str, str],
    ) -> None:
        self._form, self._root, self._name = form, parameters, name
        self._rules, self._literal, self._tokens = rules, literal, tokens
        self._made: dict[str, str] = {}  # each schema's rule, so that one may refer to itself
        self._is_strict = not parameters["x-guidance"].get("lenient")
        self._before, self._between, after = re.split("KEY|VALUE", form.pair)
        self._closing, self._after = after.rstrip(), after[len(after.rstrip()) :]
        self._size = 0
        self._require_only(parameters, _OF_OBJECT | {"x-guidance"})
        try:
            rules[name] = self._members(parameters)
        except (TypeError, RecursionError) as error:
            raise GrammarError(f"a tool's parameters are no valid JSON Schema: {error}") from None

    def _members(self, schema: Schema) -> str:
        required, others = schema.get("required") or [], schema.get("additionalProperties", True)
        listed = dict.fromkeys(map(str, required), others) | dict(_properties(schema))
        keys = sorted(listed) if self._form.quote else list({**_properties(schema), **listed})
        between = self._literal(self._form.between)
        if not keys and others is not False:
            pair = self._rule(self._pair(r"/[A-Za-z_][A-Za-z0-9_]*/", others))
            return f"({pair} ({between} {pair})*)?"
        first = later = '""'  # the pairs from some key on, if there is none before them, and if there is
        for key in reversed(keys):
            pair, is_optional = self._rule(self._pair(_json(key), listed[key])), key not in required
            first = self._rule(f"{pair} {later}" + f" | {first}" * is_optional)
            later = self._rule(f"({between} {pair}){'?' * is_optional} {later}")
        return first

    def _pair(self, key: str, schema: Schema) -> str:
        edge = self._between[len(self._between.rstrip()) :]  # would be the value's, if it were optional
        between = f"{self._literal(self._between.rstrip())} {self._exact(edge)}"
        return f"{self._literal(self._before)} {key} {between} {self._value(schema)} {self._literal(self._after)}"

    def _value(self, schema: Schema) -> str:
        """With what closes it."""
        if (text := json.dumps(schema, sort_keys=True)) not in self._made:
            self._made[text] = name = self._rule("")
            self._rules[name] = self._alternatives(schema if isinstance(schema, Mapping) else {"allOf": [schema]})
        return self._made[text]

    def _alternatives(self, schema: Mapping[str, Any]) -> str:
        quote, said = self._form.quote, schema.keys() - _NOTES
        if branches := _branches(schema, self._root) if quote or self._closing else []:
            return " | ".join(map(self._value, branches))
        is_string = _types_of(schema, self._root) == {"string"}
        if is_string and self._closing:
            self._require_only(schema, _OF_STRING)
            return self._text(schema, self._closing)
        if is_string and quote and said <= _OF_STRING:
            return f"{self._exact(quote)} {self._text(schema, quote)}"
        if quote and schema.get("type") == "object" and said <= _OF_OBJECT:
            return f'"{{" {self._members(schema)} "}}"'
        if quote and schema.get("type") == "array" and said <= {"type", "items"}:
            item = self._value(schema.get("items", True))
            return f'"[" ({item} ("," {item})*)? "]"'
        if str(schema.get("type")) in _AS_WORDS and said == {"type"}:  # some models have learnt Python's
            return f"({_AS_WORDS[schema['type']]}) {self._exact(self._closing)}"
        needed = ("x-guidance", "$defs", "definitions") if '"$ref"' in json.dumps(schema) else ("x-guidance",)
        shared = {key: self._root[key] for key in needed if key in self._root}
        return f"{self._rule('%json ' + json.dumps(shared | dict(schema)))} {self._exact(self._closing)}"

    def _text(self, schema: Mapping[str, Any], closing: str) -> str:
        """A string without escapes, so that it cannot hold its closing."""
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if values is not None:
            return f"({' | '.join(map(_json, values))}) {self._exact(closing)}"
        least, most = (operator.index(schema[key]) if key in schema else "" for key in ("minLength", "maxLength"))
        conditions = [f"/(?s:.){{{least or 0},{most}}}/"]
        if pattern := str(schema.get("pattern", "")):
            start, end = ("(?s:.*)" * (anchor not in side) for anchor, side in (("^", pattern[0]), ("$", pattern[-1])))
            inner = llguidance.regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
            conditions.append(f"/{start}(?:{inner}){end}/")
        if closing in self._tokens:
            return f"{self._rule(' & '.join(conditions), str.upper)} {self._exact(closing)}"
        conditions.append(f"~(/(?s:.*)/ {_json(closing.strip())} /(?s:.*)/)")
        return self._rule(f"({' & '.join(conditions)}) {_json(closing)}", str.upper)

    def _require_only(self, schema: Mapping[str, Any], known: set[str]) -> None:
        if self._is_strict and (others := schema.keys() - known - _NOTES):
            raise GrammarError(
                f"a strict tool's schema has {min(others)}, which this model's format cannot enforce there"
            )

    def _exact(self, text: str) -> str:
        return self._tokens.get(text) or (_json(text) if text else "")

    def _rule(self, body: str, case: Callable[[str], str] = str.lower) -> str:
        self._size += len(body)
        if self._size > LARGEST_GRAMMAR:
            raise GrammarError(f"a tool's grammar takes more than {LARGEST_GRAMMAR:,} characters, which is the limit")
        self._rules[name := case(f"{self._name}_{len(self._rules)}")] = body
        return name
