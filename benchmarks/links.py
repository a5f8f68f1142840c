"""An HTTP proxy that stands for the sites' links. It limits their rate, cuts them, and counts their bytes.

Each site has a port of its own, and so a link of its own however many connections it opens. The proxy runs in
its own process. It keeps its counts in files, so that a site can note them as it begins a task.
"""

import json
import math
import multiprocessing
import socket
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

UP, DOWN, CUTS = range(3)
_PIECE_BYTES = 2**16
_BUFFER_BYTES = 2**18
"""The proxy's socket buffers are small. The kernel's own would hold megabytes, which a cut would lose."""
_BURST_SECONDS = 0.03
"""How much unused time a link may make up for. Without it, every late wake-up would lower the rate."""


@dataclass(frozen=True)
class Shape:
    """What a link does to the bytes that cross it."""

    bytes_per_second: float = math.inf
    """The rate in each direction."""
    cut_after_bytes: float = math.inf
    """A connection is closed once it has carried this much, in both directions together."""


@dataclass(frozen=True)
class RoundCost:
    """What one round took. The bytes are those of one site, averaged over the sites."""

    seconds: float
    bytes_up: float
    bytes_down: float


class Meter:
    """The counts of one site's link, and what they were as the site began each round."""

    def __init__(self, folder: Path) -> None:
        self._marks = folder / "marks.jsonl"
        file = folder / "counts"
        self.counts = np.memmap(file, np.int64, "r+" if file.exists() else "w+", shape=3)

    def mark(self, round: int) -> None:
        """Note that the site has the model for this round. All processes share Linux's monotonic clock."""
        with self._marks.open("a") as file:
            print(json.dumps([round, time.monotonic(), *self.counts[:CUTS].tolist()]), file=file)

    def marks(self) -> np.ndarray:
        """Return a row for each round, with the time and the bytes up and down so far."""
        rows = np.array([json.loads(line) for line in self._marks.read_text().splitlines()])
        if rows[:, 0].tolist() != list(range(1, len(rows) + 1)):
            raise AssertionError(f"{self._marks} shows a round that was skipped or trained twice")
        return rows[:, 1:]


def steady_round(meters: Sequence[Meter]) -> RoundCost:
    """Return the median cost from the start of one round's training to the start of the next.

    That span holds one upload, one aggregation and one download. It never holds a site's first download. A
    round starts when the last site has its model.
    """
    marks = np.array([meter.marks() for meter in meters])
    starts = marks[:, :, 0].max(axis=0)
    up, down = np.median(np.diff(marks[:, :, 1:].mean(axis=0), axis=0), axis=0)
    return RoundCost(statistics.median(end - start for start, end in pairwise(starts)), up, down)


@contextmanager
def open_links(folders: Sequence[Path], target: str, shape: Shape) -> Iterator[list[str]]:
    """Yield a proxy's URL for each site's folder. Every link leads to `target`, whatever a site asks for."""
    host, port = target.split(":")
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((host, 0))) for _ in folders]
        links = [_Link(Meter(folder), (host, int(port)), shape) for folder in folders]
        proxy = multiprocessing.get_context("fork").Process(target=_serve, args=(links, listeners))
        proxy.start()
        stack.callback(proxy.join)
        stack.callback(proxy.kill)
        yield [f"http://{host}:{listener.getsockname()[1]}" for listener in listeners]


class _TokenBucket:
    """Paces one direction of a link."""

    def __init__(self, bytes_per_second: float) -> None:
        self._bytes_per_second = bytes_per_second
        self._free_at = 0.0
        self._lock = threading.Lock()

    def wait_for(self, count: int) -> None:
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now - _BURST_SECONDS) + count / self._bytes_per_second
            seconds = self._free_at - now
        if seconds > 0:
            time.sleep(seconds)


class _Link:
    """Carries all connections of one site."""

    def __init__(self, meter: Meter, target: tuple[str, int], shape: Shape) -> None:
        self._counts = meter.counts
        self._target = target
        self._shape = shape
        self._buckets = {way: _TokenBucket(shape.bytes_per_second) for way in (UP, DOWN)}
        self._lock = threading.Lock()

    def accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self._carry, args=(listener.accept()[0],), daemon=True).start()

    def _carry(self, site: socket.socket) -> None:
        with suppress(OSError), site, socket.create_connection(self._target) as server:
            for end in (site, server):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            _answer_connect(site)
            carried = {UP: 0, DOWN: 0}
            downwards = threading.Thread(target=self._pump, args=(server, site, DOWN, carried))
            downwards.start()
            self._pump(site, server, UP, carried)
            downwards.join()
            with self._lock:
                self._counts[CUTS] += sum(carried.values()) >= self._shape.cut_after_bytes

    def _pump(self, source: socket.socket, sink: socket.socket, way: int, carried: dict[int, int]) -> None:
        """Copy one direction until it ends or is cut, and then end the other direction too."""
        with suppress(OSError):
            while sum(carried.values()) < self._shape.cut_after_bytes and (
                piece := source.recv(_PIECE_BYTES)
            ):
                self._buckets[way].wait_for(len(piece))
                carried[way] += len(piece)
                with self._lock:
                    self._counts[way] += len(piece)
                sink.sendall(piece)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def _serve(links: Sequence[_Link], listeners: Sequence[socket.socket]) -> None:
    for link, listener in zip(links, listeners, strict=True):
        threading.Thread(target=link.accept, args=(listener,), daemon=True).start()
    multiprocessing.parent_process().join()


def _answer_connect(site: socket.socket) -> None:
    request = b""
    while not request.endswith(b"\r\n\r\n"):
        if not (byte := site.recv(1)):
            raise ConnectionError("the site has gone")
        request += byte
    site.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
