"""Names the groups of runs in the page's legend."""

from collections import Counter
from collections.abc import Sequence

from fedkeel.reports.groups import Group
from fedkeel.spec.overrides import shown

_MAX_LABEL_CHARS = 70


def labels_of(groups: Sequence[Group], paths: Sequence[str]) -> list[str]:
    """Label the groups for the legend. A baseline is named after its site and its federated group."""
    federated = [group for group in groups if not group.alone]
    if len(federated) == 1 and len(groups) > 1:
        return [f"{group.alone} alone" if group.alone else "federated" for group in groups]
    labels = dict(zip(federated, _labels_by_settings(federated, paths), strict=True))
    return [
        f"{labels[group.federated]}: {group.alone} alone" if group.federated else labels[group]
        for group in groups
    ]


def _labels_by_settings(groups: Sequence[Group], paths: Sequence[str]) -> list[str]:
    """Label each group with its values of the settings at `paths`.

    If those labels are long, or do not tell the groups apart, the folders' names are used instead.
    """
    ends = {path: path.rpartition(".")[2] for path in paths}
    counts = Counter(ends.values())
    names = {path: end if counts[end] == 1 else path for path, end in ends.items()}
    labels = []
    for group in groups:
        settings = group.settings or {}
        parts = [f"{names[path]}={shown(value)}" for path, value in settings.items() if path in names]
        labels.append(", ".join(parts))
    are_distinct = len(set(labels)) == len(groups)
    if are_distinct and all(0 < len(label) <= _MAX_LABEL_CHARS for label in labels):
        return labels
    return [group.name for group in groups]
