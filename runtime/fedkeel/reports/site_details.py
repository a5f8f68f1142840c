"""The part of the page that shows one run site by site."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fedkeel.reports import charts
from fedkeel.reports.charts import Chart, with_figures
from fedkeel.reports.metric_names import in_order, kind_in_runs, metrics_of
from fedkeel.reports.runs import Run
from fedkeel.status.absences import Absences
from fedkeel.status.history import ALL_SITES

MAX_SITES = 100
_MAX_SITE_METRICS = 4
_MAX_PROBLEMS = 20


def site_details(run: Run) -> dict[str, Any]:
    """Return what the template shows of one run's sites."""
    sites = sites_of(run)
    drawn = sites[:MAX_SITES]
    curves = [
        Chart(
            f"{task}: {name}, by site",
            charts.per_site(run, drawn, task, name),
            f"all sites: {kind_in_runs([run], task, name)}",
        )
        for task, name in metrics_of([run])[:_MAX_SITE_METRICS]
    ]
    curves.append(Chart("Epsilon, by site", charts.epsilon_per_site(run, drawn)))
    notes = run.statistics.notes if run.statistics else []
    content = {
        "charts": with_figures(curves),
        "grids": with_figures(_grids(run, drawn)),
        "problems": Counter(text for text in _problems(run) if text not in notes).most_common(_MAX_PROBLEMS),
    }
    return {
        **content,
        "has_content": any(content.values()),
        "run": run,
        "more_sites": len(sites) - len(drawn),
        "absences": Absences(run.history).worst(),
    }


def sites_of(run: Run) -> list[str]:
    sites = {site for line in run.history for site in line.sites}
    sites.update(run.cross_site, run.statistics.sites if run.statistics else ())
    return sorted(sites - {ALL_SITES}, key=natural_key)


def natural_key(site: str) -> list[object]:
    """Return a sort key that compares digits as numbers, so that site-2 comes before site-10."""
    return [(len(part), part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", site))]


def _grids(run: Run, sites: Sequence[str]) -> Iterator[Chart]:
    """Yield the grids of participation and of cross-site scores."""
    if run.history and run.history[-1].round:
        yield Chart("Who took part", charts.participation(run, sites))
    results = [result for row in run.cross_site.values() for result in row.values()]
    scored = {name for line in run.history for name in line.evaluate}
    left_out = scored.difference(name for task, name in metrics_of([run]) if task == "evaluate")
    metrics = in_order(name for result in results for name in result.metrics if name not in left_out)
    for name in metrics[:_MAX_SITE_METRICS]:
        yield Chart(f"Cross-site {name}", charts.cross_site(run, sites, name))


def _problems(run: Run) -> Iterable[str]:
    for line in run.history:
        yield from line.warnings or ()
        if line.note:
            yield line.note
        for site, reason in (line.state_reset or {}).items():
            yield f"The state of {site} was reset: {reason}"
        for site, results in line.sites.items():
            for task, result in results.items():
                if result.message:
                    yield f"{site}, {task}: {result.message}"
