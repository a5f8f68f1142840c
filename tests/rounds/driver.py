from collections import deque

import numpy as np
from pydantic import TypeAdapter

from fedkeel.protocol.references import OFFERED, QUESTION, Reference
from fedkeel.protocol.screening import screen
from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.rounds.artefacts import Tree
from fedkeel.rounds.events import (
    Committed,
    DeadlinePassed,
    JobDone,
    Reduce,
    Reported,
    RunJob,
    SiteJoined,
    SiteLeft,
    Started,
)
from fedkeel.rounds.machine import RoundMachine
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.workflow import Commit, Setup
from fedkeel.workflows.jobs import MODEL, Compute, Inputs, OfferModel, ServeModel, UpdateModel
from fedkeel.workflows.table import workflow_of
from fedkeel.workflows.train.state import Position
from tests.builders import federation

_PROGRESS = TypeAdapter(Progress)


class Run:
    """Plays the aggregator's part for a real machine and a real workflow, with no tensors.

    Jobs and commits end at once, unless `is_held` is set. Then `finish_one` ends the next.
    """

    def __init__(self, state_in_pods=frozenset(), **options):
        self.is_held = False
        self.on_effect = lambda effect: None
        self.commit = None
        """The last one that has ended."""
        self.updates = {}
        """By site, the weights of the updates that made the newest model, in the order in which they were
        added.
        """
        self.restart(state_in_pods, **options)

    def restart(self, state_in_pods=frozenset(), present=None, **options):
        """Start a new machine from the last commit, with another manifest if `options` are given."""
        if options or not self.commit:
            self.spec = federation(**options).spec
        setup = Setup(self.spec, lambda sites, rate: set(sorted(sites)[: int(rate * len(sites))]))
        self.sites = list(setup.sites)
        stored = self.commit and _PROGRESS.validate_json(_PROGRESS.dump_json(self.commit.progress))
        self.machine = RoundMachine(workflow_of(self.spec), setup, stored, state_in_pods)
        self.reduced, self._slow, self.present = {}, deque(), set()
        self.connect(self.sites if present is None else present)
        self.send(Started(self._download()))
        return self

    def start(self):
        self.answer(self.sites[0], Kind.INITIALIZE)
        return self

    @property
    def ranking(self):
        return Position.of(self.machine.progress).training.ranking

    def connect(self, sites):
        """Make these the connected sites."""
        joining, leaving = sorted(set(sites) - self.present), sorted(self.present - set(sites))
        self.present = set(sites)
        for event in (*map(SiteJoined, joining), *map(SiteLeft, leaving)):
            self.send(event)

    def answer(self, site, kind, outcome=Outcome.OK, weight=1.0, **fields):
        order = next(order for order in self.machine.assignment_for(site) if order.kind is kind)
        report = screen(Report(order, outcome, weight, **fields))
        self.send(Reported(site, report))
        return report

    def step(self, sites=None, **metrics):
        for site, order in [(s, o) for s in sites or self.sites for o in self.machine.orders_for(s)]:
            if order in self.machine.orders_for(site):
                self.answer(site, order.kind, metrics=metrics)

    def pass_deadline(self, present=None):
        self.connect(self.sites if present is None else present)
        if not self.machine.ending:
            self.send(DeadlinePassed())

    def tasks(self, site):
        return [(order.kind, order.round) for order in self.machine.orders_for(site)]

    def asked_to(self, kind):
        return [site for site in self.sites if kind in dict(self.tasks(site))]

    def send(self, event):
        for effect in self.machine.handle(event, now=0):
            self.on_effect(effect)
            if isinstance(effect, Reduce):
                self.reduced[effect.site] = effect.report.weight
            elif isinstance(effect, RunJob | Commit):
                self._slow.append(effect)
        while self._slow and not self.is_held:
            self.finish_one()

    def finish_one(self):
        effect = self._slow.popleft()
        if isinstance(effect, Commit):
            self.commit = effect
            self.send(Committed(self._download()))
        else:
            self.send(JobDone(self._value_of(effect.job)))

    def _download(self):
        if not (self.commit and self.commit.download):
            return None
        return Reference(self.commit.progress.round, 0, "" if self.commit.download == MODEL else QUESTION)

    def _value_of(self, job):
        match job:
            case OfferModel():
                return Reference(0, 0, OFFERED)
            case ServeModel(owner, round):
                return Reference(round, 0, owner)
            case UpdateModel():
                self.updates, self.reduced = self.reduced, {}
            case Compute(function):
                artefacts = self.commit.artefacts if self.commit else {}
                trees = {name: tree.value for name, tree in artefacts.items() if isinstance(tree, Tree)}
                totals = {"pull": np.array(0.0), "large": np.array(0)} if job.reduction else {}
                self.reduced = {}
                return function(Inputs(totals, trees, None))
        return None
