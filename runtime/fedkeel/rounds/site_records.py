"""Records facts about sites for any workflow: saved state, built learners, aborted tasks and epsilon."""

from collections.abc import Mapping, Set
from dataclasses import replace

from fedkeel.limits import MAX_NOTICES
from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.rounds.progress import MixedCode, Progress
from fedkeel.rounds.resets import after_resets, due_resets
from fedkeel.rounds.scoring import site_result
from fedkeel.spec.members import Member
from fedkeel.status.history import HistoryLine, SiteResult


class SiteRecords:
    """Gathers these facts between commits, and adds them to the progress that a workflow commits."""

    def __init__(self, sites: Mapping[str, Member], state_in_pods: Set[str]) -> None:
        self._sites = sites
        self._state_in_pods = state_in_pods
        self._resets: dict[str, str] = {}
        self._saved_state: dict[str, int] = {}
        self._configured: dict[str, SiteResult] = {}
        self._aborted: dict[str, Report] = {}
        self.epsilons: dict[str, float] = {}
        """Under Record privacy, the most that each site has reported spending, committed or not."""

    def note_epsilon(self, site: str, epsilon: float) -> None:
        # Keep the highest, because reports may come out of order, or from a site that has lost its account.
        self.epsilons[site] = max(epsilon, self.epsilons.get(site, 0.0))

    def apply_resets(self, stored: Progress) -> Progress:
        """Reset the state that the manifest asks to. The next commit's history line will say so."""
        self._resets = due_resets(stored, self._sites, self._state_in_pods)
        return after_resets(stored, self._sites, self._state_in_pods)

    def note(self, site: str, report: Report) -> None:
        kind = report.order.kind
        if kind is Kind.CONFIGURE:
            self._configured[site] = site_result(report)
        elif kind.contributes and report.outcome is Outcome.ABORTED:
            self._aborted[site] = report
        # A result that the site still holds back advances its state only once it has been uploaded.
        elif report.saved_state and report.has_tensors:
            self._saved_state[site] = report.order.round

    def add_to(self, proposed: Progress, committed: Progress | None) -> Progress:
        proposed = replace(proposed, first_warnings=_first_warnings(proposed))
        if self.epsilons:
            by_site = dict(sorted(self.epsilons.items()))
            spent = {"epsilon": max(by_site.values()), "site_epsilons": by_site}
            proposed = replace(proposed, line=proposed.line.model_copy(update=spent))
        if committed is None:
            return after_resets(proposed, self._sites, self._state_in_pods)
        if self._resets:
            resets = (proposed.line.state_reset or {}) | self._resets
            proposed = replace(proposed, line=proposed.line.model_copy(update={"state_reset": resets}))
            self._resets = {}
        if _finished_round(proposed) > _finished_round(committed):
            proposed = self._with_notes(proposed)
        # Record only the state that was saved in the committed round. A workflow may discard a round that
        # sites have worked on.
        saved = {site: round for site, round in sorted(self._saved_state.items()) if round == proposed.round}
        return replace(
            proposed,
            state_rounds=proposed.state_rounds | saved,
            mixed_code=proposed.mixed_code or MixedCode.found_in(proposed.line),
        )

    def _with_notes(self, progress: Progress) -> Progress:
        if progress.is_line_finished:
            return replace(progress, line=self._annotated(progress.line))
        if progress.previous is None:
            return progress
        return replace(progress, previous=self._annotated(progress.previous))

    def _annotated(self, line: HistoryLine) -> HistoryLine:
        """Record which sites have built their learner, and which late tasks their sites aborted."""
        sites = dict(line.sites)
        for site, report in self._aborted.items():
            if report.order.round == line.round and site in sites:
                sites[site] = {
                    task: _as_aborted(result) if task == report.order.kind else result
                    for task, result in sites[site].items()
                }
        configured = dict(sorted(self._configured.items()))
        self._configured.clear()
        return line.model_copy(update={"sites": sites, "share_config": configured or None})


def _first_warnings(progress: Progress) -> dict[str, int] | None:
    found = dict(progress.first_warnings or {})
    for line in filter(None, (progress.previous, progress.line)):
        for warning in line.warnings or ():
            if len(found) < MAX_NOTICES:
                found.setdefault(warning, line.round)
    return found or None


def _finished_round(progress: Progress) -> int:
    return progress.last_finished.round if progress.last_finished else -1


def _as_aborted(result: SiteResult) -> SiteResult:
    if result.outcome != Outcome.LATE:
        return result
    return result.model_copy(update={"outcome": Outcome.ABORTED})
