"""Tunes glibc's allocator. Fresh pages are several times slower to write to than ones that were used before.

Whoever has tuned it through the environment keeps their own settings.
"""

import ctypes
import os
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_MMAP_THRESHOLD = 32 * 2**20
_LARGEST_INT = 2**31 - 1


def keep_freed(nbytes: int) -> None:
    """Keep this much more freed memory for reuse than the most that glibc would come to keep by itself."""
    _set(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
    _set(_M_TRIM_THRESHOLD, min(2 * _LARGEST_MMAP_THRESHOLD + nbytes, _LARGEST_INT))


def share_one_arena() -> None:
    """Otherwise each of gRPC's threads keeps a pool of chunks to itself."""
    _set(_M_ARENA_MAX, 1)


def _set(option: int, value: int) -> None:
    if "malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(n.startswith("MALLOC_") for n in os.environ):
        return
    with suppress(ValueError, OSError):
        if os.confstr("CS_GNU_LIBC_VERSION"):
            ctypes.CDLL(None).mallopt(option, value)
