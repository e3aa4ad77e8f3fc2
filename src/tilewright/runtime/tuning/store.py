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
ROOM_BYTES = 4096  # more than any result takes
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


@dataclass(frozen=True)
class Record:
    key: Key
    config: dict[str, Any]
    path: Path | None  # None if it could not be stored


def load(op: str) -> list[Record]:
    """All that is stored for an op, whatever the card and the release, newest first."""
    dated = []
    for path in cache.cache_dir().glob(f"tuning/{op}-*.v{FORMAT}.json"):
        try:
            content = json.loads(path.read_bytes())
            key = Key(op=content["op"], gpu=content["gpu"], source=content["source"], bucket=content["bucket"])
            dated.append((path.stat().st_mtime_ns, Record(key, dict(content["config"]), path)))
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning("Ignoring the damaged tuning result %s (%r); delete it, or tune again.", path, error)
    return [record for _, record in sorted(dated, key=lambda pair: -pair[0])]


def require_writable(key: Key) -> None:
    """Fails before the tuning, not after it, if the folder is read-only or the disk is full."""
    try:
        key.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=key.path.parent) as probe:
            probe.write(bytes(ROOM_BYTES))
    except OSError as error:
        raise OSError(f"cannot store tuning results ({error}); set TILEWRIGHT_CACHE_DIR to a writable folder") from None


def save(key: Key, config: dict[str, Any], seconds: float) -> None:
    content = {"format": FORMAT, **asdict(key), "config": config, "seconds": seconds}
    key.path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=key.path.parent) as scratch:
        partial = Path(scratch, "partial")
        with partial.open("w", encoding="utf-8") as file:
            json.dump(content, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(key.path)
