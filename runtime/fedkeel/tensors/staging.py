"""Room for updates that wait their turn: memory up to a budget, then scratch files."""

import threading
import weakref
from pathlib import Path

import numpy as np

from fedkeel.tensors.dtypes import Bytes
from fedkeel.tensors.stored import FileRegion, MemoryRegion, Region


class Staging:
    """A region is given back when its last tensor is dropped. Thread-safe.

    Buffers are reused because writing to fresh pages is several times slower than to warm ones.
    """

    def __init__(self, budget_bytes: int, scratch: Path) -> None:
        self._unspent_bytes = budget_bytes
        self._scratch = scratch
        self._idle: dict[int, list[Bytes]] = {}
        self._lock = threading.Lock()

    def allocate(self, nbytes: int) -> Region:
        with self._lock:
            idle = self._idle.setdefault(nbytes, [])
            if idle:
                buffer = idle.pop()
            elif nbytes <= self._unspent_bytes:
                self._unspent_bytes -= nbytes
                buffer = np.empty(nbytes, np.uint8)
            else:
                return FileRegion(self._scratch)
        region = MemoryRegion(buffer)
        weakref.finalize(region, idle.append, buffer)
        return region
