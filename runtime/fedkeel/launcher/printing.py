"""Prints lines and tables that hold the user's text."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.console import Console


class Printer:
    """Prints results to standard output, and warnings and errors to standard error."""

    def __init__(self) -> None:
        self.out = _console(stderr=False)
        self._err = _console(stderr=True)

    def say(self, text: str, style: str | None = None) -> None:
        self.write(text, style, False)

    def warn(self, text: str) -> None:
        self.write(text, "yellow", True)

    def fail(self, text: str) -> None:
        self.write(text, "red", True)

    def write(self, text: str, style: str | None, is_error: bool) -> None:
        """Print a line. All other methods print through this one."""
        console = self._err if is_error else self.out
        console.print(_encodable(text, console), style=style)

    def table(self, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        """Print aligned columns. No cell is cut or wrapped, however narrow the terminal is."""
        widths = [max(map(cell_len, column)) for column in zip(headings, *rows, strict=True)]
        for row in (headings, *rows):
            cells = [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
            self.say(f"  {'  '.join(cells)}".rstrip(), "bold" if row is headings else None)


def _console(*, stderr: bool) -> Console:
    # Markup is off because names and messages are the user's text.
    # In a notebook, rich would otherwise make a block of HTML of each line.
    return Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True, force_jupyter=False
    )


def _encodable(text: str, console: Console) -> str:
    """Replace what the console cannot encode. The text may quote a path, and a path need not be UTF-8."""
    return text.encode(console.encoding, errors="replace").decode(console.encoding)
