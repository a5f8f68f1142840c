"""`fedkeel run --seeds` and `--baselines`."""

import json
import signal

import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

from fedkeel.cli import main

pytestmark = pytest.mark.slow(
    "runtime/fedkeel/launcher/*.py",
    "runtime/fedkeel/cli/*.py",
    "runtime/fedkeel/reports/*.py",
    "tests/local/conftest.py",
)
SHARDS = """
from learners import Counter

def build(site):
    assert (site.config, site.count) == ({}, 2)
    learner = Counter(site)
    learner.config = {"step": 1 + 2 * site.index, "peak": 2 + 4 * site.index}
    return learner
"""
EDITION = """
from pathlib import Path
from learners import Counter

def build(site):
    learner = Counter(site)
    learner.config = {"step": {step} + site.seed, "gate": ".", "holdAt": {hold} if site.seed == 0 else None}
    return learner
"""


def weight_in(folder):
    return load_file(folder / "last.safetensors")["w"][0]


def test_each_replica_trains_alone_on_its_own_data_and_is_scored_on_all(project):
    (project.folder / "shards.py").write_text(SHARDS)
    project.write("shards:build", sites=[{"name": "s", "replicas": 2}], participation={"minResults": 2})
    said = project.run(0, "--baselines", "--workers=1")
    folders = [project.output / name for name in ("", "alone-s-0", "alone-s-1")]
    assert [weight_in(folder) for folder in folders] == [4, 2, 6]
    last = json.loads((folders[2] / "history.jsonl").read_text().splitlines()[-1])
    assert {site: list(tasks) for site, tasks in last["sites"].items()} == {
        "s-0": ["evaluate"],
        "s-1": ["train", "evaluate"],
    }
    assert "does without participation.minResults" in said
    assert "s-1 alone 2.000 0.000 2.000" in " ".join(said.split())
    assert "own data, federating is worse (s-0, s-1)." in said
    assert "One seed cannot tell" in said
    assert "would still include out/alone-s-0, out/alone-s-1" in project.run(0, "--fresh", "--workers=1")


def test_a_fresh_series_that_fails_keeps_the_old_runs_and_one_that_is_stopped_mixes_none_in(project):
    def edit(step, hold=None):
        code = EDITION.replace("{step}", str(step)).replace("{hold}", str(hold))
        (project.folder / "edition.py").write_text(code)

    def weights():
        return [weight_in(project.output / f"seed-{seed}") for seed in (0, 7)]

    edit(1)
    project.write("edition:build", sites="a", learner={"maxAttempts": 1})
    assert "9.000 ± 9.899" in project.run(0, "--seeds=7,0")

    edit("undefined")
    assert "the one before is back" in project.run(1, "--seeds=7,0", "--fresh")
    assert weights() == [2, 16]
    assert list(project.output.glob("*/.to-replace")) == []

    edit(100, hold=2)
    running = project.start("--seeds=7,0", "--fresh")
    project.wait_until_held("a")
    running.send_signal(signal.SIGINT)
    assert "again without --fresh" in project.finish(running, 130)
    project.let_go()
    said = project.run(0, "--seeds=7,0")
    assert "Resuming from model" in said
    assert "Replacing the old run in out/seed-7, which a stopped --fresh" in said
    assert weights() == [200, 214]
    assert list(project.output.glob("*/.to-replace")) == []


@pytest.mark.parametrize("flags", [[], ["--fresh"]])
def test_a_run_that_was_continued_or_made_after_it_was_marked_is_not_replaced(project, flags):
    project.write(sites="a")
    folder = project.output / "seed-0"
    project.run(0, "--seeds=0")
    (folder / ".to-replace").touch()
    project.run(0, f"--output={folder}", "--set=rounds=3", *flags)
    said = project.run(0, "--seeds=0")
    assert weight_in(folder) == 3
    assert "Replacing" not in said


def test_trees_of_each_site_alone_are_scored_on_both_sites(project):
    # The cost rises in two steps. Each site sees only one, so only the federated trees find both.
    for site, values in (("a", (0, 1)), ("b", (1, 2))):
        rows = [f"{x},{10 * x}" for x in values for _ in range(10)]
        (project.folder / f"{site}.csv").write_text("\n".join(["x,cost", *rows]))
    sites = [{"name": site, "config": {"file": f"{site}.csv", "testFile": f"{site}.csv"}} for site in "ab"]
    trees = {"target": "cost", "objective": "SquaredError", "learningRate": 1}
    project.write(
        "fedkeel.learning.table:build", sites=sites, workflow={"type": "BoostedTrees", "trees": trees}
    )
    said = project.run(0, "--baselines", "--workers=1")
    assert "Scored on all sites, federating is better (a, b)." in said
    assert (project.output / "alone-b/last.xgboost.json").exists()


def test_baselines_are_not_trained_if_nothing_scores_them(project):
    code = "import fedkeel, learners\nclass Blind(learners.Counter): evaluate = fedkeel.Learner.evaluate\n"
    (project.folder / "blind.py").write_text(code)
    assert "no site scored" in project.write("blind:Blind").run(1, "--baselines", "--workers=1")
    assert list(project.output.glob("alone-*")) == []


@pytest.mark.parametrize(
    ("flags", "options", "reason"),
    [
        ("--seeds=4-0", {}, "write a range such as 0-4"),
        ("--seeds=1,", {}, "write a range such as 0-4"),
        ("--seeds=4294967296", {}, "below 2^32"),
        ("--seeds=0-4000000000", {}, "at most 1,000"),
        ("--seeds=0 --set=seed=1", {}, "both choose the seed"),
        ("--seeds=0-1", {"sites": ["a", {"name": "far", "external": True}]}, "far would have to join"),
        ("--baselines", {"workflow": {"type": "Evaluate"}}, "this manifest's is Evaluate"),
        ("--baselines", {"sites": ["a", {"name": "b", "tasks": ["Evaluate"]}]}, "only a trains"),
        ("--baselines", {"sites": [{"name": "s", "replicas": 101}]}, "101 train here"),
        (
            "--baselines",
            {"sites": [{"name": "s", "replicas": 2, "tasks": ["Train"]}]},
            "no site has the task",
        ),
    ],
)
def test_what_makes_no_sense_is_refused_before_anything_runs(project, flags, options, reason):
    project.write(**options)
    words = ["run", str(project.folder / "federation.yaml"), f"--output={project.output}", *flags.split()]
    done = CliRunner().invoke(main, words, catch_exceptions=False)
    assert done.exit_code == 2
    assert reason in done.output
    assert not project.output.exists()
