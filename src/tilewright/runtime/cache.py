"""The disk cache of compiled kernels.

An entry is a folder. It counts only while its seal, a digest of its files that is written last, matches them:
whatever a kill or a bad disk leaves behind is rebuilt. A lock per entry makes concurrent processes compile it once.
"""

import hashlib
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

import filelock

from tilewright.runtime import terminal

T = TypeVar("T")
log = logging.getLogger("tilewright")
_SEAL = "seal"


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tilewright"
    return Path(os.environ.get("TILEWRIGHT_CACHE_DIR") or default).expanduser().absolute()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def build(
    name: str, key: tuple[object, ...], compile_in: Callable[[Path], T], in_memory: Callable[[], T] | None = None
) -> T:
    """Runs `compile_in` on the key's entry. If the cache is read-only or its disk full, compiles without it."""
    try:
        with entry(name, *key) as folder, nullcontext() if any(folder.iterdir()) else _progress.compiling(name):
            return compile_in(folder)
    except OSError as error:
        message = "Cannot write to the kernel cache (%s). Compiling %s without it; set TILEWRIGHT_CACHE_DIR to keep it."
        log.warning(message, error, name)
    if in_memory:
        return in_memory()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return compile_in(Path(scratch))
    except OSError as error:
        raise OSError(f"cannot compile {name} in a temporary folder either ({error}); set TMPDIR to another") from None


def remembered(name: str, key: tuple[object, ...], compute: Callable[[], bytes]) -> bytes:
    """For what is slow to work out, but not so slow that a cache that cannot be written is worth a word."""
    if _is_whole(folder := _folder(name, key)):
        return (folder / name).read_bytes()
    content = compute()
    with suppress(OSError), entry(name, *key) as folder:
        if not any(folder.iterdir()):
            (folder / name).write_bytes(content)
    return content


@contextmanager
def entry(name: str, *key: object) -> Iterator[Path]:
    """A folder that holds either all that was once compiled into it or nothing, for the caller to fill."""
    folder = _folder(name, key)
    if _is_whole(folder):
        yield folder
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if _is_whole(folder):  # by the lock's last holder
            yield folder
            return
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)
        folder.mkdir()
        try:
            yield folder
            (folder / _SEAL).write_bytes(_seal_for(folder))
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)  # gives back the room, which a temporary folder may need
            raise


class _Progress:
    """Or the pause would look like a hang. A terminal gets a line that comes and goes, and a log gets one warning."""

    def __init__(self) -> None:
        self._lock, self._done, self._has_warned = threading.Lock(), 0, False
        self._names: list[str] = []

    @contextmanager
    def compiling(self, name: str) -> Iterator[None]:
        log.info("Compiling %s", name)
        with self._lock:
            self._names.append(name)
            self._show()
        try:
            yield
        finally:
            with self._lock:
                self._names.remove(name)
                self._done += 1
                self._show()

    def _show(self) -> None:
        if terminal.is_interactive() and log.isEnabledFor(logging.WARNING):
            count, names = f"{self._done} of {self._done + len(self._names)}", ", ".join(dict.fromkeys(self._names))
            terminal.show_status(names and f"Compiling kernels, {count} done: {names}")
        elif not self._has_warned:
            self._has_warned = True
            log.warning("Compiling kernels on their first use; later runs load them from the cache")


_progress = _Progress()


def _folder(name: str, key: tuple[object, ...]) -> Path:
    return cache_dir() / "kernels" / f"{name}-{digest(*key)}"


def _seal_for(folder: Path) -> bytes:
    seal = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != _SEAL:
            seal.update(path.name.encode() + path.read_bytes())
    return seal.hexdigest().encode()


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / _SEAL).read_bytes() == _seal_for(folder)
    except OSError:
        return False
