"""Text that comes from outside."""

import codecs


def decoded(content: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 with a byte-order mark, as Windows PowerShell writes it."""
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_wide else "utf-8-sig", errors)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in text)
