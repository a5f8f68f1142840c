import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedkeel.privacy.accountant import epsilon
from fedkeel.spec.privacy import Privacy

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text().splitlines()]
SETTINGS = {"mode": "Central", "clipNorm": 1, "noiseMultiplier": 2}


def spent(*spending):
    return epsilon(Privacy.model_validate(SETTINGS), spending)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_epsilon_is_the_reference_librarys(case):
    given = case["inputs"]
    privacy = Privacy.model_validate(
        SETTINGS | {"noiseMultiplier": given["noise_multiplier"], "delta": given["delta"]}
    )
    found = epsilon(privacy, [(given["sampling_rate"], given["rounds"])])
    assert found == pytest.approx(case["expected"]["rdp_integer_orders_2_to_256"], rel=case["rtol"])
    assert found > case["expected"]["pld"]


@pytest.mark.parametrize("mode", ["Central", "Local"])
def test_a_run_stops_within_its_budget_and_raising_rounds_buys_nothing(project, mode):
    privacy = SETTINGS | {"mode": mode, "maxEpsilon": (spent((1, 3)) + spent((1, 4))) / 2}
    project.write(privacy=privacy, rounds=2).play()
    project.write(privacy=privacy, rounds=9)
    forecast = subprocess.check_output(
        [sys.executable, "-m", "fedkeel", "validate", project.folder / "federation.yaml"]
    )
    assert f"run 3 of them, and spend epsilon {spent((1, 3)):.4g}" in forecast.decode()
    assert "Stopped after 3 rounds (epsilon is" in project.run(0, "--workers=1")
    assert "Stopped after 3 rounds" in project.write(privacy=privacy, rounds=99).play()
    assert [line["epsilon"] for line in project.history()] == [spent((1, count)) for count in range(4)]
    assert project.history()[-1]["evaluate"]


def test_a_budget_too_small_for_one_round_fails_the_run(project):
    assert "Even one round would exceed" in project.write(privacy=SETTINGS | {"maxEpsilon": 0.1}).play(
        "Failed"
    )


def test_each_round_is_charged_at_its_own_rate_and_a_damaged_one_stays_charged(project):
    project.write(privacy=SETTINGS, participation={"sampleFraction": 0.5}, rounds=2).play()
    project.write(privacy=SETTINGS, participation={"sampleFraction": 0.25}, rounds=3).play()
    assert project.history()[-1]["epsilon"] == spent((0.5, 2), (0.25, 1))
    max((project.output / "store/models").iterdir()).write_bytes(b"damaged")
    project.play()
    assert project.history()[-1]["round"] == 3
    assert project.history()[-1]["epsilon"] == pytest.approx(spent((0.5, 2), (1, 1), (0.25, 1)))


def test_under_local_the_round_that_patience_drops_is_charged(project):
    project.write(privacy=SETTINGS | {"mode": "Local"}, evaluation={"patience": 1}, rounds=50).play()
    last = project.history()[-1]
    assert last["epsilon"] == spent((1, last["round"] + 1))


async def test_under_local_status_counts_the_round_in_progress(stage):
    await stage.start({"w": np.zeros(1)}, privacy=SETTINGS | {"mode": "Local"})
    assert (await stage.status_when(lambda status: status.phase == "Running")).epsilon == spent((1, 1))
