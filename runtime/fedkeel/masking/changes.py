"""Encodes a site's change to the model as 64-bit words, which add up exactly.

    word = rint((trained - received) * share * scale), worked in float64

The members' shares add up to 1, and no change is above `maxChange`. With a scale of 2^62 / maxChange, the
total therefore fits a signed word, whatever the sites and their weights.

Under Central privacy, `clipNorm` bounds the change instead. Every site then has the same share, and rounds
towards zero, so that neither rounding nor another site can make it count for more than the noise covers.
"""

import math
from collections.abc import Iterator

import numpy as np

from fedkeel import limits
from fedkeel.privacy.clipping import is_trained
from fedkeel.protocol.cohorts import Cohort
from fedkeel.spec.site_settings import MaskingSettings
from fedkeel.tensors.dtypes import Array, DType, Model, TensorError, is_float
from fedkeel.tensors.layout import Layout, TensorInfo
from fedkeel.tensors.stored import places

_TOTAL_BITS = 62
_BITS_OF_A_COHORT = limits.MAX_COHORT.bit_length()
_BLOCK_VALUES = 2**15


def scale_of(settings: MaskingSettings) -> float:
    """Return the power of two by which the total of the words exceeds what it stands for."""
    if settings.clip_norm is None:
        return 2.0**_TOTAL_BITS / settings.max_change
    return 2.0 ** (_TOTAL_BITS - _BITS_OF_A_COHORT - math.ceil(math.log2(settings.clip_norm)))


def share_of(weight: float, cohort: Cohort) -> float:
    return weight / math.fsum(entry.weight for entry in cohort.entries)


def require_encodable(layout: Layout, trained: Model, received: Model, settings: MaskingSettings) -> None:
    """Raise TensorError unless every change fits. Nothing is clipped, since that would go unseen."""
    for info in layout:
        if _is_surely_within(settings.max_change, trained[info.name], received[info.name]):
            continue
        for change in _changes(trained[info.name], received[info.name]):
            largest = _largest(change)
            if not math.isfinite(largest):
                raise TensorError(f"tensor {info.name!r} holds NaN or infinity; try a lower learning rate")
            if largest > settings.max_change and settings.clip_norm is None:
                raise _changed_too_much(info, settings.max_change)


def _changed_too_much(info: TensorInfo, max_change: int) -> TensorError:
    fix = "try a lower learning rate"
    if info.buffer:
        fix = "scale the inputs down, or name the tensor in localTensors"
    return TensorError(
        f"a value of tensor {info.name!r} has changed by more than {max_change}; {fix}, "
        "or raise spec.secureAggregation.maxChange in a new run"
    )


def encode(
    info: TensorInfo, trained: Array, received: Array, share: float, settings: MaskingSettings
) -> Iterator[Array]:
    """Yield one tensor's words, a block at a time. Under Central privacy, `share` is the clipping factor."""
    is_clipped = settings.clip_norm is not None
    factor = share * scale_of(settings)
    for change in _changes(trained, received):
        if is_clipped and not is_trained(info):
            change[:] = 0
        change *= factor
        if not is_clipped:
            np.rint(change, out=change)
        yield change.astype(np.int64).view(np.uint64)


def decode(words: Array, settings: MaskingSettings) -> Array:
    """Return the float64 change that a block of the total stands for."""
    change: Array = words.view(np.int64) * (1 / scale_of(settings))
    return change


def changed(before: Array, change: Array) -> Array:
    """Add a change to a block of the model. Whole numbers are added exactly, and stay within their type."""
    if is_float(before.dtype):
        after: Array = before.astype(np.float64) + change
        return after
    lowest, highest = _range_of(before.dtype)
    steps = np.rint(np.abs(change)).astype(np.uint64)
    ranks = _ranks(before)
    raised = ranks + np.minimum(steps, np.uint64(highest - lowest) - ranks)
    lowered = ranks - np.minimum(steps, ranks)
    return (np.where(change > 0, raised, lowered) - np.uint64(-lowest)).astype(before.dtype)


def _is_surely_within(limit: float, trained: Array, received: Array) -> bool:
    """Return whether the values are too small to differ by more than `limit`. NaN gives False.

    For float32, this is several times quicker than working out each change.
    """
    return trained.dtype == np.float32 and _largest(trained) + _largest(received) <= limit


def _largest(values: Array) -> float:
    """Return the largest magnitude, or NaN if any value is NaN."""
    return float(max(values.max(initial=0), -values.min(initial=0)))


def _changes(trained: Array, received: Array) -> Iterator[Array]:
    """Yield trained - received in float64, a block at a time."""
    trained = trained.reshape(-1)
    received = received.reshape(-1)
    subtract = _float_difference if is_float(trained.dtype) else _whole_difference
    for place in places(len(trained), _BLOCK_VALUES):
        yield subtract(trained[place], received[place])


def _float_difference(trained: Array, received: Array) -> Array:
    change = trained.astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        np.subtract(change, received, out=change, casting="unsafe")
        # An infinity that a buffer has kept is no change.
        if math.isnan(change.min()):
            change[trained == received] = 0
    return change


def _whole_difference(trained: Array, received: Array) -> Array:
    """Subtract before converting, because float64 cannot hold every 64-bit integer."""
    new = _ranks(trained)
    old = _ranks(received)
    distance = (np.maximum(new, old) - np.minimum(new, old)).astype(np.float64)
    return np.where(new < old, -distance, distance)


def _ranks(whole: Array) -> Array:
    """Return how far each integer or boolean lies above the lowest value of its type, as uint64."""
    lowest, _ = _range_of(whole.dtype)
    return whole.astype(np.uint64) + np.uint64(-lowest)


def _range_of(dtype: DType) -> tuple[int, int]:
    if dtype == np.bool_:
        return 0, 1
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
