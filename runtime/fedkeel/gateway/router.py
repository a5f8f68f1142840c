"""Passes each TCP connection on to the server that its TLS hello names. The router decrypts nothing."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable

from fedkeel.limits import MAX_CONNECT_SECONDS

log = logging.getLogger(__name__)

Locate = Callable[[str], tuple[str, int] | None]
"""Returns the host and port for the first label of a server name, or None if it leads nowhere."""

_MAX_HELLO_BYTES = 2**16
_PIECE_BYTES = 2**18
_CONNECT_SECONDS = 3
"""An attempt that began before the cluster routed a Service never succeeds, so it is given up early."""


class Router:
    """Serves the connections of one listening socket."""

    def __init__(self, locate: Locate) -> None:
        self._locate = locate

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A site tries again by itself, so every failure here only closes the connection.
        with contextlib.closing(writer), contextlib.suppress(OSError):
            async with asyncio.timeout(MAX_CONNECT_SECONDS):
                name, hello = await _read_hello(reader)
            place = self._locate(name.partition(".")[0])
            if place is None:
                return
            async with asyncio.timeout(_CONNECT_SECONDS):
                inner_reader, inner_writer = await asyncio.open_connection(*place, limit=_PIECE_BYTES)
            with contextlib.closing(inner_writer):
                _notice_when_gone(writer)
                _notice_when_gone(inner_writer)
                inner_writer.write(hello)
                await asyncio.gather(_copy(reader, inner_writer), _copy(inner_reader, writer))


async def _read_hello(reader: asyncio.StreamReader) -> tuple[str, bytes]:
    """Return the server name that a client asks for, or "", and all the bytes that it has sent so far.

    OpenSSL parses the hello. It has no certificate, so its handshake fails once it has given us the name.
    """
    names: list[str] = []
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _connection, name, _context: names.append(name or "")
    incoming = ssl.MemoryBIO()
    handshake = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    hello = b""
    while len(hello) < _MAX_HELLO_BYTES and (piece := await reader.read(_MAX_HELLO_BYTES)):
        hello += piece
        incoming.write(piece)
        try:
            handshake.do_handshake()
        except ssl.SSLWantReadError:
            continue
        except ssl.SSLError:
            break
    return (names[0] if names else ""), hello


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Copy one direction, and then close the receiving side, which ends the other direction too."""
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while piece := await reader.read(_PIECE_BYTES):
            writer.write(piece)
            await writer.drain()


def _notice_when_gone(writer: asyncio.StreamWriter) -> None:
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
