"""The `statistics` section of a Federation: which columns are described, and how little a site may reveal."""

from typing import Annotated

from pydantic import Field

from fedkeel import limits
from fedkeel.spec.fields import Section

ColumnName = Annotated[str, Field(min_length=1, max_length=limits.MAX_COLUMN_NAME_CHARS)]


class Statistics(Section):
    """How the sites' tables are described."""

    columns: list[ColumnName] | None = Field(
        None,
        min_length=1,
        max_length=limits.MAX_COLUMNS,
        description="The columns to describe, or to grow trees from. Default: all.",
    )
    bins: int = Field(20, ge=2, le=limits.MAX_HISTOGRAM_BINS, description="How many bins a histogram has.")
    min_count: int = Field(
        5,
        ge=1,
        le=limits.MAX_MIN_COUNT,
        description="A site withholds smaller counts, and figures of fewer rows. "
        "No leaf of a tree has fewer rows.",
    )
    max_categories: int = Field(
        20,
        ge=2,
        le=limits.MAX_CATEGORIES,
        description="Text with more different values at a site counts as identifiers, which are not named.",
    )
