"""Groups the runs that differ only in their seed, and finds the baselines of each group."""

import contextlib
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedkeel.reports import baselines
from fedkeel.reports.runs import Run, study_folder
from fedkeel.spec.loader import ManifestError
from fedkeel.spec.overrides import shown

_SEED_IN_A_NAME = re.compile(r"[-,_/]?seed[-=_]?[0-9]+")


@dataclass(frozen=True, eq=False)
class Group:
    """One run, or several that differ only in their seed, in the order of the seeds."""

    runs: tuple[Run, ...]
    alone: str | None = None
    """In a baseline, this is the site that trains."""
    federated: "Group | None" = None
    """In a baseline, this is the group that it was derived from."""

    @property
    def name(self) -> str:
        first, *others = self.runs
        if not others:
            return first.name
        stems = {_SEED_IN_A_NAME.sub("", run.name) for run in self.runs}
        if len(stems) == 1 and "" not in stems:
            return stems.pop()
        return f"{first.name} and {len(others)} more"

    @property
    def counted(self) -> Sequence[Run]:
        """The runs that make up the group's means. Once a run has finished, only finished ones count."""
        return [run for run in self.runs if run.is_finished] or self.runs

    @property
    def settings(self) -> dict[str, Any] | None:
        """The settings, with a list for several seeds. A baseline has those that it was derived from."""
        if self.federated:
            return self.federated.settings
        settings = self.runs[0].settings
        if settings is None or len(self.runs) == 1:
            return settings
        return settings | {"seed": [run.seed for run in self.runs]}


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Return the groups in the order of the runs, but with each baseline after its federated group."""
    groups = [Group(tuple(found)) for found in _repetitions(runs)]
    groups.sort(key=lambda group: runs.index(group.runs[0]))
    derived = {group: baseline for group in groups if (baseline := _as_baseline(group, groups))}
    ordered = []
    for group in groups:
        if group not in derived:
            ordered.append(group)
            ordered += [baseline for baseline in derived.values() if baseline.federated is group]
    return ordered


def _repetitions(runs: Sequence[Run]) -> Iterable[list[Run]]:
    """Yield the lists of runs that have the same settings and different seeds.

    A seed that occurs twice shows that something else differs, such as the code. The runs are then grouped
    folder by folder, or else not at all.
    """
    for alike in _split(runs, _all_but_the_seed):
        if _have_distinct_seeds(alike):
            yield sorted(alike, key=lambda run: run.seed)
            continue
        for neighbours in _split(alike, lambda run: run.folder.resolve().parent):
            if _have_distinct_seeds(neighbours):
                yield sorted(neighbours, key=lambda run: run.seed)
            else:
                yield from ([run] for run in neighbours)


def _split(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> Iterable[list[Run]]:
    parts: dict[Hashable, list[Run]] = {}
    for run in runs:
        parts.setdefault(key(run), []).append(run)
    return parts.values()


def _all_but_the_seed(run: Run) -> Hashable:
    if run.spec is None or run.settings is None:
        return run.folder
    return shown(run.settings | {"seed": None})


def _have_distinct_seeds(runs: Sequence[Run]) -> bool:
    return len({run.seed for run in runs}) == len(runs)


def _as_baseline(group: Group, groups: Sequence[Group]) -> Group | None:
    """Return the group as the baseline of another, if its spec is what `--baselines` derives from that one.

    Several may fit, such as two that differ only in their rule. Then the one in the same folder is chosen.
    """
    spec = group.runs[0].spec
    trainers = baselines.trainers_of(spec) if spec else []
    if len(trainers) != 1:
        return None
    home = study_folder(group.runs[0].folder)

    def distance(other: Group) -> tuple[bool, int]:
        is_elsewhere = all(study_folder(run.folder) != home for run in other.runs)
        return is_elsewhere, len({run.seed for run in group.runs} ^ {run.seed for run in other.runs})

    for other in sorted(groups, key=distance):
        if _is_derived(group.runs[0], other.runs[0], trainers[0]):
            return replace(group, alone=trainers[0], federated=other)
    return None


def _is_derived(run: Run, source: Run, site: str) -> bool:
    if source.spec is None:
        return False
    trainers = baselines.trainers_of(source.spec)
    if site in trainers and len(trainers) > 1:
        with contextlib.suppress(ManifestError):
            return baselines.alone(source.spec, site).model_copy(update={"seed": run.seed}) == run.spec
    return False
