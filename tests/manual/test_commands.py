"""The pages that a new user follows, run as they stand."""

import csv
import json
import re

import pytest
from safetensors.numpy import load_file

from tests.manual.pages import run, script, text


def accuracies(output):
    lines = (output / "history.jsonl").read_text().splitlines()
    return [json.loads(line)["evaluate"]["accuracy"] for line in lines]


def test_the_readme(tmp_path):
    run(script("README.md"), tmp_path)
    assert accuracies(tmp_path / "runs/mine")[-1] > 0.9
    assert "evaluate: accuracy" in (tmp_path / "report.html").read_text()


def test_getting_started(tmp_path):
    shown = run(script("docs/start.md"), tmp_path)
    assert (shown.count("Completed 10 rounds"), "Resuming" in shown) == (2, False)
    assert accuracies(tmp_path / "mine/runs/mine")[-1] > 0.9


@pytest.mark.slow(
    "docs/comparing.md",
    "runtime/fedkeel/launcher/*.py",
    "runtime/fedkeel/cli/*.py",
    "runtime/fedkeel/reports/*",
)
def test_comparing_runs(tmp_path):
    # One seed, because each takes four runs.
    shown = run(script("docs/comparing.md").replace("--seeds 0-4", "--seeds 0"), tmp_path)
    assert "Scored on all sites, federating is better (site-0, site-1, site-2)." in shown
    assert "Was it worth federating?" in (tmp_path / "sweep/study.html").read_text()
    runs = tmp_path / "sweep/runs"
    assert re.search("`runs/(sweep,.*?)`", text("docs/comparing.md"))[1] in [r.name for r in runs.iterdir()]
    with (tmp_path / "sweep/figures.csv").open() as file:
        last = [
            r
            for r in csv.DictReader(file)
            if (r["round"], r["task"], r["site"], r["metric"]) == ("10", "evaluate", "", "accuracy")
        ]
    assert sorted((r["learner.learningRate"], r["learner.config.alpha"]) for r in last) == [
        (rate, alpha) for rate in ("0.03", "0.3") for alpha in ("0.1", "10")
    ]
    assert [float(row["value"]) for row in last] == [accuracies(runs / row["run"])[-1] for row in last]
    assert len({row["value"] for row in last}) == 4
    assert len(list(runs.glob("*/tensorboard/events.*"))) == 5


def test_learners(tmp_path):
    for name, content in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", text("docs/learners.md"), re.DOTALL):
        (tmp_path / name).write_text(content)
    run(script("docs/learners.md"), tmp_path)
    assert load_file(tmp_path / "runs/mean/last.safetensors")["mean"] == pytest.approx([4], abs=0.2)


def test_bash_completes_commands_flags_and_choices(tmp_path):
    commands = """
        eval "$(fedkeel completion bash)"
        offer() { COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)) COMPREPLY=()
            _fedkeel_completion fedkeel; echo "${COMPREPLY[@]}"; }
        offer fedkeel r; offer fedkeel a; offer fedkeel run --f; offer fedkeel init --learner t
    """
    assert run(commands, tmp_path).splitlines() == ["report run", "", "--fresh", "torch"]


def test_workflows(tmp_path):
    for name, content in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", text("docs/workflows.md"), re.DOTALL):
        (tmp_path / name).write_text(content)
    run(script("docs/workflows.md"), tmp_path)
    result = json.loads((tmp_path / "runs/spread/result.json").read_text())
    assert result == {"count": 5, "mean": 3, "deviation": pytest.approx(2.5**0.5)}
