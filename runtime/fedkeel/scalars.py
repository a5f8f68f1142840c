"""Numbers as users' code returns them."""

from typing import Any


def as_number(value: Any) -> float | None:
    """None unless the value is a single number, such as a float or an array with no dimensions."""
    if isinstance(value, str | bytes):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
