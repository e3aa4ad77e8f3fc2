"""The ranks' collectives, on a backend of their own: the program's default process group is left alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from tilewright.models.loader import Shard

Store = Any  # where the ranks leave their addresses for each other
LOOPBACK = "127.0.0.1"
# How far apart the ranks may be in starting, or within one step. No death waits for this, and no idle engine meets it.
TIMEOUT = timedelta(minutes=30)
GRACE = 5.0  # seconds


def file_store(path: str) -> Store:
    return distributed.FileStore(path)  # type: ignore[attr-defined]


class LostContactError(RuntimeError):
    """Most likely the effect of another rank's failure, which has `GRACE` to be reported as the cause."""


class Group:
    """`neighbours` are the devices of the ranks on one machine. NCCL needs a GPU for each; gloo takes any."""

    def __init__(self, shard: Shard, neighbours: list[torch.device]) -> None:
        self.shard, self.device = shard, neighbours[shard.rank % len(neighbours)]
        self.sharers = neighbours.count(self.device)
        self.is_nccl = self.device.type == "cuda" and self.sharers == 1
        self._one_machine = len(neighbours) == shard.ranks
        self._backend: Any = None

    def connect(self, store: Store) -> None:
        """All ranks call this together, each from the thread that will take its steps."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        with _environment(self._nccl_variables() if self.is_nccl else {}):
            try:
                self._backend = self._new_backend(store)
            except RuntimeError as error:
                raise LostContactError(str(error)) from None
            self.all_reduce(torch.zeros(1, device=self.device)).item()  # NCCL connects on first use

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place."""
        if tensor.numel():  # a chunk from the middle of a prompt has no logits
            _run(self._backend.allreduce, tensor, distributed.AllreduceOptions())
        return tensor

    def broadcast(self, tensor: torch.Tensor) -> None:
        """From rank 0."""
        options = distributed.BroadcastOptions()
        options.rootRank = 0
        _run(self._backend.broadcast, tensor, options)

    def abort(self) -> None:
        """Ends NCCL's kernels, which would wait for a dead rank for ever. It returns once no graph holds any."""
        backend, self._backend = self._backend, None
        if backend is not None and self.is_nccl:
            backend.abort()

    def _nccl_variables(self) -> dict[str, str]:
        # Only clean up: by default torch would end the process at a peer's death, before we could tell the caller.
        variables = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
        if self._one_machine and not os.environ.get("NCCL_SOCKET_IFNAME"):
            variables["NCCL_SOCKET_IFNAME"] = "lo"
        return variables

    def _new_backend(self, store: Store) -> Any:
        if self.is_nccl:
            return distributed.ProcessGroupNCCL(store, self.shard.rank, self.shard.ranks, TIMEOUT)  # type: ignore[arg-type]
        gloo: Any = distributed.ProcessGroupGloo
        if not self._one_machine:
            return gloo(store, self.shard.rank, self.shard.ranks, TIMEOUT)
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=LOOPBACK)], TIMEOUT
        return gloo(store, self.shard.rank, self.shard.ranks, options)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """NCCL and its group have no other way to be told, and read these only as they connect."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def _run(collective: Callable[..., Any], tensor: torch.Tensor, options: Any) -> None:
    options.asyncOp = False  # NCCL then runs on the current stream, and leaves nothing to wait for
    try:
        if (work := collective([tensor], options)) is not None:
            work.wait()
    except RuntimeError as error:
        raise LostContactError(str(error)) from None
