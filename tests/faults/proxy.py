"""A TCP proxy on loopback that misbehaves as middleboxes do. It sees only TLS, so it counts bytes."""

import asyncio
import contextlib
import math
from collections import Counter

_PIECE_BYTES = 2**14


class Proxy:
    """`cuts` lists, for one connection after another, a direction and the bytes after which it breaks."""

    def __init__(
        self, target_port, cuts=(), idle_seconds=None, deaf_after_bytes=math.inf, bytes_per_second=None
    ):
        self._target_port = target_port
        self.cuts = list(cuts)
        self._idle_seconds = idle_seconds
        self._bytes_per_second = bytes_per_second
        self.deaf_after_bytes = deaf_after_bytes
        """Once a site has sent this much on a connection, whatever is sent back to it is swallowed."""
        self.first_delay_seconds = 0
        """Nothing passes on a new connection for this long."""
        self.connections = self.idle_drops = self.swallowed_bytes = 0
        self.passed_bytes = Counter()
        """By direction, for all connections together."""
        self._tasks = set()

    @property
    def open_connections(self):
        return len(self._tasks)

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.drop_all()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def drop_all(self):
        for task in self._tasks:
            task.cancel()

    def _accept(self, reader, writer):
        self._tasks.add(task := asyncio.create_task(self._connect(reader, writer)))
        task.add_done_callback(self._tasks.discard)

    async def _connect(self, site_reader, site_writer):
        with contextlib.ExitStack() as stack, contextlib.suppress(ConnectionError):
            stack.callback(site_writer.transport.abort)
            reader, writer = await asyncio.open_connection("127.0.0.1", self._target_port)
            stack.callback(writer.transport.abort)
            self.connections += 1
            await asyncio.sleep(self.first_delay_seconds)
            passed = {"up": 0, "down": 0}
            try:
                async with asyncio.timeout(self._idle_seconds) as idle:
                    pumps = [
                        asyncio.create_task(self._pump("up", site_reader, writer, passed, idle)),
                        asyncio.create_task(self._pump("down", reader, site_writer, passed, idle)),
                    ]
                    for pump in pumps:
                        stack.callback(pump.cancel)
                    await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            except TimeoutError:
                self.idle_drops += 1

    async def _pump(self, direction, reader, writer, passed, idle):
        with contextlib.suppress(ConnectionError):
            while piece := await reader.read(_PIECE_BYTES):
                if self._idle_seconds and not idle.expired():
                    idle.reschedule(asyncio.get_running_loop().time() + self._idle_seconds)
                passed[direction] += len(piece)
                if passed.get("is cut"):
                    return
                if self.cuts and self.cuts[0][0] == direction and passed[direction] > self.cuts[0][1]:
                    passed["is cut"] = self.cuts.pop(0)
                    return
                if direction == "down" and passed["up"] > self.deaf_after_bytes:
                    self.swallowed_bytes += len(piece)
                    continue
                self.passed_bytes[direction] += len(piece)
                writer.write(piece)
                await writer.drain()
                if self._bytes_per_second:
                    await asyncio.sleep(len(piece) / self._bytes_per_second)
