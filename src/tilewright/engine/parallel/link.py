"""The line between rank 0 and a follower. It never times out, and closes when either process ends, however it ends."""

import contextlib
import json
import socket
import struct
import threading
from typing import Any

Message = dict[str, Any]
_SIZES = struct.Struct("!II")


class Link:
    """A message is a JSON object, and plain bytes under the key "data". Any thread may send; one receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        self._connection, self._sending = connection, threading.Lock()

    def send(self, data: bytes = b"", **message: Any) -> None:
        """If the other end has gone, it is `receive` that tells."""
        text = json.dumps(message).encode()
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(_SIZES.pack(len(text), len(data)) + text + data)

    def receive(self) -> Message | None:
        """None once the other end has gone."""
        try:
            text, data = map(self._read, _SIZES.unpack(self._read(_SIZES.size)))
        except OSError:
            return None
        return json.loads(text) | {"data": data}

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)  # wakes the thread that is receiving
        self._connection.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (more := self._connection.recv(size - len(data))):
                raise ConnectionResetError
            data += more
        return data
