"""How ranks that torchrun has started find each other."""

import contextlib
import os
import secrets
import socket
from typing import NamedTuple

from torch import distributed

from tilewright.engine.parallel.group import GRACE, LOOPBACK, TIMEOUT, Store
from tilewright.engine.parallel.link import Link

# A machine that loses power closes no connection, so a silent one is probed, and given up after half a minute.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 30_000}
_met = False


class World(NamedTuple):
    rank: int
    ranks: int
    on_each_machine: int

    @property
    def is_one_machine(self) -> bool:
        return self.on_each_machine == self.ranks


def world(ranks: int) -> World | None:
    """None if torchrun did not start this process."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    if os.environ["WORLD_SIZE"] != str(ranks):
        raise ValueError(
            f"tensor_parallel is {ranks}, but WORLD_SIZE is {os.environ['WORLD_SIZE']}; have torchrun start {ranks} "
            "ranks in all, or unset RANK and WORLD_SIZE for tilewright to start its own"
        )
    return World(int(os.environ["RANK"]), ranks, int(os.environ.get("LOCAL_WORLD_SIZE", ranks)))


def store() -> Store:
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
