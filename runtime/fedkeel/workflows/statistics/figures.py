"""Asks the questions whose answers make statistics.json."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from fedkeel.protocol.tasks import Kind
from fedkeel.rounds.endings import counted
from fedkeel.spec.statistics import Statistics
from fedkeel.status.history import Record
from fedkeel.tables.describer import FLAGGED
from fedkeel.tables.figures import (
    Figures,
    Histogram,
    NumberFigures,
    SiteFigures,
    Survey,
    TextFigures,
    quantile_ranks,
    quantiles_from,
    released,
)
from fedkeel.tensors.dtypes import Array, Model
from fedkeel.text import some
from fedkeel.workflows.inquiry import Inquiry, Panel, RunFails
from fedkeel.workflows.statistics import totals
from fedkeel.workflows.statistics.categories import categories_of, doubts_about_categories
from fedkeel.workflows.statistics.columns import Column, agree_on, doubts_about, names_in, quoted
from fedkeel.workflows.statistics.ranks import values_at

_ROUND_WIDTHS = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)


class Described(Record):
    """The content of statistics.json."""

    min_count: int
    rows: int
    notes: list[str]
    columns: dict[str, Figures]
    sites: dict[str, SiteFigures]
    """Empty under secure aggregation."""


def describe(panel: Panel, settings: Statistics, surveys: Mapping[str, Survey]) -> Inquiry[Described]:
    columns = agree_on(settings.columns or names_in(surveys), surveys)
    if not columns:
        raise RunFails("NoColumns", "No site allows any of its columns; check columns in their site.yaml")
    keys = [column.key for column in columns if not column.is_text]
    categories = yield from categories_of(panel, columns, settings.max_categories)
    moments = yield from totals.moments_of(panel, keys)
    ranks = [[0, found.ranked - 1, *quantile_ranks(found.ranked)] for found in moments.values()]
    at_ranks = (yield from values_at(panel, keys, np.array(ranks))) if keys else np.empty((0, 2))
    edges = np.array([shared_edges(low, high, settings.bins) for low, high in at_ranks[:, :2].tolist()])

    question = {"topic": "counts", "columns": keys, "edges": edges, "categories": categories}
    answers = yield from panel.ask(Kind.DESCRIBE, question)
    cell_counts = [settings.bins] * len(keys) + [len(names or ()) for names in categories.values()]
    counts = dict(zip([*keys, *categories], _counts_in(answers.totals, cell_counts, settings), strict=True))
    figures: dict[str, Figures] = {}
    for place, key in enumerate(keys):
        figures[key] = _number_figures(counts[key], moments[key], at_ranks[place, 2:], edges[place], settings)
    for key, names in categories.items():
        figures[key] = _text_figures(counts[key], names)

    sites = answers.figures_as(SiteFigures)
    notes = [
        *doubts_about(columns, surveys),
        *_what_is_left_out(columns, surveys, counts, sites),
        *(yield from totals.doubts_about_sites(panel, columns)),
        *doubts_about_categories(columns, categories, "they are withheld"),
        *totals.doubts_about_ranks(columns, moments, "quantiles", tolerance=0.05),
    ]
    return Described(
        min_count=settings.min_count,
        rows=int(answers.totals["rows"][0]),
        notes=notes,
        columns=_by_name(columns, figures),
        sites={
            site: own.model_copy(update={"columns": _by_name(columns, own.columns)})
            for site, own in sites.items()
        },
    )


def shared_edges(low: float, high: float, bins: int) -> list[float]:
    """Return the edges of equal bins that reach from `low` to beyond `high`, and lie at round numbers."""
    if not math.isfinite(high - low):
        low = high = 0
    # A bin must be wide enough for float64 to tell its edges apart.
    span = max(high - low or 1, max(abs(low), abs(high)) * bins * 1e-12, 1e-290)
    least_exponent = math.floor(math.log10(span / bins))
    for exponent, digits in product(range(least_exponent, least_exponent + 2), _ROUND_WIDTHS):
        width = digits * 10.0**exponent
        first = math.floor(low / width)
        if (first + bins) * width > high:
            break
    return [float(f"{(first + place) * width:.15g}") for place in range(bins + 1)]


@dataclass(frozen=True)
class _Counts:
    """One column's part of the last question's totals. None is a count of which nothing is known."""

    count: int | None
    missing: int | None
    cells: list[int | None]
    withheld: list[str]
    """Those of FLAGGED that are incomplete."""
    has_every_cell: bool
    lacking_sites: int
    """How many sites have withheld the count, for whatever reason."""


def _counts_in(sums: Model, cell_counts: Sequence[int], settings: Statistics) -> Iterator[_Counts]:
    start = 0
    for place, cell_count in enumerate(cell_counts):
        withheld = [name for name in FLAGGED if sums[f"{name} withheld"][place]]
        present = int(sums["counts"][place])
        missing = released(int(sums["rows counted"][place]) - present, settings.min_count)
        if missing is None and "missing" not in withheld:
            withheld.append("missing")
        cells = sums["cells"][start : start + cell_count].tolist()
        gaps = sums["cells withheld"][start : start + cell_count].tolist()
        start += cell_count
        yield _Counts(
            count=_known(present, "count" in withheld),
            missing=_known(missing or 0, "missing" in withheld),
            cells=list(map(_known, cells, gaps)),
            withheld=withheld,
            has_every_cell=not any(gaps),
            lacking_sites=int(sums["count withheld"][place]),
        )


def _known(total: int, is_incomplete: bool) -> int | None:
    """Return a total, unless it is 0 only because the sites have withheld their counts."""
    return None if is_incomplete and not total else total


def _number_figures(
    counts: _Counts, moments: totals.Moments, at_ranks: Array, edges: Array, settings: Statistics
) -> NumberFigures:
    withheld = list(counts.withheld)
    if "count" in withheld:
        withheld += ["mean", "std"]
    quantiles = quantiles_from(at_ranks, moments.ranked, settings.min_count) if moments.ranked else None
    if "count" in withheld or moments.ranked < moments.count or None in (quantiles or {}).values():
        withheld.append("quantiles")
    if not counts.has_every_cell:
        withheld.append("histogram")
    return NumberFigures(
        count=counts.count,
        missing=counts.missing,
        mean=moments.mean,
        std=moments.std,
        quantiles=quantiles,
        quantile_error=moments.rank_error / moments.ranked if moments.ranked else None,
        histogram=Histogram(edges=edges.tolist(), counts=counts.cells) if moments.count else None,
        withheld=withheld,
    )


def _text_figures(counts: _Counts, names: Sequence[str] | None) -> TextFigures:
    categories = None if names is None else dict(zip(names, counts.cells, strict=True))
    return TextFigures(
        count=counts.count, missing=counts.missing, categories=categories, withheld=counts.withheld
    )


def _by_name(columns: Sequence[Column], by_key: Mapping[str, Figures]) -> dict[str, Figures]:
    return {column.name: by_key[column.key] for column in columns if column.key in by_key}


def _what_is_left_out(
    columns: Sequence[Column],
    surveys: Mapping[str, Survey],
    counts: Mapping[str, _Counts],
    sites: Mapping[str, SiteFigures],
) -> Iterator[str]:
    """Say where the overall counts, means and deviations lack a site's rows.

    Without the sites' own figures, the totals tell only how many of them have too few values.
    """
    small = [site for site, survey in surveys.items() if survey.rows is None]
    if small:
        yield f"The figures leave out {some(small)}, for having fewer rows than minCount"
    closed: dict[str, list[str]] = {}
    sparse: dict[str, list[str]] = {}
    for column in columns:
        if column.closed_at:
            closed.setdefault(some(column.closed_at), []).append(column.name)
        explained = {*small, *column.closed_at}
        if further := counts[column.key].lacking_sites - len(explained):
            lacking = [site for site, own in sites.items() if own.withholds_count_of(column.key)]
            who = some([site for site in lacking if site not in explained]) or counted(further, "site")
            sparse.setdefault(who, []).append(column.name)
    for who, names in closed.items():
        yield f"The figures of {quoted(names)} leave out {who}, where site.yaml does not allow them"
    for who, names in sparse.items():
        yield f"The figures of {quoted(names)} leave out {who}, for having fewer values than minCount"
