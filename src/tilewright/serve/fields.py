"""Takes a JSON object apart, so that whatever nobody took can be refused by name."""

from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.serve.errors import ApiError, quoted

_KINDS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


class Fields:
    """A field that is null counts as absent."""

    def __init__(self, content: Any, path: str = "") -> None:
        if not isinstance(content, dict):
            raise ApiError(f"{path or 'the body'} is {quoted(content)}; it must be a JSON object", path or None)
        self._left = {name: value for name, value in content.items() if value is not None}
        self._prefix = f"{path}." if path else ""

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        if name not in self._left:
            return default
        value = self._left.pop(name)
        if type(value) in kinds or (type(value) is int and float in kinds):
            return value
        if type(value) is float and int in kinds and value.is_integer():
            return int(value)
        raise self.error(name, f"is {quoted(value)}; it must be {' or '.join(_KINDS[kind] for kind in kinds)}")

    def require(self, name: str, *kinds: type) -> Any:
        if name not in self._left:
            raise self.error(name, "is missing")
        return self.take(name, *kinds)

    def number(self, name: str, kind: type, lowest: int, highest: int | None = None, *, default: Any = None) -> Any:
        value = self.take(name, kind)
        if value is None:
            return default
        if not (lowest <= value < float("inf") if highest is None else lowest <= value <= highest):
            allowed = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
            raise self.error(name, f"is {quoted(value)}; it must be {allowed}")
        return value

    def refuse_the_rest(self, neutral: Mapping[str, Sequence[Any]]) -> None:
        """But for those whose value asks for nothing."""
        for name, value in self._left.items():
            if value not in neutral.get(name, ()):
                but = f", except as {' or '.join(map(quoted, neutral[name]))}" if name in neutral else ""
                raise self.error(name[:60], f"is not supported{but}", "unsupported_parameter")

    def error(self, name: str, complaint: str, code: str | None = None) -> ApiError:
        return ApiError(f"{self._prefix}{name} {complaint}", self._prefix + name, code=code)
