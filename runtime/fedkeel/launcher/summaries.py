"""The tables with which `fedkeel run` ends."""

from fedkeel.launcher.printing import Printer
from fedkeel.reports.comparison import Comparison
from fedkeel.reports.statistics import Column, Statistics, number
from fedkeel.status.result_files import STATISTICS
from fedkeel.text import printable, some

_MAX_COLUMNS = 25
_MAX_NOTES = 20
_MAX_NAME_CHARS = 24


def show_comparison(comparison: Comparison, printer: Printer) -> None:
    printer.say(comparison.caption)
    printer.table(comparison.headings, comparison.rows)
    for finding in comparison.findings:
        printer.say(finding)
    for caution in comparison.cautions:
        printer.say(caution, "yellow")


def show_statistics(statistics: Statistics, printer: Printer) -> None:
    """Print the overall figures of the first columns."""
    columns = list(statistics.columns.items())
    printer.say(f"All sites together (rows: {statistics.shown_rows()})")
    headings = ["Column", "Count", "Missing", "Mean", "Std", "Median, or commonest"]
    printer.table(headings, [_row(name, column) for name, column in columns[:_MAX_COLUMNS]])
    if len(columns) > _MAX_COLUMNS:
        printer.say(f"  and {len(columns) - _MAX_COLUMNS:,} more columns")


def show_notes(notes: list[str], printer: Printer) -> None:
    for note in notes[:_MAX_NOTES]:
        printer.say(printable(note), "yellow")
    if len(notes) > _MAX_NOTES:
        printer.say(f"{len(notes) - _MAX_NOTES:,} more notes are in {STATISTICS}.", "yellow")


def _row(name: str, column: Column) -> list[str]:
    cells = [_short(name), column.shown("count"), column.shown("missing")]
    if column.type == "text":
        commonest = some([_short(category) for category in column.commonest()], 2)
        return [*cells, "", "", commonest or column.gap("categories")]
    median = (column.quantiles or {}).get("0.5")
    middle = column.gap("quantiles") if median is None else number(median, column.std)
    return [*cells, column.shown("mean"), column.shown("std"), middle]


def _short(name: str) -> str:
    """Fit a user's text into a cell."""
    line = printable(name).replace("\n", " ")
    return line if len(line) <= _MAX_NAME_CHARS else f"{line[: _MAX_NAME_CHARS - 3]}..."
