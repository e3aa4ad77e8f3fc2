"""The ranks' collectives, on a backend of their own: the program's default process group is left alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from tilewright.models.shard import Shard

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

    def __init__(self, store: Store, shard: Shard, neighbours: list[torch.device]) -> None:
        self.shard, self.device = shard, neighbours[shard.rank % len(neighbours)]
        self.sharers = neighbours.count(self.device)
        self.is_nccl = self.device.type == "cuda" and self.sharers == 1
        self._store, self._one_machine = store, len(neighbours) == shard.ranks
        self._backend: Any = None

    def connect(self) -> None:
        """All ranks call this together, each from the thread that will take its steps."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        try:
            self._backend = self._new_backend()
        except RuntimeError as error:
            raise LostContactError(str(error)) from None
        self.add_up(torch.zeros(1, device=self.device)).item()  # NCCL connects on first use

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place."""
        if tensor.numel():  # a chunk from the middle of a prompt has no logits
            _run(self._backend.allreduce, tensor, distributed.AllreduceOptions())
        return tensor

    def copy_from_rank_0(self, tensor: torch.Tensor) -> None:
        options = distributed.BroadcastOptions()
        options.rootRank = 0
        _run(self._backend.broadcast, tensor, options)

    def abort(self) -> None:
        """Ends NCCL's kernels, which would wait for a dead rank for ever. It returns once no graph holds any."""
        backend, self._backend = self._backend, None
        if backend is not None and self.is_nccl:
            backend.abort()

    def _new_backend(self) -> Any:
        if self.is_nccl:
            with _watchdog_spares_the_process():
                return distributed.ProcessGroupNCCL(self._store, *self.shard, TIMEOUT)  # type: ignore[arg-type]
        gloo: Any = distributed.ProcessGroupGloo
        if not self._one_machine:
            return gloo(self._store, *self.shard, TIMEOUT)
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=LOOPBACK)], TIMEOUT
        return gloo(self._store, *self.shard, options)


@contextmanager
def _watchdog_spares_the_process() -> Iterator[None]:
    """By default torch's would end it at a peer's death, before we could tell the caller. A group reads this once."""
    name, clean_up_only = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"
    before, os.environ[name] = os.environ.get(name), clean_up_only
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before


def _run(collective: Callable[..., Any], tensor: torch.Tensor, options: Any) -> None:
    options.asyncOp = False  # NCCL then runs on the current stream, and leaves nothing to wait for
    try:
        if (work := collective([tensor], options)) is not None:
            work.wait()
    except RuntimeError as error:
        raise LostContactError(str(error)) from None
