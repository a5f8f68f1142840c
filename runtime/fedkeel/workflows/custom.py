"""The Custom workflow: a user's function asks the sites questions, and gets the totals of their sums.

A round is one question. The question is committed, with the function's state, before any site sees it. So
after a crash the sites are asked that very question again, even if the function would not repeat itself.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fedkeel.aggregation.reduction import Reduction
from fedkeel.api import Ask, Finish, Round
from fedkeel.protocol.tasks import Kind, Order, Outcome
from fedkeel.rounds.artefacts import Content, Tensors, Text, Tree
from fedkeel.rounds.endings import Ending, counted, too_few_results, who_failed
from fedkeel.rounds.phase import Failure, Phase, PhaseResult, Quorum
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.scoring import with_metrics
from fedkeel.rounds.selection import assign_groups, reserves, select_sites
from fedkeel.rounds.workflow import (
    Checkpoint,
    Commit,
    Exchange,
    Next,
    Setup,
    Stage,
    Work,
    Workflow,
    WorkflowStatus,
)
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.history import HistoryLine
from fedkeel.status.result_files import RESULT_JSON, RESULT_TENSORS
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.trees import UnsavableState, as_restored
from fedkeel.text import some
from fedkeel.usercode import UserCodeFailed, blamed_on, resolve
from fedkeel.workflows.custom_values import BadValue, split_result, storable
from fedkeel.workflows.jobs import Compute, Inputs
from fedkeel.workflows.orders import Orders

_QUESTION = "question"
_STATE = "workflow state"
_RESULT_FILES = {RESULT_JSON: ("result",), RESULT_TENSORS: ("result arrays",)}


class WorkflowFailed(UserCodeFailed):
    """The user's workflow cannot be imported, has raised, or has returned something that cannot be used."""


class Custom(Workflow):
    """Runs a user's function, with a commit before the first question and after each one's answers."""

    result_files = {RESULT_JSON: "the workflow's result", RESULT_TENSORS: "the result's arrays"}

    def resume(self, setup: Setup, last: Checkpoint | None) -> Next:
        if last is None:
            state = {"hasFinished": False, "sites": [], "changeOfSites": None}
            progress = Progress(line=HistoryLine(round=0), is_line_finished=True, workflow=state)
            return _decide(setup, progress, sites=(), reduction=None)
        rounds = counted(last.progress.round, "round")
        if last.progress.workflow["hasFinished"]:
            return Ending(True, "WorkflowFinished", f"The workflow finished after {rounds}")
        if last.progress.round >= setup.spec.max_rounds:
            return Ending(
                False, "TooManyRounds", f"The workflow still asks after {rounds}; raise spec.rounds to go on"
            )
        return _ask(setup, last)

    def status(
        self, setup: Setup, progress: Progress | None, asked: Set[Kind], has_ended: bool
    ) -> WorkflowStatus:
        warnings = []
        idle = [site for site, member in setup.sites.items() if "Train" not in member.entry.tasks]
        if idle:
            warnings.append(f"Only sites with the task Train are asked questions, so not {some(idle)}")
        if progress and progress.workflow["changeOfSites"]:
            warnings.append(progress.workflow["changeOfSites"])
        return WorkflowStatus(warnings=warnings)


def _ask(setup: Setup, last: Checkpoint) -> Exchange:
    spec = setup.spec
    round = last.progress.round + 1
    orders = Orders(setup, last.progress, last.download, step=last.progress.round)
    selected = select_sites(spec, assign_groups(spec, setup.roles, round), round)
    needed = spec.participation.answers_needed(len(selected))
    reduction = Reduction("Sum", round)

    def answering(site: str) -> Order:
        return orders.make(site, Kind.ANSWER, round)

    phase = Phase(
        {site: [answering(site)] for site in sorted(selected)},
        quorums={Kind.ANSWER: Quorum(to_close=needed, to_succeed=needed)},
        fraction=spec.participation.close_at_fraction,
        reserves=reserves(spec, setup.roles.trainers - selected, round, Kind.ANSWER, answering),
        reduction=reduction,
    )
    return Exchange(phase, _Asking(last.progress, reduction))


@dataclass(frozen=True)
class _Asking(Stage):
    """The stage in which the sites answer the committed question."""

    progress: Progress
    reduction: Reduction

    def title(self, setup: Setup) -> str:
        return f"Round {self.reduction.round}"

    def after_phase(self, setup: Setup, result: PhaseResult) -> Next:
        if failure := result.failures.get(Kind.ANSWER):
            return _failed(setup.spec, failure)
        answers = result.reports.get(Kind.ANSWER, {})
        change = _change_of_sites(setup, self.progress)
        line = HistoryLine(
            round=self.reduction.round,
            note=change,
            software=result.software(),
            bytes_up=result.bytes_up,
            bytes_down=result.bytes_down,
        )
        line = with_metrics(line, "answer", answers)
        sites = tuple(site for site, answer in answers.items() if answer.outcome == Outcome.OK)
        state = {**self.progress.workflow, "sites": _sites_that_answer(setup)}
        if change:
            state["changeOfSites"] = change
        progress = replace(self.progress.with_next_line(line).finished_as(line), workflow=state)
        return _decide(setup, progress, sites, self.reduction)


def _sites_that_answer(setup: Setup) -> list[str]:
    return sorted(site for site, member in setup.sites.items() if "Train" in member.entry.tasks)


def _change_of_sites(setup: Setup, progress: Progress) -> str | None:
    """Return a warning if the manifest's sites are not those of the question before."""
    before = set(progress.workflow["sites"])
    now = set(_sites_that_answer(setup))
    # Under secure aggregation, the totals keep the sites of the first question whatever the manifest says.
    if not before or before == now or setup.spec.secure_aggregation:
        return None
    changes = []
    if now - before:
        changes.append(f"with {some(sorted(now - before))}")
    if before - now:
        changes.append(f"without {some(sorted(before - now))}")
    return (
        f"From question {progress.round + 1} on, the totals are {' and '.join(changes)}, unlike the earlier "
        "ones; start a new run if the result combines the totals of several questions"
    )


def _failed(spec: FederationSpec, failure: Failure) -> Ending:
    if not spec.participation.totals_need_every_site:
        return too_few_results(failure)
    report = next(iter(failure.reports.values()))
    rule = "The totals need every site"
    if not spec.secure_aggregation:
        rule += ", unless participation has a minResults above 1 or a deadline"
    message = f"{rule}; {who_failed(failure)} at {report.order}: {report.message}"
    return Ending(False, "TooFewResults", message)


def _decide(setup: Setup, progress: Progress, sites: tuple[str, ...], reduction: Reduction | None) -> Work:
    call = partial(_call_the_function, setup.spec, progress.round, sites)
    return Work(Compute(call, reduction), _Deciding(progress))


@dataclass(frozen=True)
class _Deciding(Stage):
    """The stage in which the user's function works out the next question, or the result."""

    progress: Progress

    def title(self, setup: Setup) -> str:
        return f"Round {self.progress.round}" if self.progress.round else "First question"

    def after_job(self, setup: Setup, value: Mapping[str, Content]) -> Next:
        has_finished = _QUESTION not in value
        return Commit(
            replace(self.progress, workflow={**self.progress.workflow, "hasFinished": has_finished}),
            artefacts=value,
            download=None if has_finished else _QUESTION,
            result_files=_RESULT_FILES,
        )


def _call_the_function(
    spec: FederationSpec, number: int, sites: tuple[str, ...], inputs: Inputs
) -> dict[str, Content]:
    """Return the artefacts of the next commit."""
    entrypoint = spec.workflow.entrypoint or ""
    round = Round(
        number=number,
        totals={name: total.item() if total.ndim == 0 else total for name, total in inputs.totals.items()},
        sites=sites,
        site_count=spec.site_count,
        state=as_restored(inputs.trees.get(_STATE, {})),
        config=as_restored(spec.learner.config),
    )
    with blamed_on(entrypoint, WorkflowFailed, self_explaining=(BadValue, TensorError, UnsavableState)):
        function = resolve(entrypoint, inputs.code, "spec.workflow.entrypoint")
        return _artefacts(function(round), round.state)


def _artefacts(answer: object, state: Mapping[str, Any]) -> dict[str, Content]:
    if isinstance(answer, Ask):
        return {
            _QUESTION: Tree(storable(answer.question, "question")),
            _STATE: Tree(storable(state, "state")),
        }
    if not isinstance(answer, Finish):
        raise BadValue(f"it returned a {type(answer).__name__}; return a fedkeel.Ask or a fedkeel.Finish")
    text, arrays = split_result(answer.result)
    artefacts: dict[str, Content] = {"result": Text(text)}
    if arrays:
        artefacts["result arrays"] = Tensors(arrays)
    return artefacts
