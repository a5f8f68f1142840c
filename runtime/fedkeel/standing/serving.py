"""`fedkeel site serve`: judges the offers again and again, and works on the approved runs.

Everything is read from disk for each pass. So an edit of site.yaml, a decision and a new enrolment all take
effect within a second, and after a restart the site goes on without waiting for the desk.
"""

import asyncio
import contextlib
import fcntl
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fedkeel.consortium.messages import Decision, Verdict
from fedkeel.process import first_finished
from fedkeel.spec.loader import ManifestError
from fedkeel.standing.journal import Journal
from fedkeel.standing.judging import Case, judge
from fedkeel.standing.keys import Enrolled, Keys
from fedkeel.standing.mailing import Courier, Errand
from fedkeel.standing.processes import Processes
from fedkeel.standing.run import Job
from fedkeel.standing.site import Paths, Site

log = logging.getLogger(__name__)

_PASS_SECONDS = 1
_BROKEN = "this site has stopped all runs, because its site.yaml or its state folder cannot be used"


class AlreadyServed(ValueError):
    """Another process serves the same state folder."""


@dataclass(frozen=True)
class View:
    """What one pass has found."""

    site: Site
    enrolled: Enrolled
    cases: list[Case]


class Server:
    """Serves one site. `view` is from the last pass that worked, and `problem` is why later ones have not."""

    def __init__(self, paths: Paths, site: Site) -> None:
        self._paths = paths
        self._keys = Keys(site.state_dir)
        self._journal = Journal()
        self.courier = Courier(self._keys)
        self.processes = Processes()
        self.view = View(site, self._keys.enrolled(site.file.name), [])
        self.problem = ""
        self.folders: dict[str, Path] = {}
        """By Federation, the state folder of each run that has been offered since this process started."""

    async def serve(self) -> None:
        """Serve until cancelled."""
        card = self.view.enrolled.card
        address = self.view.enrolled.membership.address
        log.info("Serving %s in the consortium %s at %s", card.member, card.consortium, address)
        try:
            await first_finished(self._keep_passing(), self.courier.serve())
        finally:
            await self.processes.close()

    async def _keep_passing(self) -> None:
        while True:
            self.courier.has_news.clear()
            try:
                self.view = await asyncio.to_thread(self._look)
            except (ManifestError, ValueError, OSError) as error:
                self._stop_everything(str(error))
            else:
                self._act()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.courier.has_news.wait(), _PASS_SECONDS)

    def _look(self) -> View:
        site = Site.load(self._paths)
        if site.state_dir != self.view.site.state_dir:
            raise ValueError("stateDir has changed in site.yaml; move the folder, and start the site again")
        enrolled = self._keys.enrolled(site.file.name)
        site.make_folders_private()
        cases = judge(site, [] if self.courier.is_revoked else enrolled.offers)
        self.folders = self.folders | {
            case.offer.federation: case.proposal.folder for case in cases if case.proposal
        }
        self._journal.note(site.audit_log, cases)
        return View(site, enrolled, cases)

    def _act(self) -> None:
        view = self.view
        if self.problem:
            log.info("The site goes on")
            self.problem = ""
        jobs = [
            Job.of(case.proposal, view.enrolled.membership)
            for case in view.cases
            if case.proposal and case.verdict is Verdict.APPROVED and case.offer.is_active
        ]
        offered = {case.offer.federation for case in view.cases}
        ended = set() if self.courier.is_revoked else self.processes.running() - offered
        self.processes.keep(jobs, view.site.file.max_runs, ended)
        running = self.processes.running()
        decisions = {
            case.offer.federation: Decision(
                offer=case.offer.digest,
                verdict=case.verdict,
                reason=case.reason,
                is_running=case.offer.federation in running,
            )
            for case in view.cases
        }
        self.courier.send(Errand(view.enrolled, view.site.file.proxy, decisions))

    def _stop_everything(self, problem: str) -> None:
        """Stop all runs, because a broken edit of site.yaml may have been meant to stop one."""
        if problem != self.problem:
            log.error("All runs are stopped until this is mended: %s", problem)
        self.problem = problem
        self.processes.keep([], 0)
        enrolled = self.view.enrolled
        # The site keeps fetching its mail, so that its certificate stays current.
        with contextlib.suppress(ValueError, OSError):
            enrolled = self._keys.enrolled(enrolled.card.member)
        decisions = {
            offer.federation: Decision(offer=offer.digest, verdict=Verdict.PENDING, reason=_BROKEN)
            for offer in enrolled.offers
        }
        self.courier.send(Errand(enrolled, self.view.site.file.proxy, decisions))


@contextlib.contextmanager
def sole_server_of(state_dir: Path) -> Iterator[None]:
    with (state_dir / "serve.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AlreadyServed(f"another `fedkeel site serve` is using {state_dir}; stop it first") from None
        yield
