"""Provides space for models, sums and waiting updates: memory up to a budget, and then scratch files."""

import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO

import numpy as np

from fedkeel.tensors.dtypes import Bytes
from fedkeel.tensors.stored import FileRegion, MemoryRegion, Region

_UPDATES_IN_MEMORY = 4
"""This many updates arrive at once. Holding more would make memory grow with the number of sites."""
_ALWAYS_IN_MEMORY_BYTES = 2**24
"""More updates than that stay in memory if together they are no larger than this, and fit the budget."""


class Staging:
    """A thread-safe pool of buffers and scratch files.

    A buffer returns to the pool when the last view of it is dropped, and a file when its region is dropped.
    Both are reused, because writing to fresh pages is several times slower than writing to warm ones.
    """

    def __init__(self, budget_bytes: int, scratch: Path) -> None:
        self._budget_bytes = budget_bytes
        self._updates: weakref.WeakSet[MemoryRegion] = weakref.WeakSet()
        self._scratch = scratch
        self._idle: dict[int, list[Bytes]] = {}
        self._sizes_in_use: set[int] = set()
        """The sizes of the buffers that were lent since the last call of `free_unused_sizes`."""
        self._idle_files: list[IO[bytes]] = []
        self._spare_files = 0
        """How many files have been idle ever since the last sweep."""
        self._lock = threading.Lock()

    def allocate(self, nbytes: int) -> Region:
        """Return space for an update: in memory if the budget allows, and otherwise in a scratch file."""
        useful_bytes = max(_UPDATES_IN_MEMORY * nbytes, _ALWAYS_IN_MEMORY_BYTES)
        budget = min(self._budget_bytes, useful_bytes)
        with self._lock:
            fits = (len(self._updates) + 1) * nbytes <= budget
            # The model before the last leaves an idle buffer behind. Using it costs no more memory, so one
            # update may have it even if that update is larger than the budget.
            can_use_idle_buffer = bool(budget and not self._updates and self._idle.get(nbytes))
            if not (fits or can_use_idle_buffer):
                return self._lend_file()
            region = MemoryRegion(self._lend(nbytes))
            self._updates.add(region)
            return region

    def memory(self, nbytes: int) -> Bytes:
        """Return a buffer that does not count against the budget, for what has to be in memory.

        The buffer is not cleared, so it holds whatever it held last.
        """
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

    def free_unused_sizes(self) -> None:
        """Free the buffers of each size that was not needed since the last call.

        The aggregator calls this once a round, because the answers to each question may have a new size.
        """
        with self._lock:
            self._idle = {size: idle for size, idle in self._idle.items() if size in self._sizes_in_use}
            self._sizes_in_use = set()

    def _lend_file(self) -> FileRegion:
        idle = self._idle_files
        # A temporary file has no name, so a crash leaves nothing behind.
        file = idle.pop() if idle else tempfile.TemporaryFile(dir=self._scratch, buffering=0)  # noqa: SIM115
        self._spare_files = min(self._spare_files, len(idle))
        region = FileRegion(file)
        weakref.finalize(region, idle.append, file)
        return region

    def _lend(self, nbytes: int) -> Bytes:
        self._sizes_in_use.add(nbytes)
        idle = self._idle.setdefault(nbytes, [])
        buffer = idle.pop() if idle else np.empty(nbytes, np.uint8)
        # Views of the loan have to keep the loan alive. numpy would point them straight at `buffer`, which
        # owns the memory, so the loan is made through a memoryview.
        loan = np.frombuffer(buffer.data, np.uint8)
        weakref.finalize(loan, idle.append, buffer)
        return loan
