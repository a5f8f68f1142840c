"""A long link without loss, in a network namespace. Needs `ip` and /dev/net/tun.

Packets for FAR leave through a TUN device, and come back half a round trip later with their addresses
swapped. So the kernel's TCP feels the delay, which a proxy would hide. Each direction has its own rate.
"""

import ctypes
import fcntl
import math
import multiprocessing
import os
import struct
import subprocess
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from select import select

NEAR, FAR = "10.9.0.1", "10.9.0.2"
_MTU = 9000
_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001
_IPV4_WITHOUT_OPTIONS = 0x45
_SYN = 0x02
_MAX_TRANSFERS = 4096


class Transfer(ctypes.Structure):
    """A run of large packets in one direction, with the times at which the first and the last arrived."""

    _fields_ = (
        ("is_upload", ctypes.c_bool),
        ("bytes", ctypes.c_int64),
        ("began", ctypes.c_double),
        ("ended", ctypes.c_double),
    )


class Link:
    """Delays and paces the packets, and notes the transfers in memory that it shares with its parent."""

    def __init__(self, round_trip_seconds: float, bits_per_second: float) -> None:
        self._delay_seconds = round_trip_seconds / 2
        self._bytes_per_second = bits_per_second / 8
        self._server_ports: set[bytes] = set()
        self._under_way: dict[bool, deque[tuple[float, bytes]]] = {True: deque(), False: deque()}
        self._free_at = {True: 0.0, False: 0.0}
        self._transfers = multiprocessing.RawArray(Transfer, _MAX_TRANSFERS)
        self._count = 0

    def last_transfer(self, *, is_upload: bool, model_bytes: int) -> Transfer:
        """Return the last transfer in this direction that held one whole model."""
        whole = [
            t for t in self._transfers if t.is_upload == is_upload and 0.98 < t.bytes / model_bytes < 1.5
        ]
        return max(whole, key=lambda transfer: transfer.ended)

    def reflect(self, device: int) -> None:
        while True:
            for queue in self._under_way.values():
                while queue and queue[0][0] <= time.monotonic():
                    os.write(device, queue.popleft()[1])
            due = min((queue[0][0] for queue in self._under_way.values() if queue), default=None)
            select([device], [], [], due and max(0, due - time.monotonic()))
            with suppress(BlockingIOError):
                while True:
                    self._take(os.read(device, _MTU))

    def _take(self, packet: bytes) -> None:
        if packet[0] != _IPV4_WITHOUT_OPTIONS:
            return
        port = packet[22:24]
        if packet[33] == _SYN:
            self._server_ports.add(port)
        is_upload = port in self._server_ports
        sent_at = max(self._free_at[is_upload], time.monotonic()) + len(packet) / self._bytes_per_second
        self._free_at[is_upload] = sent_at
        due = sent_at + self._delay_seconds
        # The checksums are sums, so they hold for the swapped addresses too.
        self._under_way[is_upload].append((due, packet[:12] + packet[16:20] + packet[12:16] + packet[20:]))
        if len(packet) > _MTU // 2:
            self._note(is_upload, len(packet), due)

    def _note(self, is_upload: bool, size: int, due: float) -> None:
        transfer = self._transfers[self._count % _MAX_TRANSFERS]
        if transfer.is_upload != is_upload or not transfer.bytes:
            self._count += 1
            self._transfers[self._count % _MAX_TRANSFERS] = Transfer(is_upload, 0, due, due)
            transfer = self._transfers[self._count % _MAX_TRANSFERS]
        transfer.bytes += size
        transfer.ended = due


@contextmanager
def open_link(round_trip_seconds: float, bits_per_second: float = math.inf) -> Iterator[Link]:
    link = Link(round_trip_seconds, bits_per_second)
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"far", _IFF_TUN_NO_PI))
    for command in (f"address add {NEAR}/24 dev far", f"link set far up mtu {_MTU} txqueuelen 10000"):
        subprocess.run(["ip", *command.split()], check=True)
    reflector = multiprocessing.get_context("fork").Process(target=link.reflect, args=(device,), daemon=True)
    reflector.start()
    try:
        yield link
    finally:
        reflector.kill()
        reflector.join()
        os.close(device)
