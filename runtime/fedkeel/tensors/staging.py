"""Provides space for models, sums and updates: memory up to a budget, and then scratch files."""

import os
import tempfile
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from fedkeel.tensors.dtypes import Bytes
from fedkeel.tensors.stored import FileRegion, MemoryRegion, Region

_UPDATES_IN_MEMORY = 4
"""Holding more updates than this would make memory grow with the number of sites."""
_ALWAYS_IN_MEMORY_BYTES = 2**24
"""More updates than that stay in memory if together they are no larger than this, and fit the budget."""
_SHARES_OF_THE_BUDGET = 3
"""Updates get at most one of these shares. The rest is for models and sums, which are read more often."""
_STAT_BLOCK_BYTES = 512


@dataclass(frozen=True, eq=False)
class _ScratchFile:
    """An open file that has no name, so that a crash leaves nothing behind."""

    file: IO[bytes]
    nbytes: int


class Staging:
    """A thread-safe pool of buffers and scratch files. Its buffers never total more than the budget.

    A buffer returns to the pool when the last view of it is dropped, and a file when its region is dropped.
    Both are reused, because writing to fresh pages is several times slower than writing to warm ones. So a
    region starts with whatever it held last.

    Allocating a region and writing to it raise OSError if the scratch folder is full.
    """

    def __init__(self, budget_bytes: int, scratch: Path) -> None:
        self.budget_bytes = budget_bytes
        self.scratch = scratch
        self._updates: weakref.WeakSet[Region] = weakref.WeakSet()
        """The updates that are in memory."""
        self._buffer_bytes = 0
        """The size of all buffers, whether they are lent or idle."""
        self._sizes_in_use: set[int] = set()
        """The sizes of the buffers that were wanted since the last call of `free_unused_sizes`."""
        self._files: set[_ScratchFile] = set()
        # A finalizer may append to these two lists at any moment, so they are changed only item by item.
        self._idle_buffers: list[Bytes] = []
        self._idle_files: list[_ScratchFile] = []
        self._spare_files: set[_ScratchFile] = set()
        """The files that have been idle ever since the last sweep."""
        self._lock = threading.Lock()

    def allocate(self, nbytes: int) -> Region:
        """Return space for a site's upload."""
        useful_bytes = max(_UPDATES_IN_MEMORY * nbytes, _ALWAYS_IN_MEMORY_BYTES)
        share_bytes = min(self.budget_bytes // _SHARES_OF_THE_BUDGET, useful_bytes)
        with self._lock:
            fits = (len(self._updates) + 1) * nbytes <= share_bytes
            if fits and (region := self._lend_buffer(nbytes)):
                self._updates.add(region)
                return region
            return self._lend_file(nbytes)

    def allocate_own(self, nbytes: int) -> Region:
        """Return space for what the aggregator makes itself: a model, a sum or an optimizer's state."""
        with self._lock:
            return self._lend_buffer(nbytes) or self._lend_file(nbytes)

    def disk_bytes(self) -> int:
        """How much of the disk the scratch files take now."""
        with self._lock:
            return _STAT_BLOCK_BYTES * sum(os.fstat(each.file.fileno()).st_blocks for each in self._files)

    def sweep(self, *, everything: bool = False) -> None:
        """Close the files that were not needed since the last call, before the kernel writes them to disk."""
        with self._lock:
            spare = [each for each in self._idle_files if everything or each in self._spare_files]
            for each in spare:
                self._idle_files.remove(each)
                self._files.remove(each)
            self._spare_files = set(self._idle_files)
        for each in spare:
            each.file.close()

    def free_unused_sizes(self) -> None:
        """Free the buffers of each size that was not needed since the last call.

        The aggregator calls this once a round, because the answers to each question may have a new size.
        """
        with self._lock:
            for index in reversed(range(len(self._idle_buffers))):
                if len(self._idle_buffers[index]) not in self._sizes_in_use:
                    self._buffer_bytes -= len(self._idle_buffers.pop(index))
            self._sizes_in_use = set()

    def _lend_buffer(self, nbytes: int) -> MemoryRegion | None:
        """Return None if no buffer of this size is idle, and a new one would exceed the budget."""
        self._sizes_in_use.add(nbytes)
        index = _last_of_size(self._idle_buffers, nbytes)
        if index is not None:
            buffer = self._idle_buffers.pop(index)
        elif self._buffer_bytes + nbytes <= self.budget_bytes:
            buffer = np.empty(nbytes, np.uint8)
            self._buffer_bytes += nbytes
        else:
            return None
        # Views of the loan have to keep the loan alive. numpy would point them straight at `buffer`, which
        # owns the memory, so the loan is made through a memoryview.
        loan = np.frombuffer(buffer.data, np.uint8)
        weakref.finalize(loan, self._idle_buffers.append, buffer)
        return MemoryRegion(loan)

    def _lend_file(self, nbytes: int) -> FileRegion:
        # Reuse only a file of the same size, because a larger one would keep disk space that nobody needs.
        index = _last_of_size(self._idle_files, nbytes)
        lent = self._new_file(nbytes) if index is None else self._idle_files.pop(index)
        self._spare_files.discard(lent)
        region = FileRegion(lent.file)
        weakref.finalize(region, self._idle_files.append, lent)
        return region

    def _new_file(self, nbytes: int) -> _ScratchFile:
        file = tempfile.TemporaryFile(dir=self.scratch, buffering=0)  # noqa: SIM115
        try:
            # This takes no disk space yet. It lets padding be read although it is never written.
            file.truncate(nbytes)
        except OSError:
            file.close()
            raise
        new = _ScratchFile(file, nbytes)
        self._files.add(new)
        return new


def _last_of_size(idle: list[Bytes] | list[_ScratchFile], nbytes: int) -> int | None:
    """Return the index of the item of this size that was used last, and so has the warmest pages."""
    for index in reversed(range(len(idle))):
        if idle[index].nbytes == nbytes:
            return index
    return None
