"""The examples that are scripts, each run as its manifest stands."""

import difflib

import pytest

from tests.builders import ROOT
from tests.examples.test_examples import run
from tests.faults.kills import SCRIPT, trial
from tests.scripts.test_torch import OF_SCRIPTS


def test_six_added_lines_federate_the_plain_script():
    def lines_of(name):
        return list(filter(None, map(str.strip, (ROOT / "examples/script" / name).read_text().splitlines())))

    marks = [line[0] for line in difflib.ndiff(lines_of("plain.py"), lines_of("train.py"))]
    assert marks.count("+") == 6
    assert marks.count("-") == 0


@pytest.mark.timeout(600)
@pytest.mark.slow("examples/script/*", "tests/faults/kills.py", *OF_SCRIPTS)
def test_random_kills_change_nothing_for_that_script(tmp_path):
    """`trial` asserts that the models and the history equal an undisturbed run's."""
    trial(tmp_path, kills=4, kills_per_run=4, seed=0, settings=SCRIPT)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow(f"examples/{name}/*", *OF_SCRIPTS))
        for name in ("script", "jax", "lightning", "huggingface")
    ],
)
def test_an_example_learns_and_draws_no_warning(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    warnings, history = run(ROOT / "examples" / name, tmp_path)
    assert history[0]["evaluate"]["accuracy"] < 0.3
    assert history[-1]["evaluate"]["accuracy"] > 0.8
    assert warnings == ""
