"""Maps a file into memory without holding it open a second time.

Before Python 3.13, each `mmap.mmap` keeps a copy of its descriptor. A process that hosts thousands of sites
would run out of descriptors that way.
"""

import ctypes
import mmap
import os
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p

import numpy as np

from fedkeel.tensors.dtypes import Bytes

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = c_void_p
_libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, c_long)
_libc.munmap.argtypes = (c_void_p, c_size_t)
_MAP_FAILED = c_void_p(-1).value


def map_shared(descriptor: int, nbytes: int) -> Bytes:
    """Return the file's first bytes as a writable array. The mapping lasts as long as any view of it."""
    address = _libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    memory = (ctypes.c_ubyte * nbytes).from_address(address)
    unmap = weakref.finalize(memory, _libc.munmap, address, nbytes)
    # Other exit handlers and threads may still use the memory while the interpreter ends.
    unmap.atexit = False
    return np.frombuffer(memoryview(memory), np.uint8)
