"""Lets a workflow ask several questions between two commits, as one straight piece of code.

An inquiry is a generator. It yields a Question, is sent the Answers, and at last returns what the workflow
does next. It runs off the event loop. Nothing of it is stored: after a crash it starts again from the last
commit. So it must ask the same questions whenever it gets the same answers.
"""

from collections.abc import Callable, Generator, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from pydantic import ValidationError

from fedkeel.aggregation.reduction import Reduction
from fedkeel.protocol.references import Reference
from fedkeel.protocol.tasks import Kind, Order, Outcome
from fedkeel.rounds.endings import Ending, too_few_results, who_failed
from fedkeel.rounds.phase import Failure, Phase, PhaseResult, Pool, Quorum
from fedkeel.rounds.workflow import Exchange, Next, Setup, Stage, Work
from fedkeel.status.history import Record
from fedkeel.tensors.dtypes import Model
from fedkeel.workflows.jobs import Compute, Inputs, OfferQuestion

T = TypeVar("T")
R = TypeVar("R", bound=Record)


class RunFails(Exception):
    """An inquiry raises this to end the run."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.ending = Ending(False, reason, message)


@dataclass(frozen=True)
class Question:
    """What the sites download, and a function that makes the phase in which they answer it."""

    content: Mapping[str, Any]
    phase: Callable[[Reference], Phase]


@dataclass(frozen=True)
class Answers:
    """How a question's phase ended, and what the sites sent."""

    result: PhaseResult
    totals: Model
    figures: Mapping[str, Model]

    def figures_as(self, kind: type[R]) -> dict[str, R]:
        """Return what each site has said about itself, in the order of their names."""
        found = {}
        for site, tensors in sorted(self.figures.items()):
            try:
                found[site] = kind.model_validate_json(tensors["json"].tobytes())
            except (ValidationError, KeyError):
                message = f"The answer of {site} cannot be read; give it the aggregator's version of fedkeel"
                raise RunFails("BadAnswer", message) from None
        return found


Inquiry = Generator[Question, Answers, T]


@dataclass
class Panel:
    """Puts the questions of one round to some sites, and counts the bytes that this takes."""

    setup: Setup
    round: int
    sites: Set[str]
    bytes_up: int = 0
    bytes_down: int = 0
    _weights: dict[str, float] = field(default_factory=dict)
    """By site, the weight of its first answer, which is its number of rows."""

    def ask(self, kind: Kind, content: Mapping[str, Any]) -> Inquiry[Answers]:
        """Get the answers of all of the panel's sites. The run waits for every one."""
        return (yield from self.convene(kind, content, needed=len(self.sites)))

    def survey(self, sites: Set[str], content: Mapping[str, Any]) -> Inquiry[Answers]:
        """Get a survey from each of these sites, which need not be the panel's."""
        phase = partial(self._summing, Kind.SURVEY, sites, len(sites))
        return (yield from self._ask(Kind.SURVEY, content, phase))

    def convene(self, kind: Kind, content: Mapping[str, Any], needed: int) -> Inquiry[Answers]:
        """Ask a question, which `needed` sites must answer. Later ones go only to those that did.

        If some sites may be missing, ask for sums. Secure aggregation records on disk which sites gave
        those, so that the panel is the same after a crash. It records nothing of a survey.
        """
        answers = yield from self._ask(kind, content, partial(self._summing, kind, self.sites, needed))
        reports = answers.result.reports[kind]
        self.sites = {site for site, report in reports.items() if report.outcome is Outcome.OK}
        for site in sorted(self.sites):
            if self._weights.setdefault(site, reports[site].weight) != reports[site].weight:
                message = f"The table of {site} changed while it was being used; start the run again"
                raise RunFails("TableChanged", message)
        return answers

    def score(self, content: Mapping[str, Any]) -> Inquiry[PhaseResult]:
        """Have every site that evaluates score what the question holds, unless it has nothing to score on."""
        scorers = self.setup.roles.scorers

        def phase(question: Reference) -> Phase:
            pool = Pool(Kind.EVALUATE, scorers, partial(self._order, Kind.EVALUATE, question))
            return Phase({}, {Kind.EVALUATE: Quorum(len(scorers), to_succeed=len(scorers))}, optional=pool)

        return (yield from self._ask(Kind.EVALUATE, content, phase)).result

    def _ask(
        self, kind: Kind, content: Mapping[str, Any], phase: Callable[[Reference], Phase]
    ) -> Inquiry[Answers]:
        answers = yield Question(content, phase)
        self.bytes_up += answers.result.bytes_up
        self.bytes_down += answers.result.bytes_down
        if failure := answers.result.failures.get(kind):
            raise RunFails("TooFewResults", _why_it_failed(failure))
        return answers

    def _summing(self, kind: Kind, sites: Set[str], needed: int, question: Reference) -> Phase:
        return Phase(
            {site: [self._order(kind, question, site)] for site in sorted(sites)},
            {kind: Quorum(to_close=needed, to_succeed=needed)},
            fraction=self.setup.spec.participation.close_at_fraction,
            reduction=Reduction("Sum", self.round),
        )

    def _order(self, kind: Kind, question: Reference, site: str) -> Order:
        return Order(kind, self.round, input=question, site_count=self.setup.sites[site].count)


def _why_it_failed(failure: Failure) -> str:
    if failure.needed < failure.asked:
        return too_few_results(failure).message
    report = next(iter(failure.reports.values()))
    return f"The totals need every site; {who_failed(failure)} at {report.order}: {report.message}"


def inquire(start: Callable[[Inputs], Inquiry[Next]], round: int, title: str) -> Work:
    """Run the inquiry that `start` returns. `title` is what the status calls it."""
    stage = _Inquiring(_Course(start), round, title)
    return Work(Compute(partial(stage.course.go_on, None)), stage)


@dataclass
class _Course:
    """An inquiry that is under way."""

    start: Callable[[Inputs], Inquiry[Next]]
    inquiry: Inquiry[Next] = field(init=False)
    asked: int = 0

    def go_on(self, result: PhaseResult | None, inputs: Inputs) -> Question | Next:
        try:
            if result is None:
                self.inquiry = self.start(inputs)
                question = next(self.inquiry)
            else:
                question = self.inquiry.send(Answers(result, inputs.totals, inputs.figures))
        except StopIteration as stop:
            following: Next = stop.value
            return following
        except RunFails as failure:
            return failure.ending
        self.asked += 1
        # Number the questions, because a site would take an equal one for an order that it has done already.
        return replace(question, content={**question.content, "number": self.asked})


@dataclass(frozen=True)
class _Inquiring(Stage):
    """Goes round three steps: the inquiry finds its next question, that is offered, and the sites answer."""

    course: _Course
    round: int
    name: str
    offered: Question | None = None
    reduction: Reduction | None = None

    def title(self, setup: Setup) -> str:
        return self.name

    def after_job(self, setup: Setup, value: Question | Reference | Next) -> Next:
        if isinstance(value, Question):
            return Work(OfferQuestion(value.content, self.round), replace(self, offered=value))
        if isinstance(value, Reference):
            if self.offered is None:
                raise RuntimeError("no question has been offered")
            phase = self.offered.phase(value)
            return Exchange(phase, replace(self, offered=None, reduction=phase.reduction))
        return value

    def after_phase(self, setup: Setup, result: PhaseResult) -> Next:
        reduction = None if result.failures else self.reduction
        return Work(Compute(partial(self.course.go_on, result), reduction), self)
