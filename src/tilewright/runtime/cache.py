"""The disk cache of compiled kernels.

An entry is a folder. It counts only while its seal, a digest of its files that is written last, matches them:
whatever a kill or a bad disk leaves behind is rebuilt. A lock per entry makes concurrent processes compile it once.
"""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import filelock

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
        with entry(name, *key) as folder:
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


@contextmanager
def entry(name: str, *key: object) -> Iterator[Path]:
    """A folder that holds either all that was once compiled into it or nothing, for the caller to fill."""
    folder = cache_dir() / "kernels" / f"{name}-{digest(*key)}"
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
        # A warning, because Python shows nothing less by default and the pause would look like a hang.
        log.warning("Compiling %s (first use; later runs load it from the cache)", name)
        try:
            yield folder
            (folder / _SEAL).write_bytes(_seal_for(folder))
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)  # gives back the room, which a temporary folder may need
            raise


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
