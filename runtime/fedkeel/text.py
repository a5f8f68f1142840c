"""Decodes text that comes from outside, and prepares it for messages."""

import codecs
from collections.abc import Sequence


def decoded(content: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, or UTF-16 if it has a byte-order mark, which is what Windows PowerShell writes."""
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_wide else "utf-8-sig", errors)


def printable(text: str) -> str:
    """Replace each character that cannot be printed with "?", but keep line breaks."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in text)


def some(names: Sequence[str], at_most: int = 3) -> str:
    """List the first few names, and say how many more there are."""
    first = ", ".join(names[:at_most])
    rest = len(names) - at_most
    return f"{first} and {rest} more" if rest > 0 else first
