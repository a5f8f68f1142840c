"""Converts the numbers that users' code returns to floats."""

from typing import Any


def as_number(value: Any) -> float | None:
    """Return a single number, such as an array with no dimensions, as a float, and anything else as None."""
    if isinstance(value, str | bytes):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
