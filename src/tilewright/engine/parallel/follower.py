"""A rank other than 0: loads its shard and takes the steps that it is sent, until rank 0 has gone."""

import os
import queue
import shutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

import torch

from tilewright.engine import placement
from tilewright.engine.parallel.group import GRACE, Group, LostContactError, Store, file_store
from tilewright.engine.parallel.link import GOODBYE, Link, join_rank_0, rank_error, torchrun_store, torchrun_world
from tilewright.models.checkpoint import Checkpoint
from tilewright.models.loader import Shard

Inbox = queue.SimpleQueue[Any]
Model = str | os.PathLike[str] | None  # None is rank 0's folder
FAULT_POLL = 0.5  # seconds
METHODS = ("run", "precompile", "run_undrawn", "draw", "update_weight", "wait")  # of the runner, that rank 0 may call


def follow_unless_first(ranks: int, model: Model) -> None:
    """Of the ranks that torchrun started, only the first comes back."""
    world = torchrun_world(ranks)
    if world is None or world.rank == 0:
        return
    store = torchrun_store()
    link = join_rank_0(world, store)
    _leave_signals_to_rank_0()
    closed = _serve(link, store, model)
    if not closed:
        print(f"error: rank 0 has died, or can no longer be reached from rank {world.rank}", file=sys.stderr)
    _exit(0 if closed else 1)


def _main(descriptor: str, store: str) -> NoReturn:
    _leave_signals_to_rank_0()
    _serve(Link(socket.socket(fileno=int(descriptor))), file_store(store), None)
    shutil.rmtree(Path(store).parent, ignore_errors=True)  # rank 0 was killed before it could
    _exit(0)


def _leave_signals_to_rank_0() -> None:
    """torchrun and systemd signal every rank, and rank 0 may have requests to finish. We end when it does."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def _serve(link: Link, store: Store, model: Model) -> bool:
    """Whether rank 0 said goodbye. This thread only listens, so it hears of the end whatever the work is stuck in."""
    inbox = Inbox()
    threading.Thread(target=_follow_or_report, args=(link, inbox, store, model), daemon=True).start()
    while (message := link.receive()) is not None and message != GOODBYE:
        inbox.put(message)
    return message is not None


def _follow_or_report(link: Link, inbox: Inbox, store: Store, model: Model) -> None:
    """The error is rank 0's to raise. If this process ended first, torchrun would stop that one before it could."""
    rank = inbox.get()
    try:
        _follow(rank, link, inbox, store, model)
    except Exception as error:
        if isinstance(error, LostContactError):
            time.sleep(GRACE)
        link.send(rank_error(rank, error))


def _follow(rank: int, link: Link, inbox: Inbox, store: Store, model: Model) -> NoReturn:
    plan, ranks, neighbours, threads = inbox.get()
    group = Group(Shard(rank, ranks), list(map(torch.device, neighbours)))
    device = placement.choose_device(group.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(max(1, threads // len(neighbours)))
    link.send(plan.fit(device, group))

    sizes, folder = inbox.get()
    runner = plan.load(Checkpoint(model, plan.settings.revision) if model else Checkpoint(folder), device, sizes, group)
    link.send("loaded")

    inbox.get()
    group.connect(store)
    while True:
        try:
            method, arguments = inbox.get(timeout=FAULT_POLL)
        except queue.Empty:
            runner.check()  # rank 0 may be waiting for a step in which this GPU has faulted
        else:
            if method not in METHODS:
                raise ValueError(f"rank 0 asked for {method!r:.60}")
            getattr(runner, method)(*arguments)


def _exit(status: int) -> NoReturn:
    """An orderly exit would wait for collectives that may never end."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


if __name__ == "__main__":
    _main(*sys.argv[1:])
