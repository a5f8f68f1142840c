import json
import os
import subprocess
import sys

import pytest

from fedkeel.workflows.table import WORKFLOWS
from tests.builders import ROOT
from tests.simulation import planted
from tests.simulation.faults import Faults
from tests.simulation.promises import Broken
from tests.simulation.schedules import CUSTOM, SECURE_SETTINGS, SETTINGS, run_once, simulate, undisturbed

LOSSLESS = 4


@pytest.mark.parametrize("first", range(0, 80, 20))
# This only computes, and beside the cluster tests it may get a twentieth of a core.
@pytest.mark.timeout(900)
def test_the_promises_hold(first):
    struck = set()
    for seed in range(first, first + 20):
        print(f"python -m tests.simulation --replay {seed}")
        simulate(faults := Faults(seed), seed)
        struck |= faults.struck.keys()
    assert {"drop", "repeat", "aggregator crash", "site crash", "power cut", "full disk"} <= struck


def test_transfers_are_resumed_and_packed_in_both_directions():
    wanted = {
        f"{kind} {way}" for kind in ("resumed", "packed", "unchanged") for way in ("upload", "download")
    }
    for seed in range(LOSSLESS, 40 * len(SETTINGS), len(SETTINGS)):
        simulate(faults := Faults(seed), seed)
        wanted -= faults.struck.keys()
        if not wanted:
            break
    assert wanted == set()


def test_a_site_whose_learner_never_repeats_itself_still_makes_one_upload_a_round():
    options = SECURE_SETTINGS[0] | {"learner": {"entrypoint": "learners:Unrepeatable"}}
    repeats = 0
    for seed in range(10):
        run_once(options, faults := Faults(seed))
        repeats += faults.struck["repeated mask"]
    assert repeats >= 5


def test_a_seed_replays_exactly_in_another_process():
    faults = Faults(0)
    simulate(faults, 0)
    command = [sys.executable, "-m", "tests.simulation", "--replay", "0"]
    shown = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": "1"}, text=True)
    assert shown.splitlines() == faults.trace
    assert faults.struck


def test_every_workflow_is_simulated():
    assert {options.get("workflow", {}).get("type", "Train") for options in SETTINGS} == WORKFLOWS.keys()


@pytest.mark.parametrize(
    ("plant", "options", "finding"),
    [
        (planted.count_a_repeat_twice, SETTINGS[0], "promise 3 is broken: round . weighs"),
        (
            planted.advance_site_state_before_the_commit,
            SETTINGS[0],
            "promise 1 is broken: .*safetensors is not",
        ),
        (planted.publish_before_the_commit, SETTINGS[0], "promise 2 is broken: .* before its commit"),
        (
            planted.answer_from_the_newest_state,
            CUSTOM,
            "promise 2 is broken: round . started from other state",
        ),
        (planted.forget_the_workflows_state_in_a_restart, CUSTOM, "promise 1 is broken: result.json is not"),
        (planted.trust_a_wrong_base, SETTINGS[LOSSLESS], "promise [12] is broken"),
        (planted.publish_before_the_commit, CUSTOM, "promise 2 is broken: .* before its commit"),
        (planted.forget_the_seals_in_a_restart, SECURE_SETTINGS[1], "promise 2 is broken: the run failed"),
        (planted.keep_pledges_in_memory, SECURE_SETTINGS[0], "promise 7 is broken: .* before its pledge"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_bug_is_caught(monkeypatch, plant, options, finding):
    undisturbed(json.dumps(options))
    plant(monkeypatch)
    with pytest.raises(Broken, match=finding):
        for seed in range(SETTINGS.index(options), 50 * len(SETTINGS), len(SETTINGS)):
            simulate(Faults(seed), seed)
