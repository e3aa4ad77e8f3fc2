"""The line between rank 0 and a follower, and how ranks that torchrun has started find each other to open it."""

import contextlib
import dataclasses
import io
import os
import pickle
import secrets
import socket
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import distributed

from tilewright.engine.loop import EngineError
from tilewright.engine.parallel.group import GRACE, LOOPBACK, TIMEOUT, Store

GOODBYE = "goodbye"
# A rank's error keeps its class, the first of these that fits. Any other becomes the last.
_ERRORS = (FileNotFoundError, NotADirectoryError, PermissionError, OSError, ValueError, MemoryError, EngineError)
# A machine that loses power closes no connection, so a silent one is probed, and given up after half a minute.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 30_000}
_met = False


class Link:
    """It never times out, and closes when either process ends, however it ends. Any thread may send; one receives."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        self._socket, self._connection = connected, Connection(os.dup(connected.fileno()))
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        """If the other end has gone, it is `receive` that tells."""
        with self._sending, contextlib.suppress(OSError):
            self._connection.send_bytes(pickle.dumps(message, protocol=5))

    def receive(self) -> Any:
        """None once the other end has gone, or has sent anything but plain data."""
        try:
            return _DataUnpickler(io.BytesIO(self._connection.recv_bytes())).load()
        except (OSError, EOFError, pickle.UnpicklingError):
            return None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the thread that is receiving
        self._socket.close()


class _DataUnpickler(pickle.Unpickler):
    """Builds only our records, dtypes and errors. Whoever can reach torchrun's store can get a ticket from it."""

    def find_class(self, module: str, name: str) -> Any:
        found = vars(sys.modules[module]).get(name) if module in sys.modules else None
        is_ours = isinstance(found, type) and found.__module__.startswith(("tilewright.models.", "tilewright.engine."))
        if is_ours and (dataclasses.is_dataclass(found) or hasattr(found, "_fields")):
            return found
        if isinstance(found, torch.dtype) or any(found is kind for kind in _ERRORS):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def rank_error(rank: int, error: Exception) -> Exception:
    """As the caller will see it."""
    kind = next((kind for kind in _ERRORS if isinstance(error, kind)), None)
    return (kind or EngineError)(f"rank {rank} failed: {str(error) if kind and str(error) else repr(error)}")


class World(NamedTuple):
    rank: int
    ranks: int
    on_each_machine: int

    @property
    def is_one_machine(self) -> bool:
        return self.on_each_machine == self.ranks


def torchrun_world(ranks: int) -> World | None:
    """None if torchrun did not start this process."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    if os.environ["WORLD_SIZE"] != str(ranks):
        raise ValueError(
            f"tensor_parallel is {ranks}, but WORLD_SIZE is {os.environ['WORLD_SIZE']}; have torchrun start {ranks} "
            "ranks in all, or unset RANK and WORLD_SIZE for tilewright to start its own"
        )
    return World(int(os.environ["RANK"]), ranks, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))


def torchrun_store() -> Store:
    global _met
    if _met:
        raise ValueError("under torchrun a program can make only one LLM with tensor_parallel: its ranks end with it")
    shared, _, _ = next(distributed.rendezvous("env://", timeout=TIMEOUT))  # type: ignore[attr-defined]
    _met = True
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return distributed.PrefixStore(f"tilewright/{attempt}", shared)  # type: ignore[attr-defined]


def accept_followers(world: World, store: Store) -> list[Link]:
    """In order of rank. Each tells its rank by a ticket from the store, which a stray connection does not have."""
    tickets = [secrets.token_hex(16).encode() for _ in range(1, world.ranks)]
    links: dict[bytes, Link] = {}
    with _listen(world) as server:
        server.settimeout(TIMEOUT.total_seconds())
        for rank, ticket in enumerate(tickets, 1):
            store.set(f"invitation/{rank}", f"{server.getsockname()[1]} {ticket.decode()}")
        while len(links) < len(tickets):
            connection, ticket = server.accept()[0], b""
            connection.settimeout(GRACE)
            with contextlib.suppress(OSError), connection.makefile("rb") as file:
                ticket = file.read(len(tickets[0]))
            if ticket in tickets:
                links[ticket] = _link(connection)
            else:
                connection.close()
    return [links[ticket] for ticket in tickets]


def join_rank_0(world: World, store: Store) -> Link:
    port, ticket = store.get(f"invitation/{world.rank}").split()
    connection = socket.create_connection((LOOPBACK if world.is_one_machine else os.environ["MASTER_ADDR"], int(port)))
    connection.sendall(ticket)
    return _link(connection)


def _listen(world: World) -> socket.socket:
    if not world.is_one_machine and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server((LOOPBACK if world.is_one_machine else "", 0))


def _link(connection: socket.socket) -> Link:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):  # Linux has them all
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Link(connection)
