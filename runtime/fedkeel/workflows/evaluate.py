"""The Evaluate workflow: the sites score model 0, and nothing is trained."""

from collections.abc import Set
from dataclasses import dataclass

from fedkeel.protocol.tasks import Kind, Outcome
from fedkeel.rounds.artefacts import ModelOfRound
from fedkeel.rounds.endings import Ending, no_results
from fedkeel.rounds.phase import PhaseResult
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.scoring import with_scores
from fedkeel.rounds.workflow import Checkpoint, Commit, Exchange, Next, Setup, Stage, Workflow, WorkflowStatus
from fedkeel.status.absences import MAX_LISTED
from fedkeel.status.history import HistoryLine, SiteResult
from fedkeel.workflows import first_model
from fedkeel.workflows.jobs import MODEL
from fedkeel.workflows.orders import Orders, scoring_phase


class Evaluate(Workflow):
    """Scores model 0. A run makes two commits: one with the model, and one with its scores."""

    def resume(self, setup: Setup, last: Checkpoint | None) -> Next:
        if last is None:
            return first_model.begin(setup, result_files={})
        if last.progress.is_line_finished:
            return _success(last.progress)
        orders = Orders(setup, last.progress, last.download)
        scoring = orders.scoring(setup.roles.scorers, 0)
        return Exchange(scoring_phase(setup, scoring, needs_weight=True), _Scoring(last.progress))

    def status(
        self, setup: Setup, progress: Progress | None, asked: Set[Kind], has_ended: bool
    ) -> WorkflowStatus:
        warnings = list(first_model.warnings(setup.spec))
        line = progress.line if progress else HistoryLine(round=0)
        for site, result in _results_in(line).items():
            # Leave out the sites that failed or were late, because the status lists them as absences.
            if result.outcome in (Outcome.OK, Outcome.UNSUPPORTED) and not _is_score(result):
                warnings.append(f"{site} gave no score: {_why_no_score(result)}")
        return WorkflowStatus(warnings=warnings[:MAX_LISTED])


@dataclass(frozen=True)
class _Scoring(Stage):
    """The stage in which the sites score model 0."""

    progress: Progress

    def title(self, setup: Setup) -> str:
        return "Evaluation"

    def after_phase(self, setup: Setup, result: PhaseResult) -> Next:
        if failure := result.failures.get(Kind.EVALUATE):
            return no_results(failure)
        line = with_scores(self.progress.line, result.reports.get(Kind.EVALUATE, {}), result.bytes_down)
        if not line.evaluate:
            reasons = line.warnings or sorted(set(map(_why_no_score, _results_in(line).values())))
            return Ending(False, "NoResults", f"No site scored the model: {'; '.join(reasons)}")
        line = line.model_copy(update={"software": result.software()})
        return Commit(self.progress.finished_as(line), {MODEL: ModelOfRound(0)})


def _is_score(result: SiteResult) -> bool:
    has_a_mean = result.weight > 0 and bool(result.metrics)
    return result.outcome == Outcome.OK and (has_a_mean or bool(result.pooled))


def _why_no_score(result: SiteResult) -> str:
    if result.outcome == Outcome.UNSUPPORTED:
        return result.message or "the learner has no evaluate(); add it"
    if result.outcome == Outcome.LATE:
        return "the deadline passed first; raise participation.deadlineSeconds"
    if result.outcome != Outcome.OK:
        return "evaluate() failed; the status or the site's log has the error"
    if not result.weight:
        return "evaluate() returned a weight of 0; check that the site has data"
    return "evaluate() returned no finite metric; check the model and the data"


def _results_in(line: HistoryLine) -> dict[str, SiteResult]:
    return {site: tasks["evaluate"] for site, tasks in line.sites.items() if "evaluate" in tasks}


def _success(progress: Progress) -> Ending:
    results = _results_in(progress.line)
    scored = sum(map(_is_score, results.values()))
    return Ending(True, "Evaluated", f"Scored the model at {scored} of {len(results)} sites")
