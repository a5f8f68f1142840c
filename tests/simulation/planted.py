"""Bugs that the simulation has to catch. Each is put into the real code, and none raises by itself."""

import asyncio
from dataclasses import replace

from fedkeel.aggregator.coordinator import Coordinator
from fedkeel.collaborator.state import SiteState
from fedkeel.protocol.tasks import Kind, Verdict
from fedkeel.storage.folder import Folder


def count_a_repeat_twice(monkeypatch):
    """An update that still waits for its turn weighs double when it comes again."""
    accept = Coordinator.accept

    def planted(self, site, report, upload):
        verdict, step = accept(self, site, report, upload), self.machine._step
        counted = step.reports[Kind.TRAIN].get(site)
        is_waiting = site in step._asked[Kind.TRAIN][step._released :] and not step.closed
        if verdict is Verdict.DUPLICATE and counted and counted.order == report.order and is_waiting:
            step.reports[Kind.TRAIN][site] = replace(counted, weight=counted.weight + report.weight)
        return verdict

    monkeypatch.setattr(Coordinator, "accept", planted)


def advance_site_state_before_the_commit(monkeypatch):
    """A site goes on from the residuals that it saved last, not from those that its task names."""
    load = SiteState.load

    def planted(self, part, round):
        saved = [int(path.stem) for path in self._folder.path(part).glob("*.safetensors")]
        return load(self, part, max(saved) if saved and part == "residuals" else round)

    monkeypatch.setattr(SiteState, "load", planted)


def publish_before_the_commit(monkeypatch):
    """The record is written a moment after the round has gone on."""
    create = Folder.create

    def planted(self, name, content):
        asyncio.get_running_loop().call_later(0.001, create, self, name, content)

    monkeypatch.setattr(Folder, "create", planted)
