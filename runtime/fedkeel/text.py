"""Text that comes from outside, and goes into messages."""

import codecs
from collections.abc import Sequence


def decoded(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 with a byte-order mark, as Windows PowerShell writes it."""
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_wide else "utf-8-sig", errors)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in text)


def some(names: Sequence[str], at_most: int = 3) -> str:
    """The first few names, and how many more there are."""
    rest = len(names) - at_most
    return ", ".join(names[:at_most]) + (f" and {rest} more" if rest > 0 else "")
