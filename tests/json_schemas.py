"""Requests for JSON, each with a schema that uses other keywords."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items, **limits):
    return {"type": "array", "items": items, **limits}


WORD, FLAG = {"type": "string", "minLength": 1, "maxLength": 16}, {"type": "boolean"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = {
    "a person": record(name=WORD, age={"type": "integer", "minimum": 1, "maximum": 120}),
    "a mood": {"enum": ["happy", "sad", "très bien", None, 3]},
    "three colours": array(WORD, minItems=3, maxItems=3),
    "a price": record(amount={"type": "number", "exclusiveMinimum": 0, "maximum": 99.5}, currency={"const": "€"}),
    "a multiple of seven": {"type": "integer", "multipleOf": 7, "minimum": -70, "maximum": 7000},
    "a date": record(day={"type": "string", "format": "date"}),
    "an address on a network": {"type": "string", "format": "ipv4"},
    "a licence plate": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "a point and its label": array(False, prefixItems=[DIGIT, DIGIT, WORD], minItems=3),
    "a nickname, if any": record(nickname={"type": ["string", "null"], "maxLength": 10}),
    "a word or a flag": {"anyOf": [record(word=WORD), record(flag=FLAG)]},
    "a cat or a dog": {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, good=FLAG)]},
    "a small number": {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 40}]},
    "a linked list": record(value=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "a line": record(start={"$ref": "#/$defs/at"}, end={"$ref": "#/$defs/at"}) | {"$defs": {"at": record(x=DIGIT)}},
    "scores by name": {"type": "object", "additionalProperties": DIGIT, "minProperties": 1, "maxProperties": 2},
    "a book": record(title=WORD, pages=DIGIT, read=FLAG) | {"required": ["title"]},
    "a matrix": array(array(DIGIT, minItems=2, maxItems=2), minItems=2, maxItems=2),
    "a city in a country": record(**{'país "of"': WORD, "city": record(name=WORD, capital=FLAG)}),
    "anything": {"type": "object"},
}
