"""Lays out text in columns."""


def table(rows: list[tuple[str, ...]]) -> list[str]:
    """Return one line for each row, with the columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
