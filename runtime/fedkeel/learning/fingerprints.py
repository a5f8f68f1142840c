"""Tells whether a loader has given the same batch again."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

_MAX_VALUES = 4096
"""About this many values are sampled from each array, which is plenty to tell two batches apart."""


def fingerprint(batch: Any) -> int:
    """Return a checksum of a sample of the batch's values."""
    return zlib.crc32(repr(_sample(batch)).encode())


def _sample(value: Any) -> Any:
    """Return plain Python values that stand for a batch. An object of an unknown type becomes None."""
    if isinstance(value, Mapping):
        return [_sample(part) for part in value.values()]
    if isinstance(value, list | tuple):
        return [_sample(part) for part in value]
    if hasattr(value, "reshape") and hasattr(value, "tolist") and not getattr(value, "is_sparse", False):
        flat = value.reshape(-1)
        # An odd stride keeps the sample from falling on the same pixel of every image.
        stride = (len(flat) // _MAX_VALUES) | 1
        return flat[::stride].tolist()
    if isinstance(value, str | bytes | int | float | np.generic):
        return value
    return None
