"""How a server is set up, beyond its engine. The command line reads this, so it imports nothing slow."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Options:
    name: str  # of the model, as clients give it
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 1024  # completions that may wait behind a full batch
    max_body_bytes: int = 4 * 2**20
    drain_seconds: float = 30.0

    def __post_init__(self) -> None:
        if not self.name:
            raise ValueError("the model's name is empty")
        if self.api_key is None:
            return
        key = self.api_key.strip()  # HTTP strips a header too, and a key read from a file ends in a newline
        if not key:
            raise ValueError("the API key is empty; to serve without one, give no key at all")
        if not (key.isascii() and key.isprintable()):
            raise ValueError("the API key must be printable ASCII, or clients could not send it")
        object.__setattr__(self, "api_key", key)
