"""The questions that statistics and trees share: means and deviations, and the names of categories."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedkeel.protocol.tasks import Kind
from fedkeel.tables.figures import Categories
from fedkeel.tables.names import column_key
from fedkeel.workflows.inquiry import Inquiry, Panel
from fedkeel.workflows.statistics.columns import Column, quoted


@dataclass(frozen=True)
class Moments:
    """A column of numbers, over the sites that have not withheld it."""

    count: int
    mean: float | None
    std: float | None
    ranked: int
    """How many of the values have a rank. Those of a site with one or two have none."""
    rank_error: int
    """The most places by which blurring can have moved a value."""


def moments_of(panel: Panel, keys: Sequence[str]) -> Inquiry[dict[str, Moments]]:
    """Ask twice. The second time, values are taken from the mean, so that large ones lose no digits."""
    question = {"topic": "moments", "columns": list(keys), "centres": np.zeros(len(keys))}
    first = (yield from panel.ask(Kind.DESCRIBE, question)).totals
    centres = first["offsets"] / np.maximum(first["counts"], 1)
    totals = (yield from panel.ask(Kind.DESCRIBE, question | {"centres": centres})).totals
    found = {}
    for place, key in enumerate(keys):
        count = int(totals["counts"][place])
        offset = float(totals["offsets"][place]) / max(count, 1)
        squares = max(float(totals["squares"][place]) - count * offset**2, 0)
        found[key] = Moments(
            count=count,
            mean=float(centres[place]) + offset if count else None,
            std=math.sqrt(squares / (count - 1)) if count > 1 else None,
            ranked=int(totals["ranked"][place]),
            rank_error=int(totals["rank errors"][place]),
        )
    return found


def categories_of(panel: Panel, columns: Sequence[Column], most: int) -> Inquiry[dict[str, list[str] | None]]:
    """Return the categories that are common at some site, for each column of text. Identifiers get None."""
    found: dict[str, list[str] | None] = {column.key: None for column in columns if column.is_text}
    if keys := [column.key for column in columns if column.is_text and not column.has_identifiers]:
        answers = yield from panel.ask(Kind.DESCRIBE, {"topic": "categories", "columns": keys})
        by_site = answers.figures_as(Categories).values()
        for key, different in zip(keys, answers.totals["different"].tolist(), strict=True):
            sites_by_name = Counter(name for site in by_site for name in site.names.get(key, ()))
            # Identifiers of patients with many visits repeat like categories, but no two sites share one. In
            # that case the values that were too rare to be named count too.
            is_disjoint = max(sites_by_name.values(), default=0) == 1
            count = different if is_disjoint else len(sites_by_name)
            found[key] = sorted(sites_by_name) if count <= most else None
    return found


def doubts_about_categories(
    columns: Sequence[Column], categories: Mapping[str, list[str] | None], consequence: str
) -> Iterator[str]:
    """Yield the warnings about text. `consequence` says what becomes of identifiers."""
    text = [column for column in columns if column.key in categories]
    if identifiers := [column.name for column in text if categories[column.key] is None]:
        yield (
            f"There are so many different values in {quoted(identifiers)} that they may identify people, so "
            f"{consequence}. If they are categories, raise spec.statistics.maxCategories"
        )
    if spelt_twice := [column.name for column in text if _has_twins(categories[column.key] or ())]:
        yield (
            f"Some categories of {quoted(spelt_twice)} differ only in letter case, in spaces or in a "
            'closing ".0", and count as different ones; have the sites spell them alike'
        )


def doubts_about_ranks(
    columns: Sequence[Column], moments: Mapping[str, Moments], what: str, tolerance: float
) -> Iterator[str]:
    """Warn if the sites are so small that blurring may move `what` by more than this share of the rows."""
    blurry = [
        column.name
        for column in columns
        if (found := moments.get(column.key)) and found.rank_error > tolerance * found.ranked
    ]
    if blurry:
        yield (
            f"The {what} of {quoted(blurry)} may be off by more than {tolerance:.0%} of the "
            "rows, because the sites have few values beside minCount"
        )


def _has_twins(names: Sequence[str]) -> bool:
    return len({column_key(name).removesuffix(".0") for name in names}) < len(names)
