"""Encodes the sums of an answer exactly, however large or small they are.

A value is a fixed-point number with digits of 52 bits, one in each word. It has enough of them for every
value of its type, and for a total over the largest cohort. Negative numbers are in two's complement. The
spare bits of a word let a thousand masks, or uploads, be added before anything is carried.

A site carries after masking. Its upload is then a uniformly random number, so the aggregator learns each
total, and not the totals of the single digits, which would tell it more.

The vector has one part for each type. A part holds the values of its sums, and then their total as a check.
It is stored digit by digit, from the lowest.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedkeel import limits
from fedkeel.masking.masks import Masks
from fedkeel.protocol.cohorts import SumInfo, SumType
from fedkeel.tensors.dtypes import Array, DType, Model, TensorError, is_finite, is_float

_DIGIT_BITS = 52
_DIGIT = 2**_DIGIT_BITS - 1
_HALF_BITS = _DIGIT_BITS // 2


@dataclass(frozen=True)
class _Format:
    """How many digits the numbers of one type have, and how many of those lie behind the point."""

    digits: int
    fraction_digits: int

    def exponent(self, digit: int) -> int:
        return _DIGIT_BITS * (digit - self.fraction_digits)


_FORMATS: dict[SumType, _Format] = {
    "integer": _Format(2, 0),
    "float32": _Format(6, 3),
    "float64": _Format(41, 21),
}
"""The types, from the narrowest to the widest. Each holds all values of those before it."""


class TotalTooLarge(ValueError):
    """A total does not fit int64 or float64. The message names the sum."""


def infos_of(sums: Model) -> tuple[SumInfo, ...]:
    """Describe an answer's sums in name order, or raise TensorError if they cannot be masked.

    A sum's type follows from its dtype alone. If it depended on the values, it would reveal something.
    """
    if len(sums) > limits.MAX_MASKED_SUMS:
        raise TensorError(
            f"there are {len(sums):,} sums, and secureAggregation takes {limits.MAX_MASKED_SUMS:,}; "
            "put several into one array"
        )
    for name, values in sums.items():
        if not is_finite(values):
            raise TensorError(f"the sum {name!r} holds NaN or infinity; leave out the values that cause it")
    return tuple(SumInfo(name, sums[name].shape, _type_of(sums[name].dtype)) for name in sorted(sums))


def widest(types: Sequence[SumType]) -> SumType:
    return max(types, key=list(_FORMATS).index)


def word_count(infos: Sequence[SumInfo]) -> int:
    return sum(form.digits * (_size(group) + 1) for form, group in _groups(infos))


def encode(sums: Model, infos: Sequence[SumInfo], masks: Masks, words: Array) -> int:
    """Fill `words` with the masked sums. Return a checksum of what they were before masking."""
    checksum = 0
    for form, group, digits in _parts(infos, words):
        for info, place in _places(group):
            _write_digits(sums[info.name].reshape(-1), form, digits[:, place])
        check = _total_of(digits[:, :-1])
        digits[:, -1] = [check >> (_DIGIT_BITS * digit) & _DIGIT for digit in range(form.digits)]
        checksum += check
        masks.add_to(digits.reshape(-1).view(np.uint64), _DIGIT_BITS)
        _carry(digits)
    return checksum % (2**61 - 1)


def masks_have_cancelled(infos: Sequence[SumInfo], words: Array) -> bool:
    return all(
        _total_of(digits[:, :-1]) == _total_of(digits[:, -1:]) for _, _, digits in _parts(infos, words)
    )


def decode(infos: Sequence[SumInfo], words: Array) -> Model:
    """Return the totals as int64 and float64, or raise TotalTooLarge. This overwrites `words`."""
    totals = {}
    for form, group, digits in _parts(infos, words):
        _carry(digits)
        for info, place in _places(group):
            if info.type == "integer":
                total = _as_integers(info, digits[:, place])
            else:
                total = _as_floats(info, form, digits[:, place])
            totals[info.name] = total.reshape(info.shape)
    return totals


def _type_of(dtype: DType) -> SumType:
    if not is_float(dtype):
        return "integer"
    return "float64" if dtype == np.float64 else "float32"


def _groups(infos: Sequence[SumInfo]) -> Iterator[tuple[_Format, list[SumInfo]]]:
    for type, form in _FORMATS.items():
        if group := [info for info in infos if info.type == type]:
            yield form, group


def _size(group: Sequence[SumInfo]) -> int:
    return sum(math.prod(info.shape) for info in group)


def _parts(infos: Sequence[SumInfo], words: Array) -> Iterator[tuple[_Format, list[SumInfo], Array]]:
    """Yield each type's part of the vector, as signed words with a row for each digit."""
    start = 0
    for form, group in _groups(infos):
        end = start + form.digits * (_size(group) + 1)
        yield form, group, words[start:end].view(np.int64).reshape(form.digits, -1)
        start = end


def _places(group: Sequence[SumInfo]) -> Iterator[tuple[SumInfo, slice]]:
    start = 0
    for info in group:
        end = start + math.prod(info.shape)
        yield info, slice(start, end)
        start = end


def _write_digits(values: Array, form: _Format, digits: Array) -> None:
    """Split values into digits, which may be negative until `_carry` has been called."""
    if not is_float(values.dtype):
        wide = values if values.dtype == np.uint64 else values.astype(np.int64)
        digits[:] = 0
        digits[form.fraction_digits] = wide & _DIGIT
        digits[form.fraction_digits + 1] = wide >> _DIGIT_BITS
        return
    rest = values.astype(np.float64)
    with np.errstate(under="ignore"):
        for digit in reversed(range(form.digits)):
            leading = np.trunc(np.ldexp(rest, -form.exponent(digit)))
            digits[digit] = leading
            rest -= np.ldexp(leading, form.exponent(digit))


def _carry(digits: Array) -> None:
    """Bring every digit into its 52 bits. What the top one carries is dropped."""
    for digit in range(1, len(digits)):
        digits[digit] += digits[digit - 1] >> _DIGIT_BITS
    digits &= _DIGIT


def _total_of(digits: Array) -> int:
    """Add up the numbers that these digits stand for, modulo the range of one such number."""
    total = 0
    for digit, row in enumerate(digits):
        # The halves are added apart, because a sum of whole digits could overflow.
        high = int((row >> _HALF_BITS).sum())
        low = int((row & (2**_HALF_BITS - 1)).sum())
        total += ((high << _HALF_BITS) + low) << (_DIGIT_BITS * digit)
    return total % (1 << _DIGIT_BITS * len(digits))


def _is_negative(digits: Array) -> Array:
    is_negative: Array = digits[-1] > _DIGIT // 2
    return is_negative


def _as_integers(info: SumInfo, digits: Array) -> Array:
    low, high = digits
    high = np.where(_is_negative(digits), high - 2**_DIGIT_BITS, high)
    bound = 2 ** (63 - _DIGIT_BITS)
    if ((high < -bound) | (high >= bound)).any():
        raise TotalTooLarge(f"the total of {info.name!r:.80} is too large for int64; return it as a float")
    integers: Array = (high << _DIGIT_BITS) | low
    return integers


def _as_floats(info: SumInfo, form: _Format, digits: Array) -> Array:
    signs = np.where(_is_negative(digits), -1, 1)
    digits *= signs
    _carry(digits)
    magnitudes = np.zeros(digits.shape[1])
    with np.errstate(over="ignore", under="ignore"):
        for digit, row in enumerate(digits):
            magnitudes += np.ldexp(row.astype(np.float64), form.exponent(digit))
    if not is_finite(magnitudes):
        raise TotalTooLarge(f"the total of {info.name!r:.80} is too large for float64; scale it down")
    floats: Array = signs * magnitudes
    return floats
