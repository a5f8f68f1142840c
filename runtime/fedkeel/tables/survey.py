"""Says what kind of column a site has, without giving away any of its values."""

import re
from typing import Literal

from fedkeel import limits
from fedkeel.tables.figures import ColumnSurvey
from fedkeel.tables.table import Numbers, Text

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_WITH_A_COMMA = re.compile(r"[-+]?[\d.]*([,' ]\d+)+(\.\d+)?")
"""A number with a decimal comma, or with marks between its thousands."""
_DATE = re.compile(r"\d{1,4}[-./]\d\d?[-./]\d{1,4}([T ].*)?")
_MOST_MARKS = 2
"""A column is taken for numbers with marks if it has no more other values than this, or than numbers."""


def survey_of(column: Numbers | Text, max_categories: int) -> ColumnSurvey:
    if isinstance(column, Numbers):
        return ColumnSurvey(
            name=column.name,
            type="numbers" if len(column.present()) else "empty",
            slip="infinities" if column.had_infinities else None,
        )
    return ColumnSurvey(
        name=column.name, type="text", variety=variety_of(column, max_categories), slip=_slip_in(column)
    )


def variety_of(column: Text, max_categories: int) -> Literal["few", "unique", "many"]:
    counts = {name: count for name, count in column.counts().items() if count}
    is_free_text = any(len(name) > limits.MAX_COLUMN_NAME_CHARS for name in counts)
    if len(counts) > max_categories or is_free_text:
        return "many"
    return "unique" if 2 * len(counts) > sum(counts.values()) else "few"


def _slip_in(column: Text) -> Literal["marks", "decimal comma", "dates"] | None:
    """Say why a column that looks like numbers or dates is text, if it does look so."""
    if 2 * sum(bool(_DATE.fullmatch(name)) for name in column.categories) > len(column.categories):
        return "dates"
    numbers = sum(bool(_NUMBER.fullmatch(name)) for name in column.categories)
    with_a_comma = sum(bool(_WITH_A_COMMA.fullmatch(name)) for name in column.categories)
    others = len(column.categories) - numbers - with_a_comma
    looks_like_numbers = numbers + with_a_comma > 0 and others <= max(numbers + with_a_comma, _MOST_MARKS)
    if not looks_like_numbers:
        return None
    if with_a_comma:
        return "decimal comma"
    return "marks" if others else None
