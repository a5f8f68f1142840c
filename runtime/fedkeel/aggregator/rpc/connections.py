"""Limits how many connections a site may keep open.

gRPC can refuse a call, but it has no way to close a connection, or to say which ones are open. So this module
finds the process's sockets by their peers' addresses, and shuts them down. To gRPC, the connection breaks.
"""

import asyncio
import contextlib
import ipaddress
import logging
import os
import socket
import stat
import urllib.parse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from fedkeel.limits import MAX_CONNECTIONS_PER_SITE

log = logging.getLogger(__name__)

_Peer = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]
_CHECK_SECONDS = 1
"""A check walks all of the process's sockets, so one check serves all who connect within this time."""


class Connections:
    """Remembers which connections each site has called over, and closes its least recently used ones.

    The newest always stay. So connections that died without being closed can never lock a site out.
    """

    def __init__(self, port: int) -> None:
        self._port = port
        self._sites: dict[str, str] = {}
        """By gRPC's name for a connection's peer, the site that last called from there."""
        self._peers: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """By site, its connections' peers, with the most recently used last."""
        self._has_excess = asyncio.Event()

    def note_call(self, site: str, peer: str) -> None:
        self._forget(peer)
        self._sites[peer] = site
        self._peers[site][peer] = None
        if len(self._peers[site]) > MAX_CONNECTIONS_PER_SITE:
            self._has_excess.set()

    async def keep_within_limit(self) -> None:
        while True:
            await self._has_excess.wait()
            self._has_excess.clear()
            await self._close_excess()
            await asyncio.sleep(_CHECK_SECONDS)

    async def _close_excess(self) -> None:
        known = list(self._sites)
        still_open = await asyncio.to_thread(lambda: {peer for peer, _ in self._sockets()})
        for peer in known:
            if _parse(peer) not in still_open:
                self._forget(peer)
        excess = set()
        for site, peers in self._peers.items():
            if oldest := list(peers)[:-MAX_CONNECTIONS_PER_SITE]:
                log.warning(
                    "%s has %d connections, and may have %d, so the least recently used are closed",
                    site,
                    len(peers),
                    MAX_CONNECTIONS_PER_SITE,
                    extra={"site": site},
                )
                excess.update(oldest)
        for peer in excess:
            self._forget(peer)
        if excess:
            await asyncio.to_thread(self._shut_down, set(map(_parse, excess)))

    def _forget(self, peer: str) -> None:
        if site := self._sites.pop(peer, None):
            del self._peers[site][peer]

    def _shut_down(self, peers: set[_Peer]) -> None:
        for peer, connection in self._sockets():
            if peer in peers:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def _sockets(self) -> Iterator[tuple[_Peer, socket.socket]]:
        """Yield each connection to the aggregator's port.

        Each socket is a duplicate, so it stays the same connection even if gRPC reuses its descriptor.
        """
        for entry in Path("/dev/fd").iterdir():
            # An error means that the descriptor has been closed, or is not a connected socket.
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                descriptor = os.dup(int(entry.name))
                stack.callback(os.close, descriptor)
                if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    continue
                connection = socket.socket(fileno=descriptor)
                stack.callback(connection.detach)
                is_internet = connection.family in (socket.AF_INET, socket.AF_INET6)
                if is_internet and connection.getsockname()[1] == self._port:
                    host, port, *_ = connection.getpeername()
                    yield _peer(host, port), connection


def _parse(name: str) -> _Peer:
    """Read gRPC's name for a peer, such as ipv4:10.0.0.1:443 or ipv6:%5B::1%5D:443."""
    host, _, port = urllib.parse.unquote(name).partition(":")[2].rpartition(":")
    return _peer(host.strip("[]"), int(port))


def _peer(host: str, port: int) -> _Peer:
    address = ipaddress.ip_address(host.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address, port
