"""Bugs that the simulation has to catch. Each is put into the real code, and none raises by itself."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

from fedkeel.aggregator import jobs, resuming
from fedkeel.aggregator.downloads import Downloads
from fedkeel.aggregator.driver import Driver
from fedkeel.aggregator.saving import Saver
from fedkeel.collaborator.secure.files import MaskingFiles
from fedkeel.collaborator.state import SiteState
from fedkeel.protocol.tasks import Verdict
from fedkeel.storage.folder import Folder
from fedkeel.transport import content, incoming


def count_a_repeat_twice(monkeypatch):
    """An update that still waits for its turn weighs double when it comes again."""
    accept = Driver.accept

    def planted(self, site, report, upload):
        verdict = accept(self, site, report, upload)
        tally = self.machine._tasks._tallies.get(report.order.kind)
        if verdict is Verdict.DUPLICATE and report.order.kind.contributes and tally:
            counted = tally.reports.get(site)
            if counted and counted.order == report.order and site in tally.asked[tally.released :]:
                tally.reports[site] = replace(counted, weight=counted.weight + report.weight)
        return verdict

    monkeypatch.setattr(Driver, "accept", planted)


def advance_site_state_before_the_commit(monkeypatch):
    """A site goes on from the residuals that it saved last, not from those that its task names."""
    load = SiteState.load

    def planted(self, part, round):
        saved = [int(path.stem) for path in self._folder.path(part).glob("*.safetensors")]
        return load(self, part, max(saved) if saved and part == "residuals" else round)

    monkeypatch.setattr(SiteState, "load", planted)


def answer_from_the_newest_state(monkeypatch):
    """A site answers from the state that it saved last, not from the state that its task names."""
    load = SiteState.load

    def planted(self, part, round):
        saved = [int(path.stem) for path in self._folder.path(part).glob("*.safetensors")]
        return load(self, part, max(saved, default=round))

    monkeypatch.setattr(SiteState, "load", planted)


def forget_the_workflows_state_in_a_restart(monkeypatch):
    """The question comes back from the store, and the state that was committed with it does not."""
    load = Saver.load

    def planted(self):
        run = load(self)
        self.trees.get("workflow state", {}).get("large", []).clear()
        return run

    monkeypatch.setattr(Saver, "load", planted)


def trust_a_wrong_base(monkeypatch):
    """A download goes as its difference from itself, and no digest finds that out."""
    content_before = Downloads.content_before

    def planted(self, held_model_id):
        return content_before(self, held_model_id) and self.current.whole.content

    blind = SimpleNamespace(update=lambda _: None, digest=lambda: b"any")
    monkeypatch.setattr(Downloads, "content_before", planted)
    monkeypatch.setattr(content, "Hasher", lambda: blind)
    monkeypatch.setattr(incoming, "Hasher", lambda: blind)


def publish_before_the_commit(monkeypatch):
    """The record is written a moment after the round has gone on."""
    create = Folder.create

    def planted(self, name, content):
        asyncio.get_running_loop().call_later(0.001, create, self, name, content)

    monkeypatch.setattr(Folder, "create", planted)


def forget_the_seals_in_a_restart(monkeypatch):
    """A restarted aggregator chooses a cohort anew, and the sites have to refuse it."""
    seal = jobs.seal

    def planted(store, step, proposal):
        store.delete(f"seals/{step.stem}.json")
        return seal(store, step, proposal)

    monkeypatch.setattr(resuming, "sealed_steps", lambda store: set())
    monkeypatch.setattr(jobs, "seal", planted)


def keep_pledges_in_memory(monkeypatch):
    """A site uploads without having stored its pledge."""
    monkeypatch.setattr(MaskingFiles, "make_pledge", lambda self, step, pledge: pledge)
