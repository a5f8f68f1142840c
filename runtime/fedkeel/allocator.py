"""Tunes glibc's allocator so that a process reuses the memory that it frees.

Fresh pages are several times slower to write to than pages that were used before. If the user has tuned the
allocator through the environment, nothing is changed.
"""

import ctypes
import os
from contextlib import suppress

# These are mallopt's options, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_LARGEST_MMAP_THRESHOLD = 32 * 2**20
_LARGEST_INT = 2**31 - 1


def keep_freed(nbytes: int) -> None:
    """Keep `nbytes` of freed memory for reuse, on top of the most that glibc would keep by itself."""
    _set(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
    _set(_M_TRIM_THRESHOLD, min(2 * _LARGEST_MMAP_THRESHOLD + nbytes, _LARGEST_INT))


def share_one_arena() -> None:
    """Make all threads allocate from one arena. Otherwise each gRPC thread keeps its own pool of chunks."""
    _set(_M_ARENA_MAX, 1)


def _set(option: int, value: int) -> None:
    if _is_tuned_by_user():
        return
    with suppress(ValueError, OSError):
        if os.confstr("CS_GNU_LIBC_VERSION"):
            ctypes.CDLL(None).mallopt(option, value)


def _is_tuned_by_user() -> bool:
    if "malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return True
    return any(name.startswith("MALLOC_") for name in os.environ)
