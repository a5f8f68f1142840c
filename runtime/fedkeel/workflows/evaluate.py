"""The Evaluate workflow: the sites score model 0, and nothing is trained."""

from collections.abc import Set
from dataclasses import dataclass

from fedkeel.protocol.tasks import Kind, Outcome
from fedkeel.rounds.artefacts import ModelOfRound
from fedkeel.rounds.endings import Ending, no_results
from fedkeel.rounds.phase import PhaseResult
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.scoring import with_scores
from fedkeel.rounds.workflow import Checkpoint, Commit, Exchange, Next, Setup, Stage, Standing, Workflow
from fedkeel.workflows import first_model
from fedkeel.workflows.jobs import MODEL
from fedkeel.workflows.orders import Orders, scoring_phase, sites_that_evaluate


class Evaluate(Workflow):
    """It makes two commits: one with model 0, and one with its scores."""

    def resume(self, setup: Setup, last: Checkpoint | None) -> Next:
        if last is None:
            return first_model.begin(setup, result_files={})
        if last.progress.is_line_finished:
            return _success(last.progress)
        orders = Orders(setup, last.progress, last.download)
        tasks = {site: [orders.make(site, Kind.EVALUATE, 0)] for site in sites_that_evaluate(setup)}
        return Exchange(scoring_phase(setup, tasks), _Scoring(last.progress))

    def standing(
        self, setup: Setup, progress: Progress | None, asked: Set[Kind], has_ended: bool
    ) -> Standing:
        return Standing(warnings=list(first_model.warnings(setup.spec)))


@dataclass(frozen=True)
class _Scoring(Stage):
    """The sites score model 0."""

    progress: Progress

    def title(self, setup: Setup) -> str:
        return "Evaluation"

    def after_phase(self, setup: Setup, result: PhaseResult) -> Next:
        if failure := result.failures.get(Kind.EVALUATE):
            return no_results(failure)
        outcomes = {report.outcome for report in result.reports[Kind.EVALUATE].values()}
        if Outcome.OK not in outcomes:
            return Ending(False, "NoResults", f"No site scored the model: {_why_not(outcomes)}")
        line = with_scores(self.progress.line, result.results(Kind.EVALUATE), result.bytes_down)
        line = line.model_copy(update={"software": result.software()})
        return Commit(self.progress.finished_as(line), {MODEL: ModelOfRound(0)})


def _why_not(outcomes: Set[Outcome]) -> str:
    if Outcome.UNSUPPORTED in outcomes:
        return "the learner has no evaluate(); add it"
    return "none answered before the deadline; raise participation.deadlineSeconds"


def _success(progress: Progress) -> Ending:
    results = [tasks["evaluate"] for tasks in progress.line.sites.values() if "evaluate" in tasks]
    scored = sum(result.outcome == Outcome.OK for result in results)
    return Ending(True, "Evaluated", f"Scored the model at {scored} of {len(results)} sites")
