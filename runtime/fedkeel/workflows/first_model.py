"""The stages that make and commit model 0, for every workflow that has a model.

One site supplies model 0: the first by name, preferring sites inside the cluster. The next takes over if that
one fails or keeps the run waiting. With `initialModel`, the values come from there, and the site supplies
only the order, the types and the shapes of the tensors.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from fedkeel.protocol.references import Reference
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report
from fedkeel.rounds.artefacts import ModelOfRound
from fedkeel.rounds.endings import Ending, who_failed
from fedkeel.rounds.phase import Failure, Phase, PhaseResult, Quorum
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.scoring import site_result
from fedkeel.rounds.workflow import Commit, Exchange, Next, Setup, Stage, Work
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.history import HistoryLine
from fedkeel.workflows.jobs import MODEL, AdoptModel, OfferModel
from fedkeel.workflows.statistics import workflow as statistics

ResultFiles = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class _Extras:
    """What the commit of model 0 holds beside the model."""

    result_files: ResultFiles
    findings: statistics.Findings | None = None


def begin(setup: Setup, result_files: ResultFiles) -> Next:
    """Start making model 0, after any statistics. The commit of model 0 will name these `result_files`."""
    if setup.spec.statistics:
        return statistics.begin(setup, lambda found: _make(setup, _Extras(result_files, found.for_a_model())))
    return _make(setup, _Extras(result_files))


def _make(setup: Setup, extras: _Extras) -> Next:
    if source := setup.spec.initial_model:
        return Work(OfferModel(source.url), _Offering(extras))
    return _Supplying(extras, _first_of(setup, setup.sites)).ask()


def warnings(spec: FederationSpec) -> Iterator[str]:
    if spec.initial_model and spec.learner.local_tensors:
        yield "Local tensors start from each site's initial_model(), not from spec.initialModel"


@dataclass(frozen=True)
class _FirstModel(Stage):
    """What the three stages share."""

    extras: _Extras

    def title(self, setup: Setup) -> str:
        return "Initial model"


@dataclass(frozen=True)
class _Offering(_FirstModel):
    """The stage in which the aggregator reads `initialModel`."""

    def after_job(self, setup: Setup, value: Reference) -> Next:
        return _Supplying(self.extras, _first_of(setup, setup.sites), offered=value).ask()


@dataclass(frozen=True)
class _Supplying(_FirstModel):
    """The stage in which one site is asked for its learner's model."""

    site: str
    offered: Reference | None = None
    failures: Mapping[str, Report] = field(default_factory=dict)
    """The sites that were asked before, and failed."""

    def ask(self) -> Exchange:
        orders = {self.site: [Order(Kind.INITIALIZE, 0, input=self.offered)]}
        return Exchange(Phase(orders, {Kind.INITIALIZE: Quorum(to_close=1, to_succeed=1)}), self)

    def has_seen_enough(self, setup: Setup, so_far: PhaseResult) -> bool:
        return self._site_further_along(setup, so_far) is not None

    def after_phase(self, setup: Setup, result: PhaseResult) -> Next:
        report = result.reports[Kind.INITIALIZE][self.site]
        if report.outcome.failed:
            return self._after_failure(setup, report, result)
        if report.outcome is Outcome.LATE:
            return replace(self, site=self._site_further_along(setup, result) or self.site).ask()
        line = HistoryLine(
            round=0,
            sites={site: {"initialize": site_result(failed)} for site, failed in self.failures.items()},
            software=result.software(),
            bytes_up=result.bytes_up,
        )
        return Work(AdoptModel(self.site, report.order, report.local_tensors), _Adopting(self.extras, line))

    def _after_failure(self, setup: Setup, report: Report, result: PhaseResult) -> Next:
        stage = replace(self, failures={**self.failures, self.site: report})
        # Ask another site only after an exception, which may come from this site's data. A model that is
        # refused would be refused from any site.
        if report.outcome is Outcome.EXCEPTION:
            candidates = set(result.present)
            # Wait for an absent site only if there is a traceback. Without one the learner's code never ran,
            # as after a typo in the entrypoint, so that site would fail too. Never wait for an absent
            # external site, which may take days to join.
            if report.traceback:
                candidates |= {site for site, member in setup.sites.items() if not member.entry.external}
            if site := stage._first_untried(setup, candidates):
                return replace(stage, site=site).ask()
        first = next(iter(stage.failures.values()))
        who = who_failed(Failure(stage.failures, asked=len(stage.failures), needed=1))
        return Ending(False, "NoInitialModel", f"{who} at {first.order}: {first.message}")

    def _site_further_along(self, setup: Setup, result: PhaseResult) -> str | None:
        """Find a better site to ask: one that has built its learner, or else one that is connected."""
        ready = result.present - result.unbuilt
        if self.site in ready:
            return None
        if site := self._first_untried(setup, ready):
            return site
        if self.site in result.present:
            return None
        return self._first_untried(setup, result.present)

    def _first_untried(self, setup: Setup, sites: Iterable[str]) -> str | None:
        untried = [site for site in sites if site not in self.failures]
        return _first_of(setup, untried) if untried else None


@dataclass(frozen=True)
class _Adopting(_FirstModel):
    """The stage in which the aggregator makes model 0 from the upload."""

    line: HistoryLine

    def after_job(self, setup: Setup, value: None) -> Next:
        line = self.line
        if setup.spec.privacy:
            line = line.model_copy(update={"epsilon": 0.0})
        artefacts = {MODEL: ModelOfRound(0)}
        commit = Commit(Progress(line=line), artefacts, download=MODEL, result_files=self.extras.result_files)
        return self.extras.findings.added_to(commit) if self.extras.findings else commit


def _first_of(setup: Setup, sites: Iterable[str]) -> str:
    return min(sites, key=lambda site: (bool(setup.sites[site].entry.external), site))
