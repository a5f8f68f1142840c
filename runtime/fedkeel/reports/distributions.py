"""Lays out statistics as a card for each column, in which each site has a row with a small drawing.

The drawings are a few shapes of SVG or CSS, because a page could not hold thousands of plotly charts. The
rows of a card share their horizontal axis, so that the eye can compare the sites.
"""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from fedkeel.reports.statistics import Column, Statistics, Table, number

MAX_ROWS = 6000
"""The most rows in all cards together. That is 1,000 columns of five sites, or 59 columns of 100."""
WIDTH = 100
HEIGHT = 22
_COLORS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#9467bd", "#d62728", "#17becf", "#8c564b", "#e377c2")
_OTHER_COLOR = "#9aa4b2"
_ALL_SITES = "all sites"
_BINS_IN_A_HINT = 40


@dataclass(frozen=True)
class Bars:
    """A histogram and its quantiles, as the data of SVG paths."""

    known: str
    withheld: str
    whiskers: str
    box: str
    median: str
    hint: str


@dataclass(frozen=True)
class Share:
    """One part of a bar that shows the categories. A part with no colour is withheld."""

    percent: float
    color: str | None
    hint: str


@dataclass(frozen=True)
class Row:
    """A column at one site. `figures` is None if the site did not describe the column."""

    site: str
    figures: Column | None
    bars: Bars | None
    shares: list[Share]


@dataclass(frozen=True)
class Card:
    """One column: overall, and then at each site."""

    name: str
    is_text: bool
    rows: list[Row]
    axis: list[str]
    """The values at the two ends of the histograms."""
    legend: dict[str, str]
    """The colours of the commonest categories."""
    has_other_categories: bool


def cards(statistics: Statistics, sites: Sequence[str], max_rows: int) -> list[Card]:
    """Return a card for each of the first columns that fit in `max_rows`."""
    tables: dict[str, Table] = {_ALL_SITES: statistics} | {site: statistics.sites[site] for site in sites}
    names = itertools.islice(statistics.columns, max(1, max_rows // len(tables)))
    return [_card(name, {site: table.columns.get(name) for site, table in tables.items()}) for name in names]


def _card(name: str, by_site: dict[str, Column | None]) -> Card:
    described = [column for column in by_site.values() if column]
    overall = described[0]
    categories = dict.fromkeys(category for column in described for category in column.commonest())
    legend = dict(zip(categories, _COLORS, strict=False))
    rows = [
        Row(site, column, _bars(column) if column else None, _shares(column, legend))
        for site, column in by_site.items()
    ]
    edges = next((column.histogram.edges for column in described if column.histogram), [])
    axis = [number(edge, overall.std) for edge in edges[:1] + edges[-1:]]
    return Card(name, overall.type == "text", rows, axis, legend, len(categories) > len(legend))


def _bars(column: Column) -> Bars | None:
    histogram = column.histogram
    if not histogram or not histogram.counts or len(histogram.edges) != len(histogram.counts) + 1:
        return None
    width = WIDTH / len(histogram.counts)
    tallest = max(count or 0 for count in histogram.counts)
    known = []
    withheld = []
    for place, count in enumerate(histogram.counts):
        if count is None:
            withheld.append(_bar(place * width, width, 3))
        elif count:
            # However small a count is, it must not look like none.
            known.append(_bar(place * width, width, max(0.8, HEIGHT * count / tallest)))
    quantiles = {level: value for level, value in (column.quantiles or {}).items() if value is not None}
    places = {level: width * _in_bins(value, histogram.edges) for level, value in quantiles.items()}
    hint = [f"quantile {level}: {number(value, column.std)}" for level, value in quantiles.items()]
    if len(histogram.counts) <= _BINS_IN_A_HINT:
        counts = ["?" if count is None else str(count) for count in histogram.counts]
        hint.append(f"counts: {' '.join(counts)}")
    return Bars(
        known="".join(known),
        withheld="".join(withheld),
        whiskers=_line(places.get("0.05"), places.get("0.95")),
        box=_line(places.get("0.25"), places.get("0.75")),
        median=f"M{places['0.5']:.4g} {HEIGHT + 1}v6" if "0.5" in places else "",
        hint="\n".join(hint),
    )


def _bar(left: float, width: float, height: float) -> str:
    return f"M{left:.4g} {HEIGHT}v-{height:.3g}h{width * 0.9:.3g}V{HEIGHT}z"


def _line(left: float | None, right: float | None) -> str:
    if left is None or right is None:
        return ""
    return f"M{left:.4g} {HEIGHT + 4}H{right:.4g}"


def _in_bins(value: float, edges: Sequence[float]) -> float:
    """Return how many bins lie to the left of a value. A value beyond the edges is put at the nearer one."""
    passed = bisect.bisect_right(edges, value)
    if passed == 0:
        return 0
    if passed == len(edges):
        return len(edges) - 1
    low, high = edges[passed - 1 : passed + 1]
    return passed - 1 + (value - low) / (high - low)


def _shares(column: Column | None, legend: dict[str, str]) -> list[Share]:
    """Divide a bar among the categories. What the known counts leave over was withheld."""
    if column is None or not column.commonest():
        return []
    counts = {name: count for name, count in (column.categories or {}).items() if count}
    known = sum(counts.values())
    total = max(known, column.count or 0)
    parts = [(name, counts[name], color) for name, color in legend.items() if name in counts]
    parts.append(("others", sum(count for name, count in counts.items() if name not in legend), _OTHER_COLOR))
    shares = [
        Share(100 * count / total, color, f"{name}: {count:,} ({count / total:.0%})")
        for name, count, color in parts
        if count
    ]
    if total > known or "categories" in column.withheld:
        shares.append(Share(100 * (total - known) / total, None, "withheld"))
    return shares
