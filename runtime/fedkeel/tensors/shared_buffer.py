"""Memory that two processes share, through the descriptor of a nameless file."""

import ctypes
import mmap
import os
import tempfile
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p
from typing import Self

import numpy as np

from fedkeel.tensors.dtypes import Bytes

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = c_void_p
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
_libc.munmap.argtypes = (c_void_p, c_size_t)
_MFD_CLOEXEC = 1
_MAP_FAILED = c_void_p(-1).value


class SharedBuffer:
    """A nameless file that both processes map. It is reused, and grows when it has to."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapped: Bytes = np.empty(0, np.uint8)

    @classmethod
    def create(cls) -> Self:
        # Ask the C library, because some builds of Python, such as conda-forge's, lack os.memfd_create.
        create = getattr(_libc, "memfd_create", None)
        if create and (descriptor := create(b"fedkeel", _MFD_CLOEXEC)) >= 0:
            return cls(descriptor)
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    def view(self, nbytes: int) -> Bytes:
        if len(self._mapped) < nbytes:
            if os.fstat(self.descriptor).st_size < nbytes:
                os.ftruncate(self.descriptor, nbytes)
            self._mapped = _map(self.descriptor, nbytes)
        return self._mapped[:nbytes]

    def close(self) -> None:
        os.close(self.descriptor)


def _map(descriptor: int, nbytes: int) -> Bytes:
    """Return the file's first bytes as a writable array. The mapping lasts as long as any view of it.

    Before Python 3.13, each `mmap.mmap` keeps a copy of its descriptor. A process that hosts thousands of
    sites would run out of descriptors that way.
    """
    address = _libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    memory = (ctypes.c_ubyte * nbytes).from_address(address)
    unmap = weakref.finalize(memory, _libc.munmap, address, nbytes)
    # Other exit handlers and threads may still use the memory while the interpreter ends.
    unmap.atexit = False
    return np.frombuffer(memoryview(memory), np.uint8)
