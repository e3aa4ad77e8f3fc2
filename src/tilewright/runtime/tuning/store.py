"""The winners of tuning, kept as one small JSON file each under the cache folder's `tuning`.

A file is replaced in one step, so an interrupted run loses nothing and two tuners need no lock.
"""

import json
import logging
import os
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tilewright.runtime import cache

FORMAT = 1
log = logging.getLogger("tilewright")


@dataclass(frozen=True)
class Key:
    op: str
    gpu: str  # the card's name
    source: str  # a digest of the op's kernels
    bucket: dict[str, Any]  # the problem, with its sizes rounded

    @property
    def path(self) -> Path:
        # The format is part of the name, so that no release overwrites a file that only a later one can read.
        name = cache.digest(json.dumps(asdict(self), sort_keys=True))
        return cache.cache_dir() / "tuning" / f"{self.op}-{name}.v{FORMAT}.json"


def load(key: Key) -> Any:
    """The stored config as plain data, or None."""
    try:
        return json.loads(key.path.read_bytes())["config"]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        log.warning("Ignoring the damaged tuning result %s (%r); tuning again replaces it.", key.path, error)
        return None


def prepare(key: Key) -> None:
    """Fails now, not after the tuning, if the result could not be kept."""
    try:
        key.path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=key.path.parent).close()
    except OSError as error:
        raise OSError(f"cannot store tuning results ({error}); set TILEWRIGHT_CACHE_DIR to a writable folder") from None


def save(key: Key, config: dict[str, Any], seconds: float) -> None:
    prepare(key)
    content = {"format": FORMAT, **asdict(key), "config": config, "seconds": seconds}
    with tempfile.TemporaryDirectory(dir=key.path.parent) as scratch:
        partial = Path(scratch, "partial")
        with partial.open("w", encoding="utf-8") as file:
            json.dump(content, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(key.path)
