"""Says what kind of number a metric is, and which metrics to show first."""

from collections.abc import Collection, Iterable, Sequence

from fedkeel.reports.runs import Run
from fedkeel.status.history import HistoryLine, ScoredTask

_TASKS: tuple[ScoredTask, ...] = ("evaluate", "train", "locallyTuned", "answer")


def kind_in_runs(runs: Sequence[Run], task: ScoredTask, name: str) -> str:
    """Say how the sites' values of a metric became one, in words such as "mean of sites" or "pooled"."""
    kinds = {_kind_in(line, task, name) for run in runs for line in run.history if name in line.means(task)}
    return " or ".join(sorted(kinds))


def _kind_in(line: HistoryLine, task: ScoredTask, name: str) -> str:
    for pooled in line.pooled_in(task).values():
        if name in pooled.names:
            return f"pooled {pooled.kind}" if pooled.kind in ("total", "maximum", "minimum") else "pooled"
    return "mean of sites"


def metrics_of(runs: Sequence[Run]) -> list[tuple[ScoredTask, str]]:
    """List the runs' metrics with their tasks, most important first, because the page draws only some.

    Within a task, the metrics that chose a best model come first. The tasks take turns, two metrics at a
    time, so that one task with many metrics does not crowd out the others. Constant ones, such as a count of
    patients, come last.
    """
    chosen = {run.best.metric for run in runs if run.best}
    lines = [line for run in runs for line in run.history]
    turns: list[tuple[int, ScoredTask, str]] = []
    constants: list[tuple[ScoredTask, str]] = []
    for task in _TASKS:
        names = ranked(lines, task, chosen)
        varying = [name for name in names if name in chosen or not _is_constant(runs, task, name)]
        turns += [(rank // 2, task, name) for rank, name in enumerate(varying)]
        constants += [(task, name) for name in names if name not in varying]
    # The sort is stable, so within a turn the order of _TASKS holds.
    turns.sort(key=lambda entry: entry[0])
    return [(task, name) for _, task, name in turns] + constants


def _is_constant(runs: Sequence[Run], task: ScoredTask, name: str) -> bool:
    """Return whether the metric has been reported in several rounds, and has changed within no run."""
    curves = [[line.means(task)[name] for line in run.history if name in line.means(task)] for run in runs]
    return any(len(curve) > 1 for curve in curves) and all(len(set(curve)) <= 1 for curve in curves)


def ranked(lines: Iterable[HistoryLine], task: ScoredTask, chosen: Collection[str] = ()) -> list[str]:
    """List a task's metrics, most important first. The `chosen` ones, which pick a best model, lead.

    A confusion matrix gives many figures. Those of single classes are left out, unless they are chosen, and
    so is Dice, which equals F1.
    """
    names: set[str] = set()
    derived: set[str] = set()
    details: set[str] = set()
    for line in lines:
        names.update(line.means(task))
        for given, pooled in line.pooled_in(task).items():
            for name in set(pooled.names) - derived - {given}:
                derived.add(name)
                if pooled.kind == "confusion" and _is_a_detail(name.removeprefix(given)):
                    details.add(name)
    kept = [name for name in in_order(names) if name in chosen or name not in details]
    return sorted(kept, key=lambda name: (name not in chosen, name in derived))


def _is_a_detail(ending: str) -> bool:
    return ending.startswith("/dice/") or ending.rpartition("/")[2].isdigit()


def in_order(names: Iterable[str]) -> list[str]:
    """Sort the distinct names, with accuracy and loss first."""
    return sorted(set(names), key=lambda name: (name not in ("accuracy", "loss"), name))
