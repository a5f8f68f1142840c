"""Kills and freezes the processes of `fedkeel run` at random moments, and compares the results."""

import argparse
import asyncio
import random
import shutil
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from tests.builders import ROOT, STATEFUL, wait_until
from tests.faults import link_kills
from tests.local.conftest import Project

_MARKS = {
    "launcher": "run",
    "aggregator": "aggregator",
    "site": "collaborator",
    "learner": "fedkeel.collaborator.process.worker",
    "script": "train.py",
}
_ROUNDS_PER_KILL = 4
SECURE = {"learner": {"entrypoint": "learners:Contracting"}, "secureAggregation": {}}
_SHARE = ["--share=$(FEDKEEL_SITE_INDEX)", "--shares=$(FEDKEEL_SITE_COUNT)"]
SCRIPT = {
    "learner": {"entrypoint": None, "command": ["python", "train.py", *_SHARE]},
    "sites": [{"name": "site", "replicas": 2}],
}
"""The example of a plain script, which has Adam, dropout, BatchNorm and a shuffling loader."""


def prepared(folder, rounds, settings):
    # A learner's death costs an attempt, and the promises hold only while the same sites report.
    learner = settings["learner"] | {"maxAttempts": 100, "config": {"size": 300_000}}
    project = Project(folder).write(**{"sites": "abc"} | settings | {"learner": learner}, rounds=rounds)
    if settings is SCRIPT:
        shutil.copy(ROOT / "examples/script/train.py", folder)
    return project


def distance_from_plain(folder, secure, rounds):
    """Return how far a secure run's model is from a plain run's, and require that to be within the bound."""
    plain = prepared(folder, rounds, {"learner": SECURE["learner"]})
    plain.play()
    distance = np.abs(secure.model()["w"] - plain.model()["w"]).max()
    # Each round errs by at most 2^-43 a site, and the learner halves the errors of the rounds before.
    assert distance <= 2 * 3 * 2**-43
    return distance


def results(project):
    updates = [
        (
            line["round"],
            line["train"],
            line["evaluate"],
            [t["outcome"] for s in line["sites"].values() for t in s.values()],
        )
        for line in project.history()
    ]
    models = [(project.output / f"{name}.safetensors").read_bytes() for name in ("last", "best")]
    return updates, models


def _commits(project):
    return len(list(project.output.glob("store/commits/*.json")))


def disturb(project, chance, kills):
    """Run to the end, and return what was done to whom. Only signals that found their process count."""
    struck = Counter()
    roles = ["launcher", "aggregator", "aggregator", "site", "site", "learner"]
    if (project.folder / "train.py").exists():
        roles += ["script", "script", "script"]
    with (project.folder / "launchers.log").open("a") as log:
        launcher = project.start(stdout=log)
        while (
            launcher.poll() is None and sum(n for (what, _), n in struck.items() if what == "SIGKILL") < kills
        ):
            # Mostly within a round, once the run has recovered; otherwise while it is recovering.
            if chance.random() < 0.75:
                before = _commits(project)
                wait_until(lambda: _commits(project) > before or launcher.poll() is not None)  # noqa: B023
                time.sleep(chance.uniform(0, 0.15))
            else:
                time.sleep(chance.uniform(0, 1.5))
            role = chance.choice(roles)
            with suppress(psutil.NoSuchProcess, IndexError):
                victim = chance.choice(project.processes(_MARKS[role]))
                if chance.random() < 0.3:
                    victim.suspend()
                    struck["SIGSTOP", role] += 1
                    time.sleep(chance.uniform(0, 0.3))
                    if chance.random() < 0.5:
                        victim.resume()
                        continue
                victim.kill()
                struck["SIGKILL", role] += 1
                if role == "launcher":
                    launcher.wait()
                    launcher = project.start(stdout=log)
    assert launcher.wait(300) == 0, (project.folder / "launchers.log").read_text()
    return struck


def trial(folder, kills, kills_per_run, seed, settings=STATEFUL):
    rounds, chance, struck = _ROUNDS_PER_KILL * kills_per_run, random.Random(seed), Counter()
    calm = prepared(folder / "calm", rounds, settings)
    if settings is SCRIPT:
        # Only the launcher gives torch the number of threads that the disturbed runs will have.
        calm.run()
    else:
        calm.play()
    if settings is SECURE:
        print(f"A plain run differs by {distance_from_plain(folder / 'plain', calm, rounds):.1e}")
    expected, number = results(calm), 0
    assert [line[0] for line in expected[0]] == list(range(rounds + 1))
    while (left := kills - sum(n for (what, _), n in struck.items() if what == "SIGKILL")) > 0:
        project = prepared(folder / f"disturbed-{(number := number + 1)}", rounds, settings)
        try:
            struck += disturb(project, chance, min(left, kills_per_run))
            assert results(project) == expected, f"{project.folder} differs from {calm.folder}"
            wait_until(lambda: not project.processes())  # noqa: B023
        finally:
            project.kill_all()
        assert len(list(project.output.glob("store/models/*"))) <= 6, "a crash has left files for good"
        assert len(list(project.output.glob("sites/a/state/held/*"))) <= 2, (
            "a crash has left results for good"
        )
    return struck, number


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.faults.kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--link-kills", type=int, default=40, help="in one more run, over breaking links")
    parser.add_argument("--seed", type=int, default=0, help="fixes the choices, though not the timing")
    # Neither of these has a run over links.
    parser.add_argument("--secure", dest="settings", action="store_const", const=SECURE, default=STATEFUL)
    parser.add_argument("--script", dest="settings", action="store_const", const=SCRIPT)
    options, started_at = parser.parse_args(), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="fedkeel-kills-"))
    print(f"Working in {folder}, which is kept if a run differs")
    struck, runs = trial(folder, options.kills, 20, options.seed, options.settings)
    if options.settings is STATEFUL:
        struck += asyncio.run(link_kills.trial(folder / "links", options.link_kills, options.seed))
        runs += 1
    shutil.rmtree(folder)
    print(*(f"{count:4} {what} to the {role}" for (what, role), count in sorted(struck.items())), sep="\n")
    print(f"All {runs} runs equal the undisturbed one, in {time.monotonic() - started_at:.0f} s")
