from fedkeel.protocol.screening import screen
from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.rounds.epilogue import Serve
from fedkeel.rounds.machine import Adopt, Combine, Commit, RoundMachine
from fedkeel.spec.members import members
from tests.builders import federation


class Run:
    """Plays the aggregator's part: carries out effects and commits."""

    def __init__(self, **options):
        self.spec = federation(**options).spec
        self.sites = list(members(self.spec))
        self.present = set(self.sites)
        self.machine = RoundMachine(self.spec, 0, present=self.present)
        self.effects = []

    def start(self):
        self.answer(self.sites[0], Kind.INITIALIZE)
        self.effects.clear()
        return self

    def answer(self, site, kind, outcome=Outcome.OK, weight=1.0, **fields):
        order = next(order for order in self.machine.orders_for(site) if order.kind is kind)
        report = screen(Report(order, outcome, weight, **fields))
        self._carry_out(self.machine.report(site, report))
        return report

    def step(self, sites=None, **metrics):
        for site, order in [(s, o) for s in sites or self.sites for o in self.machine.orders_for(s)]:
            if order in self.machine.orders_for(site):
                self.answer(site, order.kind, metrics=metrics)

    def pass_deadline(self, present=None):
        self.present.clear()
        self.present.update(self.sites if present is None else present)
        self._carry_out(self.machine.deadline_passed())

    def tasks(self, site):
        return [(order.kind, order.round) for order in self.machine.orders_for(site)]

    def asked_to(self, kind):
        return [site for site in self.sites if kind in dict(self.tasks(site))]

    def _carry_out(self, effects):
        for effect in effects:
            self.effects.append(effect)
            if isinstance(effect, Adopt | Combine):
                effect = self.machine.model_ready(0)
            if isinstance(effect, Serve):
                self._carry_out(self.machine.serving(f"{effect.owner}/id"))
            if isinstance(effect, Commit):
                self.machine.committed(f"model-{effect.progress.round}")
                self._carry_out(self.machine.advance())
