"""The rows of the page's table of runs. There is one for each group."""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

from rich.filesize import decimal

from fedkeel.reports import charts
from fedkeel.reports.groups import Group
from fedkeel.reports.metric_names import kind_in_runs
from fedkeel.reports.runs import Run
from fedkeel.reports.site_details import site_details, sites_of
from fedkeel.reports.spread import Spread
from fedkeel.spec.workflow import WITH_ROUNDS
from fedkeel.status.history import HistoryLine


def table_row(group: Group, label: str, number: int) -> dict[str, Any]:
    """Return what the template shows of one group. Its figures are means over the runs that count."""
    runs = group.counted
    bests = [run.best for run in runs if run.best]
    bests = [best for best in bests if best.metric == bests[0].metric]
    last_lines = [run.history[-1] for run in runs if run.history]
    settings = group.settings or {}
    planned = settings.get("rounds") if settings.get("workflow.type") in WITH_ROUNDS else None

    def mean_total(value: Callable[[HistoryLine], float]) -> float:
        return fmean(sum(map(value, run.history)) for run in runs)

    return {
        "group": group,
        "label": label,
        "style": charts.run_style(number),
        "sites": max(len(sites_of(run)) for run in runs),
        "rounds": _span(line.round for line in last_lines),
        "planned": planned if isinstance(planned, int) and _ends_before(last_lines, planned) else None,
        "failures": sum(run.failure is not None for run in group.runs),
        "best": Spread.of(best.value for best in bests),
        "metric": bests[0].metric if bests else "",
        "kind": kind_in_runs(runs, "evaluate", bests[0].metric) if bests else "",
        "best_rounds": _span(best.round for best in bests),
        "last": _last_score(runs, bests[0].metric) if bests else "",
        "seconds": mean_total(lambda line: line.seconds if line.round else 0),
        "up": decimal(round(mean_total(lambda line: line.bytes_up))),
        "down": decimal(round(mean_total(lambda line: line.bytes_down))),
        "epsilon": max((line.epsilon for line in last_lines if line.epsilon is not None), default=None),
        "runs": [site_details(run) for run in group.runs],
    }


def _ends_before(last_lines: Sequence[HistoryLine], planned: int) -> bool:
    return any(line.round < planned for line in last_lines)


def _span(rounds: Iterable[int]) -> str:
    """Write the range of some rounds, as in "3 to 7", or "" if there are none."""
    found = sorted(set(rounds))
    if len(found) > 1:
        return f"{found[0]} to {found[-1]}"
    return "".join(map(str, found))


def _last_score(runs: Sequence[Run], metric: str) -> str:
    lines = [run.last_scored_line for run in runs if run.last_scored_line]
    return str(Spread.of(line.evaluate.get(metric) for line in lines) or "no score")
