"""The questions that statistics and trees share: means and deviations, and how many sites give values."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedkeel.protocol.tasks import Kind
from fedkeel.rounds.endings import counted
from fedkeel.spec.secure_aggregation import FEWEST_MEMBERS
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


def doubts_about_sites(panel: Panel, columns: Sequence[Column]) -> Inquiry[list[str]]:
    """Under secure aggregation, warn of the columns whose totals come from too few sites to hide them."""
    if panel.setup.spec.secure_aggregation is None:
        return []
    question = {"topic": "sites", "columns": [column.key for column in columns]}
    counts = (yield from panel.ask(Kind.DESCRIBE, question)).totals["sites"].tolist()
    names_by_count: dict[int, list[str]] = {}
    for column, count in zip(columns, counts, strict=True):
        if 0 < count < FEWEST_MEMBERS:
            names_by_count.setdefault(count, []).append(column.name)
    return [
        f"The totals of {quoted(names)} come from only {counted(count, 'site')}, which secure aggregation "
        "cannot hide; the other sites have fewer values than minCount, or withhold them"
        for count, names in sorted(names_by_count.items())
    ]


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
