"""Says what kind of number a metric is, and which metrics to show first."""

from collections.abc import Collection, Iterable

from fedkeel.status.history import HistoryLine, ScoredTask


def kind_of(lines: Iterable[HistoryLine], task: ScoredTask, name: str) -> str:
    """Say how the sites' values of a metric became one, in words such as "mean of sites" or "pooled"."""
    kinds = {_kind_in(line, task, name) for line in lines if name in line.means(task)}
    return " or ".join(sorted(kinds))


def _kind_in(line: HistoryLine, task: ScoredTask, name: str) -> str:
    for pooled in line.pooled_in(task).values():
        if name in pooled.names:
            return f"pooled {pooled.kind}" if pooled.kind in ("total", "maximum", "minimum") else "pooled"
    return "mean of sites"


def ranked(lines: Iterable[HistoryLine], task: ScoredTask, chosen: Collection[str] = ()) -> list[str]:
    """List a task's metrics, most important first. The `chosen` ones, which pick a best model, lead.

    The figures that a confusion matrix gives for single classes are left out, unless they are chosen.
    """
    names: set[str] = set()
    derived: set[str] = set()
    of_one_class: set[str] = set()
    for line in lines:
        names.update(line.means(task))
        for given, pooled in line.pooled_in(task).items():
            for name in set(pooled.names) - derived - {given}:
                derived.add(name)
                if pooled.kind == "confusion" and name.rpartition("/")[2].isdigit():
                    of_one_class.add(name)
    kept = [name for name in in_order(names) if name in chosen or name not in of_one_class]
    return sorted(kept, key=lambda name: (name not in chosen, name in derived))


def in_order(names: Iterable[str]) -> list[str]:
    """Sort the distinct names, with accuracy and loss first."""
    return sorted(set(names), key=lambda name: (name not in ("accuracy", "loss"), name))
