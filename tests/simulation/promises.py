"""The promises of docs/reliability.md, checked during a run and after it."""

import json
from dataclasses import dataclass

from fedkeel.pki.credentials import OBSERVER_NAME
from fedkeel.protocol.cohorts import Step
from fedkeel.protocol.references import QUESTION
from fedkeel.status.live import FINAL_PHASES, RunStatus
from fedkeel.status.result_files import BEST, HISTORY, LAST
from fedkeel.storage.tensor_files import read_tensors
from fedkeel.transport import federation_pb2 as pb
from fedkeel.workflows.table import WORKFLOWS

AGGREGATOR = "aggregator"


class Broken(AssertionError):
    def __init__(self, promise, how):
        super().__init__(f"promise {promise} is broken: {how}")


class Watch:
    """Sees all that the aggregator says, and the store as a power cut would leave it."""

    def __init__(self, folder, disk, faults, fail):
        self._folder, self._disk, self._faults, self._fail = folder, disk, faults, fail
        self._committed, self._published = -1, {}
        self._masked = {}
        self._sealed = set()
        self.status = None

    def answered(self, certificate, message):
        if certificate == "impostor":
            self._fail(Broken(5, "a call with another's certificate was answered"))
        elif isinstance(message, pb.Directive):
            for order in message.assignment.orders:
                # A forest is scored before its commit, as a question.
                is_forest = order.kind == "evaluate" and order.input.owner == QUESTION
                if order.kind in ("train", "evaluate", "answer") and not is_forest:
                    self.publish(order.input.round, f"a task for {certificate}")
                if order.kind == "mask":
                    self._require_sealed(Step(order.round, order.exchange))
        elif certificate == OBSERVER_NAME:
            self.status = RunStatus.model_validate_json(message.json)
            if self.status.phase == "Running":
                self.publish(self.status.round, "status")

    def _require_sealed(self, step):
        is_durable = self._disk.is_durable(AGGREGATOR, self._folder / f"store/seals/{step.stem}.json")
        if step not in self._sealed and not is_durable:
            self._fail(Broken(7, f"the sites hear of the cohort of {step} before it is sealed"))
        self._sealed.add(step)

    def uploads(self, site, order, content):
        """Note what a site under secure aggregation is about to upload."""
        if order.kind.can_be_masked:
            self._fail(Broken(7, f"{site} uploads its result of {order} with no mask"))
        if order.kind != "mask":
            return
        if (site, order.step) in self._masked:
            self._faults.note("repeated mask", site)
        elif not self._disk.is_durable(site, self._folder / site / f"state/pledges/{order.step.stem}.json"):
            self._fail(Broken(7, f"{site} uploads for {order.step} before its pledge is on disk"))
        if self._masked.setdefault((site, order.step), content) != content:
            self._fail(Broken(7, f"{site} has made two different uploads for {order.step}"))

    def call_ended(self, certificate):
        if certificate == OBSERVER_NAME:
            self.status = None

    def exported(self, path):
        if path == self._folder / LAST:
            self.publish(int(read_tensors(path)[1]["round"]), LAST)

    def has_been_away(self, name):
        status = self.status
        if not status or status.phase in FINAL_PHASES:
            return
        self._faults.note("long absence", name)
        site = next(site for site in status.collaborators.sites if site.name == name)
        is_unnamed = site.task and status.reason != "WaitingForStorage" and name not in status.message
        if site.connected or is_unnamed:
            self._fail(Broken(6, f"{name} is long dead, and status says: {status.message}"))

    def publish(self, round, where):
        if round < (before := self._published.get(where, -1)):
            self._fail(Broken(2, f"{where} goes back to model {round}, after model {before}"))
        if round > max(self._published.values(), default=-1):
            self._faults.tell(f"model {round} is made known by {where}")
        self._published[where] = round
        if round > self._committed:
            records = (self._folder / "store/commits").glob("*.json")
            durable = [path for path in records if self._disk.is_durable(AGGREGATOR, path)]
            rounds = [json.loads(path.read_text())["body"]["progress"]["line"]["round"] for path in durable]
            self._committed = max(rounds, default=-1)
        if round > self._committed:
            self._fail(Broken(2, f"{where} tells of model {round} before its commit"))


@dataclass(frozen=True)
class Results:
    history: list
    files: dict
    """The bytes of every result file but the history, and of the sites' own models."""

    @classmethod
    def read(cls, folder):
        names = [name for workflow in WORKFLOWS.values() for name in workflow.result_files]
        paths = [path for name in (*names, f"*/state/{LAST}") for path in folder.glob(name)]
        return cls(
            [json.loads(line) for line in (folder / HISTORY).read_text().splitlines()],
            {str(path.relative_to(folder)): path.read_bytes() for path in paths},
        )

    def missed_rounds(self):
        """By site, the rounds that closed without it."""
        missed = {}
        for line in self.history:
            for site, tasks in line["sites"].items():
                if _contribution(tasks).get("outcome") in ("late", "aborted"):
                    missed.setdefault(site, []).append(line["round"])
        return missed


def compare(found, expected, may_be_late):
    """Which scores come late is up to the schedule, and so then is the choice of the best model."""
    rounds = [line["round"] for line in found.history]
    if rounds != [line["round"] for line in expected.history]:
        raise Broken(2, f"the history has rounds {rounds}")
    for line, other in zip(found.history, expected.history, strict=True):
        if _updates(line, "weight") != _updates(other, "weight"):
            raise Broken(3, f"round {line['round']} weighs {_updates(line, 'weight')}")
        if _updates(line, "metrics") != _updates(other, "metrics"):
            raise Broken(2, f"round {line['round']} started from other state: {_updates(line, 'metrics')}")
    for name in sorted(expected.files.keys() | found.files.keys()):
        if may_be_late and name == BEST:
            continue
        if found.files.get(name) != expected.files.get(name):
            raise Broken(1, f"{name} is not that of an undisturbed run")
    for line, other in zip(found.history, expected.history, strict=True):
        if not may_be_late and line["sites"] != other["sites"]:
            raise Broken(2, f"round {line['round']} has other results: {line['sites']}")


def _contribution(tasks):
    return tasks.get("train") or tasks.get("answer") or {}


def _updates(line, field):
    results = {site: _contribution(tasks) for site, tasks in line["sites"].items()}
    return {site: result[field] for site, result in results.items() if result.get("outcome") == "ok"}
