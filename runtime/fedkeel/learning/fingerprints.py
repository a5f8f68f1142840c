"""Tells whether a loader has given the same batch again."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

_MAX_VALUES = 4096
"""Of each array. Two different batches differ well within that."""


def fingerprint(batch: Any) -> int:
    return zlib.crc32(repr(_plain(batch)).encode())


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [_plain(part) for part in value.values()]
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    if hasattr(value, "reshape") and hasattr(value, "tolist") and not getattr(value, "is_sparse", False):
        flat = value.reshape(-1)
        # An odd stride keeps the sample from falling on the same pixel of every image.
        return flat[:: len(flat) // _MAX_VALUES | 1].tolist()
    return value if isinstance(value, str | bytes | int | float | np.generic) else None
