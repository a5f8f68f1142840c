"""Answers whether it was worth federating, as a table and sentences that the terminal and the page share.

The last models are compared, and not the best. The best one is picked by the very scores that are compared,
which flatters it, and a site alone could not pick its model by the other sites' data. The exception is a run
with early stopping, which goes on past the model that it keeps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fedkeel.reports.cautions import cautions_about
from fedkeel.reports.groups import Group
from fedkeel.reports.metric_names import kind_in_runs
from fedkeel.reports.runs import Run
from fedkeel.reports.spread import Spread
from fedkeel.rounds.endings import counted
from fedkeel.spec.members import members
from fedkeel.status.history import Best
from fedkeel.text import some

_SITES_NAMED = 6


@dataclass(frozen=True)
class Comparison:
    """A table of a federated group and its baselines, with the sentences that go above and below it."""

    caption: str
    headings: list[str]
    rows: list[list[str]]
    findings: list[str]
    cautions: list[str]


def compare(federated: Group, baselines: Sequence[Group]) -> Comparison | None:
    """Compare the finished runs by the metric that picks the best model. Return None if none has a score."""
    finished = _finished(federated)
    best = next((run.best for run in finished if run.best), None)
    if best is None:
        return None
    headings = ["Model", "On all sites"]
    rows = [["federated", _cell(federated, best)]]
    if baselines:
        headings += ["On its own data", "Federated, on that data"]
        rows[0] += ["", ""]
    for group in baselines:
        own = [_cell(group, best, group.alone), _cell(federated, best, group.alone)]
        rows.append([f"{group.alone} alone", _cell(group, best), *own])
    findings = [
        _finding("Scored on all sites", federated, baselines, best, is_on_own_data=False),
        _finding("Scored on a site's own data", federated, baselines, best, is_on_own_data=True),
    ]
    cautions = list(_cautions(federated, baselines, best))
    return Comparison(_caption(finished, best), headings, rows, list(filter(None, findings)), cautions)


def _caption(runs: Sequence[Run], best: Best) -> str:
    kind = kind_in_runs(runs, "evaluate", best.metric)
    direction = "higher" if best.goal == "Maximize" else "lower"
    caption = f"The {runs[0].compared_model} model's {best.metric} ({kind}); {direction} is better."
    if len(runs) == 1:
        return caption
    return f"{caption} Mean ± standard deviation over {len(runs)} seeds."


def _finished(group: Group) -> list[Run]:
    return [run for run in group.runs if run.is_finished]


def _scores(group: Group, best: Best, site: str | None = None) -> dict[int, float]:
    """Return, by seed, the compared model's score at one site, or else on all sites."""
    scores = {}
    for run in _finished(group):
        metrics = _metrics_at(run, site)
        if best.metric in metrics:
            scores[run.seed] = metrics[best.metric]
    return scores


def _metrics_at(run: Run, site: str | None) -> dict[str, float]:
    line = run.compared_line
    if line is None:
        return {}
    if site is None:
        return line.evaluate
    result = line.sites.get(site, {}).get("evaluate")
    return result.metrics if result else {}


def _cell(group: Group, best: Best, site: str | None = None) -> str:
    scores = _scores(group, best, site)
    if not scores:
        return "no score"
    # A site whose data has only one class has no AUROC of its own, and that may depend on the seed.
    if len(scores) < len(_finished(group)):
        return f"{Spread.of(scores.values())} ({counted(len(scores), 'seed')})"
    return str(Spread.of(scores.values()))


def _finding(
    where: str, federated: Group, baselines: Sequence[Group], best: Best, *, is_on_own_data: bool
) -> str | None:
    """Say which sites alone the federated model beats. Runs are compared seed by seed."""
    sites: dict[str, list[str]] = {}
    sign = 1 if best.goal == "Maximize" else -1
    for group in baselines:
        scorer = group.alone if is_on_own_data else None
        together = _scores(federated, best, scorer)
        alone = _scores(group, best, scorer)
        # Seeds that give the very same scores count as one.
        pairs = {(together[seed], alone[seed]) for seed in together.keys() & alone.keys()}
        gains = [sign * (with_others - by_itself) for with_others, by_itself in pairs]
        if gains:
            sites.setdefault(_verdict(gains), []).append(str(group.alone))
    parts = [f"{verdict} ({some(names, _SITES_NAMED)})" for verdict, names in sorted(sites.items())]
    return f"{where}, federating is {'; '.join(parts)}." if parts else None


def _verdict(gains: Sequence[float]) -> str:
    """Put the federated model's gain in each seed into words."""
    wins = sum(gain > 0 for gain in gains)
    losses = sum(gain < 0 for gain in gains)
    if wins and losses:
        return "better in some seeds and worse in others"
    if not wins and not losses:
        return "no different"
    verdict = "better" if wins else "worse"
    if len(gains) == 1:
        return verdict
    if wins + losses == len(gains):
        return f"{verdict} in every seed"
    return f"{verdict} in some seeds and no different in others"


def _cautions(federated: Group, baselines: Sequence[Group], best: Best) -> Iterator[str]:
    runs = [run for group in (federated, *baselines) for run in group.runs]
    if unfinished := [run.name for run in runs if not run.is_finished]:
        yield f"These runs have failed or not finished, and are left out: {some(unfinished)}."
    finished = [run for run in runs if run.is_finished]
    yield from cautions_about(finished)
    if gaps := {run.name: sites for run in finished if (sites := _sites_left_out(run, best))}:
        lacking = sorted(set().union(*gaps.values()))
        yield (
            f"Not every site scored the model of {some(list(gaps))}, so a figure on all sites lacks the data "
            f"of {some(lacking)}."
        )
    scores = _scores(federated, best)
    spec = federated.runs[0].spec
    if baselines and len(scores) == 1:
        if spec and spec.workflow.type == "BoostedTrees":
            yield "These scores come from one set of test rows, so a small difference may be chance."
        else:
            yield "One seed cannot tell a difference from chance. To see the spread, add --seeds 0-4."
    if len(scores) > 1 and len(set(scores.values())) == 1:
        yield "Every seed gave the same score, so the spread says nothing of how certain that score is."


def _sites_left_out(run: Run, best: Best) -> set[str]:
    """Return the scoring sites whose data is not in the compared model's score, if it has one."""
    line = run.compared_line
    if not (run.spec and line and best.metric in line.evaluate):
        return set()
    scoring = {site for site, member in members(run.spec).items() if "Evaluate" in member.entry.tasks}
    return scoring - line.scorers(best.metric)
