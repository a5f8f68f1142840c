"""The rounds of the BoostedTrees workflow, and when they end."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from functools import cache, partial

import numpy as np
from pydantic import TypeAdapter

from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.rounds.artefacts import Content, Tree
from fedkeel.rounds.endings import Ending, counted
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.scoring import with_metrics, with_scores
from fedkeel.rounds.workflow import Checkpoint, Commit, Next, Setup, Workflow, WorkflowStatus
from fedkeel.spec.evaluation import BestRule
from fedkeel.spec.schema import FederationSpec
from fedkeel.spec.statistics import Statistics
from fedkeel.spec.trees import Trees
from fedkeel.status.history import HistoryLine
from fedkeel.status.result_files import BEST_TREES, LAST_TREES
from fedkeel.text import some
from fedkeel.trees.growing import GrowingTree
from fedkeel.trees.plan import Plan
from fedkeel.workflows.inquiry import Answers, Inquiry, Panel, RunFails, inquire
from fedkeel.workflows.jobs import Inputs
from fedkeel.workflows.train.best import Ranking, compare_with_best
from fedkeel.workflows.trees.forest import Forest, as_array
from fedkeel.workflows.trees.planning import make_plan

_PLAN = "plan"
_FOREST = "forest"
_LAST = "last trees"
_BEST = "best trees"
_RESULT_FILES = {LAST_TREES: (_LAST,), BEST_TREES: (_BEST, _LAST)}


class BoostedTrees(Workflow):
    """Grows one tree in each round. The package's docstring shows the course of a run."""

    result_files = {BEST_TREES: "the trees up to the best score", LAST_TREES: "all trees"}

    def resume(self, setup: Setup, last: Checkpoint | None) -> Next:
        if last is None:
            return inquire(lambda inputs: _plan(setup), round=0, title="Columns and bins")
        round = last.progress.round + 1
        title = f"Round {round} of {setup.spec.max_rounds}"
        return _ending(setup.spec, last.progress) or inquire(
            partial(_round, setup, last.progress), round, title
        )

    def status(
        self, setup: Setup, progress: Progress | None, asked: Set[Kind], has_ended: bool
    ) -> WorkflowStatus:
        return WorkflowStatus(best=_ranking_in(progress).best if progress else None)


def _plan(setup: Setup) -> Inquiry[Next]:
    panel = Panel(setup, 0, setup.roles.trainers)
    planned = yield from make_plan(panel, *_settings_in(setup.spec))
    line = HistoryLine(
        round=0,
        software=planned.survey.software(),
        bytes_up=panel.bytes_up,
        bytes_down=panel.bytes_down,
        warnings=planned.warnings or None,
    )
    line = line.with_results("answer", planned.survey.results(Kind.SURVEY))
    return Commit(
        Progress(line=line, is_line_finished=True),
        {_PLAN: Tree({"packed": planned.plan.pack()}), _FOREST: Forest().stored()},
        lasting={_PLAN},
        result_files=_RESULT_FILES,
    )


def _round(setup: Setup, progress: Progress, inputs: Inputs) -> Inquiry[Next]:
    spec = setup.spec
    settings, statistics = _settings_in(spec)
    round = progress.round + 1
    panel = Panel(setup, round, setup.roles.trainers)
    packed_plan = inputs.trees[_PLAN]["packed"]
    plan = Plan.unpack(packed_plan)
    forest = Forest.from_stored(inputs.trees[_FOREST])

    tree = GrowingTree(plan, settings, statistics.min_count)
    line = HistoryLine(round=round)
    while tree.wanted:
        question = {
            "plan": packed_plan,
            "forest": as_array(forest.packed),
            "tree": as_array(tree.as_tree().pack()),
            "leaves": np.array(tree.wanted),
        }
        answers = yield from panel.ask(Kind.GROW, question)
        if not line.sites:
            line = _with_training(line, answers)
        tree.grow(answers.totals["histograms"])
    forest = forest.with_tree(tree, plan)

    ranking = _ranking_in(progress)
    if round % spec.evaluation.every_rounds == 0 or round == spec.max_rounds:
        result = yield from panel.score({"plan": packed_plan, "forest": as_array(forest.packed)})
        reports = result.reports.get(Kind.EVALUATE, {})
        scores = {site: report for site, report in reports.items() if report.outcome is Outcome.OK}
        line, ranking = _scored(spec, line, ranking, scores)
    line = line.model_copy(update={"bytes_up": panel.bytes_up, "bytes_down": panel.bytes_down})
    if round == 1 and (doubts := list(_doubts_about_first_tree(tree, line))):
        line = line.model_copy(update={"warnings": [*(line.warnings or ()), *doubts]})

    artefacts: dict[str, Content] = {_FOREST: forest.stored(), _LAST: forest.file(plan, round)}
    if ranking.best and ranking.best.round < round:
        artefacts[_BEST] = forest.file(plan, ranking.best.round)
    state = _adapter().dump_python(ranking, mode="json", by_alias=True, exclude_none=True)
    progress = replace(progress.with_next_line(line).finished_as(line), workflow=state)
    return Commit(progress, artefacts, result_files=_RESULT_FILES)


def _with_training(line: HistoryLine, root: Answers) -> HistoryLine:
    """Add the sites that grow the tree, and their loss. Under secure aggregation the loss is a total."""
    reports = root.result.reports[Kind.GROW]
    line = with_metrics(line, "train", reports)
    rows = sum(report.weight for report in reports.values())
    if "loss" in root.totals and rows:
        line = line.model_copy(update={"train": {"loss": float(root.totals["loss"][0]) / rows}})
    return line.model_copy(update={"software": root.result.software()})


def _doubts_about_first_tree(tree: GrowingTree, line: HistoryLine) -> Iterator[str]:
    if idle := [site for site, tasks in line.sites.items() if "train" in tasks and not tasks["train"].weight]:
        yield f"The trees leave out {some(idle)}, for having fewer rows with a target than minCount"
    if len(tree.nodes) == 1:
        yield "The first tree has no split; check the target, or lower minChildWeight or minCount"


def _scored(
    spec: FederationSpec, line: HistoryLine, ranking: Ranking, scores: Mapping[str, Report]
) -> tuple[HistoryLine, Ranking]:
    """Add the scores to the line, and compare the forest with the best so far."""
    line = with_scores(line, scores, bytes_down=0, best=spec.evaluation.best)
    rule = spec.evaluation.best or BestRule(metric="loss")
    if rule.metric not in line.evaluate and (spec.evaluation.best or spec.evaluation.patience):
        found = some(list(line.evaluate), 6) or "none"
        raise RunFails(
            "NoSuchMetric",
            f"The trees are to be chosen by {rule.metric!r}, and the sites' scores are: {found}; check "
            "spec.evaluation.best, the test tables, and metrics in each site.yaml",
        )
    # The last forest is scored even if `everyRounds` would skip it, but that does not count for `patience`.
    if line.round % spec.evaluation.every_rounds == 0:
        ranking = replace(ranking, scores_since_best=ranking.scores_since_best + 1)
    return line, compare_with_best(ranking, line, rule)


def _ending(spec: FederationSpec, progress: Progress) -> Ending | None:
    trees = counted(progress.round, "tree")
    if progress.round >= spec.max_rounds:
        return Ending(True, "RoundsCompleted", f"Grew {trees}")
    ranking = _ranking_in(progress)
    patience = spec.evaluation.patience
    if ranking.best and patience and ranking.scores_since_best >= patience:
        why = f"{ranking.best.metric} has not improved since round {ranking.best.round}"
        return Ending(True, "StoppedEarly", f"Stopped after {trees} ({why})")
    return None


def _settings_in(spec: FederationSpec) -> tuple[Trees, Statistics]:
    if spec.workflow.trees is None:
        raise RuntimeError("the schema requires workflow.trees")
    return spec.workflow.trees, spec.statistics or Statistics()


def _ranking_in(progress: Progress) -> Ranking:
    return _adapter().validate_python(progress.workflow)


@cache
def _adapter() -> TypeAdapter[Ranking]:
    return TypeAdapter(Ranking)
