"""Finds the names of categories from nothing but sums, so that no answer has to be read by itself.

Each site hashes the names that `minCount` of its rows have. A group is the names of one column whose hashes
begin with the same bits. A column starts as one group, and the search asks these questions:

    variety    how many names the sites have, where a name counts once for each site that has it
    split      each group's count by the next four bits, until two names are unlikely to share a group
    hashes     the sum of each group's hashes and of their squares, which shows if they are all the same
    spelling   the sum of each name's bytes, which is divided by the number of sites that have it

A column is dropped as soon as the totals show that it holds identifiers. Nearly always, only the first bits
of its hashes are known by then, and its names are never asked for. `tables/hashed_names.py` has the sites'
side.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedkeel import limits
from fedkeel.protocol.tasks import Kind
from fedkeel.tables.hashed_names import BITS_PER_SPLIT, HASH_BITS, PIECE, WORD, hash_of, words_in
from fedkeel.tables.names import column_key
from fedkeel.tensors.dtypes import Model
from fedkeel.workflows.inquiry import Inquiry, Panel, RunFails
from fedkeel.workflows.statistics.columns import Column, quoted

_ODDS = 1024
"""Groups are split until the odds are this many to one against two of a column's names sharing a group."""
_MAX_NAME_BYTES = 4 * limits.MAX_COLUMN_NAME_CHARS


@dataclass(frozen=True, slots=True)
class _Group:
    """The names of the column `key` whose hashes begin with `prefix`, which has `bits` bits."""

    key: str
    count: int
    prefix: int = 0
    bits: int = 0
    is_mixed: bool = False
    """Whether the group is known to have different names."""
    size: int | None = None
    """How many bytes the name has, once the group is known to have only one."""


def categories_of(panel: Panel, columns: Sequence[Column], most: int) -> Inquiry[dict[str, list[str] | None]]:
    """Return the categories that are common at some site, for each column of text. Identifiers get None."""
    found: dict[str, list[str] | None] = {column.key: None for column in columns if column.is_text}
    if keys := [column.key for column in columns if column.is_text and not column.has_identifiers]:
        groups = yield from _separate(panel, keys, most)
        names = yield from _spell(panel, [group for own in groups.values() for group in own])
        found |= {key: sorted(names[group] for group in own) for key, own in groups.items()}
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


def _separate(panel: Panel, keys: Sequence[str], most: int) -> Inquiry[dict[str, list[_Group]]]:
    """Return a group for each name, in the columns that do not hold identifiers."""
    totals = (yield from panel.ask(Kind.DESCRIBE, {"topic": "variety", "columns": list(keys)})).totals
    different = dict(zip(keys, totals["different"].tolist(), strict=True))
    counts = dict(zip(keys, totals["names"].tolist(), strict=True))
    groups = {key: [_Group(key, count)] if count else [] for key, count in counts.items()}
    while True:
        groups = {key: own for key, own in groups.items() if not _are_identifiers(own, different[key], most)}
        unknown = [group for own in groups.values() for group in own if group.size is None]
        if not unknown:
            return groups
        if crowded := [group for group in unknown if _is_crowded(group, len(groups[group.key]))]:
            parts = yield from _split(panel, crowded)
        else:
            parts = yield from _read_hashes(panel, unknown)
        for key, own in groups.items():
            groups[key] = [part for group in own for part in parts.get(group, [group])]


def _are_identifiers(groups: Sequence[_Group], different: int, most: int) -> bool:
    """Whether a column has too many names. Splitting its groups further cannot take that back."""
    # Identifiers of patients with many visits repeat like categories, but no two sites share one. In that
    # case the values that were too rare to be named count too.
    is_disjoint = max((group.count for group in groups), default=0) == 1
    return (different if is_disjoint else len(groups)) > most


def _is_crowded(group: _Group, groups_in_column: int) -> bool:
    """Whether the group may well have different names."""
    return group.is_mixed or (group.count > 1 and 2**group.bits < _ODDS * groups_in_column**2)


def _split(panel: Panel, groups: Sequence[_Group]) -> Inquiry[dict[_Group, list[_Group]]]:
    totals = yield from _ask(panel, "split", groups)
    parts = {}
    for group, counts in zip(groups, totals["names"].tolist(), strict=True):
        if min(counts) < 0 or sum(counts) != group.count:
            raise _contradiction(group)
        parts[group] = [
            _Group(group.key, count, group.prefix << BITS_PER_SPLIT | digit, group.bits + BITS_PER_SPLIT)
            for digit, count in enumerate(counts)
            if count
        ]
    return parts


def _read_hashes(panel: Panel, groups: Sequence[_Group]) -> Inquiry[dict[_Group, list[_Group]]]:
    """Return each group with its whole hash and its name's size, or else marked as mixed."""
    totals = yield from _ask(panel, "hashes", groups)
    counts = np.array([group.count for group in groups])
    pieces, remainders = np.divmod(totals["pieces"], counts[:, None])
    # Numbers are all the same only if the mean of their squares is the square of their mean.
    are_alike = ~remainders.any(axis=1) & (totals["squares"] == counts * np.square(pieces).sum(axis=1))
    sizes = (totals["sizes"] // counts).tolist()
    parts = {}
    for group, is_alike, own, size in zip(groups, are_alike, pieces.astype(PIECE), sizes, strict=True):
        if is_alike and 0 <= size <= _MAX_NAME_BYTES:
            parts[group] = [_Group(group.key, group.count, int.from_bytes(own), HASH_BITS, size=size)]
        elif group.count > 1 and group.bits < HASH_BITS:
            parts[group] = [replace(group, is_mixed=True)]
        else:
            raise _contradiction(group)
    return parts


def _spell(panel: Panel, groups: Sequence[_Group]) -> Inquiry[dict[_Group, str]]:
    if not groups:
        return {}
    sizes = [group.size or 0 for group in groups]
    totals = yield from _ask(panel, "spelling", groups, sizes=np.array(sizes, np.uint16))
    names = {}
    start = 0
    for group, size in zip(groups, sizes, strict=True):
        end = start + words_in(size)
        spelt = (totals["words"][start:end] // group.count).astype(WORD).tobytes()[:size]
        if hash_of(spelt) != group.prefix:
            raise _contradiction(group)
        names[group] = spelt.decode(errors="replace")
        start = end
    return names


def _ask(panel: Panel, topic: str, groups: Sequence[_Group], **more: Any) -> Inquiry[Model]:
    places = {key: place for place, key in enumerate(dict.fromkeys(group.key for group in groups))}
    rows = np.array([(places[group.key], group.prefix, group.bits) for group in groups], np.uint64)
    question = {"topic": topic, "columns": list(places), "groups": rows, **more}
    return (yield from panel.ask(Kind.DESCRIBE, question)).totals


def _contradiction(group: _Group) -> RunFails:
    return RunFails(
        "TableChanged",
        f"The answers about the categories of {quoted([group.key])} do not fit together, as when a site's "
        "table changes while it is being used; start the run again",
    )


def _has_twins(names: Sequence[str]) -> bool:
    return len({column_key(name).removesuffix(".0") for name in names}) < len(names)
