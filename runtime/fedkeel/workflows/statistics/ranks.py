"""Finds the values at some ranks of the pooled, blurred columns, from nothing but counts.

A float64 maps to a 64-bit key that sorts as the numbers do. Each question fixes four more bits of every key
that is sought, by asking how many values lie below 15 thresholds. So 16 questions give the exact values,
whatever their scale, and no site has to say where its range begins or ends.
"""

from collections.abc import Sequence

import numpy as np

from fedkeel.protocol.tasks import Kind
from fedkeel.tensors.dtypes import Array
from fedkeel.workflows.inquiry import Inquiry, Panel

_BITS_PER_QUESTION = 4
_KEY_OF_ZERO = np.uint64(2**63)
_BITS_OF_INFINITY = np.float64(np.inf).view(np.uint64)


def values_at(panel: Panel, keys: Sequence[str], ranks: Array) -> Inquiry[Array]:
    """Return a value for each of the ranks, which have a row for each column. Ranks count from 0."""
    found = np.zeros(ranks.shape, np.uint64)
    digits = np.arange(1, 2**_BITS_PER_QUESTION, dtype=np.uint64)
    for shift in map(np.uint64, reversed(range(0, 64, _BITS_PER_QUESTION))):
        candidates = found[..., None] + (digits << shift)
        below = yield from count_below(panel, keys, _as_numbers(candidates))
        # The value at a rank is the highest one that has no more than that many values below it.
        found += (below <= ranks[..., None]).sum(axis=-1).astype(np.uint64) << shift
    return _as_numbers(found)


def count_below(panel: Panel, keys: Sequence[str], thresholds: Array) -> Inquiry[Array]:
    """Return how many values lie below each threshold. The first axis is that of the columns."""
    question = {"topic": "below", "columns": list(keys), "thresholds": thresholds}
    return (yield from panel.ask(Kind.DESCRIBE, question)).totals["below"]


def _as_numbers(keys: Array) -> Array:
    is_negative = keys < _KEY_OF_ZERO
    distances = np.where(is_negative, _KEY_OF_ZERO - keys, keys - _KEY_OF_ZERO)
    magnitudes = np.minimum(distances, _BITS_OF_INFINITY).view(np.float64)
    return np.where(is_negative, -magnitudes, magnitudes)
