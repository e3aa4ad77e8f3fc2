"""A server's options and its socket. Both come before the model loads, so this imports nothing slow."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass, field

BACKLOG = 2048


@dataclass(frozen=True)
class Options:
    name: str  # of the model, as clients give it
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    max_queue: int = 1024  # completions that may wait behind a full batch
    max_body_bytes: int = 4 * 2**20
    drain_seconds: float = 30.0
    allowed_origins: tuple[str, ...] = ()  # whose pages a browser may let read the answers

    def __post_init__(self) -> None:
        if not self.name:
            raise ValueError("the model's name is empty")
        # HTTP strips a header too, and a key read from a file ends in a newline.
        keys = tuple(key.strip() for key in self.api_keys)
        if not all(keys):
            raise ValueError("the API key is empty; to serve without one, give no key at all")
        if not all(key.isascii() and key.isprintable() for key in keys):
            raise ValueError("the API key must be printable ASCII, or clients could not send it")
        object.__setattr__(self, "api_keys", keys)
        origins = tuple(origin.strip().removesuffix("/").lower() for origin in self.allowed_origins)
        for origin in origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s,*]+", origin):
                raise ValueError(f"{origin!r} is not an origin; give one at a time, like http://localhost:3000")
        object.__setattr__(self, "allowed_origins", origins)


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        reason = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise OSError(f"cannot listen on port {port} of {host!r}: {reason}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token would wait for the last one's ACK
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
