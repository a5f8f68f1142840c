"""Room for models, sums, and updates that wait their turn: memory up to a budget, then scratch files."""

import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO

import numpy as np

from fedkeel.tensors.dtypes import Bytes
from fedkeel.tensors.stored import FileRegion, MemoryRegion, Region

_UPDATES_IN_MEMORY = 4
"""As many as arrive at once. More would make memory grow with the number of sites."""
_ALWAYS_IN_MEMORY_BYTES = 2**24


class Staging:
    """A buffer is given back when the last view of it is dropped, and a file when its region is. Thread-safe.

    Both are reused, because writing to fresh pages is several times slower than to warm ones.
    """

    def __init__(self, budget_bytes: int, scratch: Path) -> None:
        self._budget_bytes = budget_bytes
        self._updates: weakref.WeakSet[MemoryRegion] = weakref.WeakSet()
        self._scratch = scratch
        self._idle: dict[int, list[Bytes]] = {}
        self._idle_files: list[IO[bytes]] = []
        self._spare_files = 0
        """How many have been idle ever since the last sweep."""
        self._lock = threading.Lock()

    def allocate(self, nbytes: int) -> Region:
        """Room for an update."""
        budget = min(self._budget_bytes, max(_UPDATES_IN_MEMORY * nbytes, _ALWAYS_IN_MEMORY_BYTES))
        with self._lock:
            fits = (len(self._updates) + 1) * nbytes <= budget
            # The model before the last has left its buffer, which one update of any size may have.
            if not (fits or (budget and not self._updates and self._idle.get(nbytes))):
                return self._lend_file()
            self._updates.add(region := MemoryRegion(self._lend(nbytes)))
            return region

    def memory(self, nbytes: int) -> Bytes:
        """A buffer outside the budget, for what has to be in memory. It holds whatever it held last."""
        with self._lock:
            return self._lend(nbytes)

    def sweep(self, *, everything: bool = False) -> None:
        """Close the files that were not needed since the last call, before the kernel writes them to disk."""
        with self._lock:
            count = len(self._idle_files) if everything else self._spare_files
            spare = [self._idle_files.pop(0) for _ in range(count)]
            self._spare_files = len(self._idle_files)
        for file in spare:
            file.close()

    def _lend_file(self) -> FileRegion:
        idle = self._idle_files
        # It has no name, so that a crash leaves nothing.
        file = idle.pop() if idle else tempfile.TemporaryFile(dir=self._scratch, buffering=0)  # noqa: SIM115
        self._spare_files = min(self._spare_files, len(idle))
        region = FileRegion(file)
        weakref.finalize(region, idle.append, file)
        return region

    def _lend(self, nbytes: int) -> Bytes:
        idle = self._idle.setdefault(nbytes, [])
        buffer = idle.pop() if idle else np.empty(nbytes, np.uint8)
        # A view refers to the array that owns its memory, unless a memoryview stands in between.
        loan = np.frombuffer(buffer.data, np.uint8)
        weakref.finalize(loan, idle.append, buffer)
        return loan
