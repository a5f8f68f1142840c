"""Merges the sites' parts of each pooled metric, and says where the result is not what a user expects."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field

from fedkeel.pooling.curves import AUROC_TOLERANCE, PRECISION_TOLERANCE
from fedkeel.pooling.parts import Part
from fedkeel.protocol.tasks import Report
from fedkeel.status.history import Pooled
from fedkeel.text import some

_PLAIN = "a plain number"


@dataclass
class Merged:
    """The pooled metrics of one kind of task."""

    values: dict[str, float] = field(default_factory=dict)
    records: dict[str, Pooled] = field(default_factory=dict)
    disputed: set[str] = field(default_factory=set)
    """The names that mean different things at different sites, and so get no value."""
    warnings: list[str] = field(default_factory=list)


def _parts_of(name: str, reports: Mapping[str, Report]) -> dict[str, Part]:
    """By site, its part of this pooled metric. Weights do not matter, because the parts count rows."""
    return {site: report.pooled[name] for site, report in sorted(reports.items()) if name in report.pooled}


def merge(reports: Mapping[str, Report]) -> Merged:
    merged = Merged()
    for name in sorted({name for report in reports.values() for name in report.pooled}):
        parts = _parts_of(name, reports)
        names = {name}.union(*(part.values_named(name) for part in parts.values()))
        forms = _forms(parts, names, reports)
        if len(forms) > 1:
            merged.disputed |= names
            uses = " and ".join(f"{form} at {some(sites)}" for form, sites in list(forms.items())[:2])
            merged.warnings.append(f"{name!r} is left out, because it is {uses}; make the sites agree")
            continue
        whole = Part.merged(parts.values())
        values = whole.values_named(name)
        merged.values |= values
        merged.records[name] = Pooled(
            kind=whole.kind,
            names=list(values),
            roc=whole.roc(),
            matrix=whole.matrix.tolist() if whole.kind == "confusion" else None,
        )
        merged.warnings += _doubts(name, whole, reports)
    return merged


def _forms(parts: Mapping[str, Part], names: Set[str], reports: Mapping[str, Report]) -> dict[str, list[str]]:
    """Group the sites by what they mean by a metric. `names` are those of its values."""
    forms: dict[str, list[str]] = {}
    for site, report in sorted(reports.items()):
        if site in parts:
            forms.setdefault(parts[site].form, []).append(site)
        if report.weight > 0 and not names.isdisjoint(report.metrics):
            forms.setdefault(_PLAIN, []).append(site)
    return forms


def _doubts(name: str, whole: Part, reports: Mapping[str, Report]) -> Iterator[str]:
    lacking = [site for site, report in reports.items() if report.weight > 0 and name not in report.pooled]
    if lacking:
        rule = ", which has to list it if the file has a minCount" if whole.counts_rows else ""
        yield (
            f"{name!r} lacks the rows of {some(sorted(lacking))}, where it was NaN or infinite, was not "
            f"returned, or is not among the metrics of site.yaml{rule}"
        )
    if not whole.values_named(name):
        lack = "rows of both classes" if whole.kind == "auroc" else "any rows"
        yield f"{name!r} has no value, because the sites together do not have {lack}"
    if whole.is_bunched:
        yield (
            f"{name!r} may be off by more than {AUROC_TOLERANCE}, or its average precision by more than "
            f"{PRECISION_TOLERANCE}, because many scores agree in their first three digits; if your own "
            "code makes them, subtract the value around which they lie, the same at all sites"
        )
