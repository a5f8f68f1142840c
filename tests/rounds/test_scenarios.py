"""The hard cases of the round machine, as scripts in scenarios/.

A script is a list of commands. Each is followed by `----`, by what the machine does, and by a blank line.

    federation {OPTIONS}               start a run; the options are those of tests.builders.manifest
    restart [{OPTIONS}]                lose everything but the last commit, perhaps with another manifest
    report SITE KIND [OUTCOME] [k=v]   end that open task; k is weight, state or the name of a metric
    repeat SITE KIND                   send once more the report that this site last sent, or now has open
    finish SITES                       end all the open tasks of these sites well
    join SITE [unbuilt], leave SITE    every site is connected at first
    deadline                           let the deadline pass
    error                              have the aggregator meet an error
    hold, step, release                keep jobs and commits waiting, end the next one, and end all again
    line                               show the newest committed history line, and the sites' state

`pytest tests/rounds --rewrite-scenarios` writes the output anew. Read the diff before you commit it.
"""

from pathlib import Path

import pytest
import yaml
from pydantic import TypeAdapter

from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.rounds.endings import Ending
from fedkeel.rounds.events import Ended, Failed, Reduce, Reported, RunJob, SiteJoined, TasksChanged
from fedkeel.rounds.workflow import Commit
from tests.rounds.driver import Run

SCRIPTS = sorted(Path(__file__).with_name("scenarios").glob("*.txt"))


class Player:
    def __init__(self):
        self.run = None
        self.said = []
        self.sent = {}

    def play(self, command):
        """Return the lines that the command gives."""
        verb, _, rest = command.partition(" ")
        self.said = []
        getattr(self, verb)(*([rest] if rest.startswith("{") else rest.split()))
        self._require_savable_stage()
        return self.said if verb == "line" else [*self.said, *self._standing()]

    def federation(self, options):
        self.run = Run(**yaml.safe_load(options))
        self.run.on_effect = self._describe

    def restart(self, options="{}"):
        self.run.is_held = False
        self.run.restart(**yaml.safe_load(options))

    def report(self, site, kind, *words):
        outcome = Outcome(next((word for word in words if "=" not in word), "ok"))
        values = {name: float(value) for name, _, value in (w.partition("=") for w in words) if value}
        fields = {"weight": values.pop("weight", 1), "saved_state": bool(values.pop("state", 0))}
        fields |= {"metrics": values, "message": "boom" if outcome.failed else ""}
        self.sent[site, kind] = self.run.answer(site, Kind(kind), outcome, **fields)

    def repeat(self, site, kind):
        report = self.sent[site, kind]
        self.said.append(f"{report.order} at {site}: {self.run.machine.verdict(site, report)}")
        self.run.send(Reported(site, report))

    def finish(self, *sites):
        self.run.step(sites)

    def join(self, site, unbuilt=False):
        self.run.present.add(site)
        self.run.send(SiteJoined(site, builds_first=bool(unbuilt)))

    def leave(self, site):
        self.run.connect(self.run.present - {site})

    def deadline(self):
        self.run.pass_deadline(self.run.present)

    def error(self):
        self.run.send(Failed(Ending(False, "StorageFailed", "The disk has gone")))

    def hold(self):
        self.run.is_held = True

    def step(self):
        self.run.finish_one()

    def release(self):
        self.run.is_held = False
        self.run.finish_one()

    def line(self):
        progress = self.run.machine.progress
        self.said.append(f"round {progress.round}")
        for site, tasks in progress.line.sites.items():
            for task, result in tasks.items():
                self.said.append(
                    f"  {site} {task}: {result.outcome}" + f" ({result.message})" * bool(result.message)
                )
        if progress.state_rounds:
            self.said.append(f"state: {progress.state_rounds}")

    def _describe(self, effect):
        match effect:
            case Reduce(reduction, site):
                self.said.append(f"add {site} to the {reduction.rule} of round {reduction.round}")
            case RunJob(job):
                subject = getattr(job, "owner", None) or getattr(job, "site", None)
                self.said.append(f"run {type(job).__name__}" + f" for {subject}" * bool(subject))
            case Commit(progress, artefacts):
                self.said.append(f"commit round {progress.round} with {', '.join(artefacts)}")
            case TasksChanged(site):
                self.said.append(f"tell {site}")
            case Ended(ending):
                self.said.append(f"end as {ending.reason}: {ending.message}")

    def _standing(self):
        machine = self.run.machine
        yield machine.state.name + f" ({machine.title})" * (not machine.ending)
        for site in self.run.sites:
            orders = machine.assignment_for(site)
            for order in orders:
                # A task that is open may be cut off, and a script may then want to send it late.
                self.sent.setdefault((site, order.kind), Report(order, Outcome.OK, 1))
            if orders:
                yield f"  {site}: " + ", then ".join(
                    f"{o}" + f" (attempt {o.attempt})" * (o.attempt > 1) for o in orders
                )

    def _require_savable_stage(self):
        if stage := getattr(self.run.machine.step, "stage", None):
            adapter = TypeAdapter(type(stage))
            assert adapter.validate_json(adapter.dump_json(stage)) == stage


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_the_machine_does_what_the_script_says(script, request):
    player = Player()
    blocks = []
    for block in script.read_text().strip().split("\n\n"):
        head = block.partition("\n----")[0]
        command = head.splitlines()[-1]
        blocks.append(head if command.startswith("#") else "\n".join([head, "----", *player.play(command)]))
    found = "\n\n".join(blocks) + "\n"
    if request.config.getoption("--rewrite-scenarios"):
        script.write_text(found)
    assert found == script.read_text()
