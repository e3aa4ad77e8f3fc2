"""The disk cache of compiled kernels.

An entry is a folder. It counts only while its seal, a digest of its files that is written last, matches them:
whatever a kill or a bad disk leaves behind is rebuilt. A lock per entry makes concurrent processes compile it once.
"""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

log = logging.getLogger("tilewright")
_SEAL = "seal"


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tilewright"
    return Path(os.environ.get("TILEWRIGHT_CACHE_DIR") or default).expanduser().absolute()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@contextmanager
def entry(name: str, *key: object) -> Iterator[Path]:
    """A folder that holds either all that was once compiled into it or nothing, for the caller to fill."""
    folder = cache_dir() / "kernels" / f"{name}-{digest(*key)}"
    with ExitStack() as held:
        try:
            is_whole = _is_whole(folder) or _claim(folder, held)
        except OSError as error:
            log.warning("Cannot write to the kernel cache (%s); set TILEWRIGHT_CACHE_DIR to keep kernels.", error)
            is_whole, folder = False, Path(held.enter_context(tempfile.TemporaryDirectory()))
        if is_whole:
            yield folder
            return
        # A warning, because Python shows nothing less by default and the pause would look like a hang.
        log.warning("Compiling %s (first use; later runs load it from the cache)", name)
        yield folder
        (folder / _SEAL).write_bytes(_seal_for(folder))


def _claim(folder: Path, held: ExitStack) -> bool:
    """Locks the entry. Returns whether the lock's last holder made it whole, and empties it if not."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    held.enter_context(filelock.FileLock(f"{folder}.lock"))
    if _is_whole(folder):
        return True
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)
    folder.mkdir()
    return False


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
