"""What a site's pods say to each other, as lines of JSON. The command itself never travels."""

import contextlib
import socket
import time
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

_MAX_LINE_BYTES = 4096
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 30_000}
"""A dead node closes no connection. With these settings, the kernel closes it after 30 seconds."""


@dataclass(frozen=True)
class Hello:
    """Another pod is ready to run the command."""

    group: str
    number: int
    host: str
    kind: Literal["hello"] = "hello"


@dataclass(frozen=True)
class Start:
    """The first pod is starting the command, and the other is to do the same."""

    pods: int
    store_port: int
    site_index: int
    site_count: int
    kind: Literal["start"] = "start"


@dataclass(frozen=True)
class Ended:
    """The command has ended on another pod. `how` is in words, such as "exited with code 1"."""

    how: str
    kind: Literal["ended"] = "ended"


@dataclass(frozen=True)
class Dismiss:
    """The run is over, so the other pod is to exit."""

    kind: Literal["dismiss"] = "dismiss"


Message = Hello | Start | Ended | Dismiss
_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


class Link:
    """One end of the connection between a site's first pod and another."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        self.socket = connection

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def send(self, message: Message) -> None:
        """Send a message if the connection still stands. If it does not, the next `receive` shows that."""
        with contextlib.suppress(OSError):
            self.socket.sendall(_MESSAGE.dump_json(message) + b"\n")

    def receive(self, timeout_seconds: float | None = None) -> Message | None:
        """Wait for a message. Return None if none comes in time, or if the connection is of no more use."""
        try:
            return _MESSAGE.validate_json(self._read_line(timeout_seconds))
        except (OSError, ValidationError):
            return None

    def _read_line(self, timeout_seconds: float | None) -> bytes:
        """Read byte by byte, because a buffer would hide the next message from `select`.

        The timeout is for the whole line, so that a slow sender cannot hold the reader up.
        """
        began = time.monotonic()
        self.socket.settimeout(timeout_seconds)
        line = b""
        while len(line) < _MAX_LINE_BYTES and (byte := self.socket.recv(1)) not in (b"", b"\n"):
            line += byte
            if timeout_seconds is not None:
                self.socket.settimeout(max(0, began + timeout_seconds - time.monotonic()))
        return line
