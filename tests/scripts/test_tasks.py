"""A script of one process gets what a Learner gets."""

import asyncio
import json
import subprocess
import sys

import numpy as np
import psutil
import pytest

from fedkeel.protocol.tasks import Kind, Outcome
from fedkeel.scripts.command import Command
from tests.builders import assert_identical, awkward_model, wait_until
from tests.scripts.conftest import write_script

MODEL = {"w": np.zeros(2, np.float32)}
ONCE = {"command": ["python", "train.py"], "maxAttempts": 1}
STARTS_ITS_OWN_RANK = """
import os, subprocess, fedkeel
fedkeel.connect()
subprocess.run(["python", "-c", "import fedkeel; fedkeel.connect()"])
os.kill(os.getpid(), 9)
"""


async def test_every_kind_of_tensor_arrives_and_returns_unchanged(hosted):
    write_script(
        hosted.folder,
        """
        site = fedkeel.connect()
        for task in site.tasks():
            site.finish(Result(model=task.model))
        """,
    )
    _, returned = await hosted.train(awkward_model())
    assert_identical(returned, awkward_model())


async def test_each_failure_has_its_type_and_only_a_crash_restarts_the_script(hosted):
    write_script(
        hosted.folder,
        """
        with open("starts", "a") as file: file.write("x")
        site = fedkeel.connect()
        for task in site.tasks():
            match task.round:
                case 1: continue
                case 2: site.finish(task.model)
                case 3: site.finish(Result(model={"w": np.zeros(3)}))
                case 4: site.finish(Result(model=task.model, weight="9"))
                case 5: site.finish(Result(model=task.model, state={"a": {1}}))
                case 6: {}["absent"]
                case 7: os.kill(os.getpid(), 9)
                case 8: sys.exit("out of patience")
                case 9:
                    print("caught and logged", file=sys.stderr)
                    break
                case 10: site.finish(Result(model=task.model, metrics={"loss": 1, "note": "text"}))
        """,
    )
    expected = [
        (Outcome.REFUSED, "without site.finish"),
        (Outcome.REFUSED, "site.finish was given a dict"),
        (Outcome.REFUSED, "tensor 'w' has shape (3,)"),
        (Outcome.REFUSED, "the weight is '9'"),
        (Outcome.REFUSED, "['a'] is a set"),
        (Outcome.EXCEPTION, "KeyError: 'absent'"),
        (Outcome.EXCEPTION, "`python train.py` was killed by SIGKILL"),
        (Outcome.EXCEPTION, "exited with code 1: out of patience"),
        (Outcome.EXCEPTION, "exited with code 0 while it had work; stay in the loop"),
        (Outcome.OK, "metrics left out for not being single numbers: note"),
    ]
    reports = [(await hosted.train(MODEL, round))[0] for round in range(1, 11)]
    for report, (outcome, message) in zip(reports, expected, strict=True):
        assert report.outcome is outcome, report
        assert message in report.message
    assert reports[5].exception_type == "KeyError"
    assert '{}["absent"]' in reports[5].traceback
    assert "caught and logged" in reports[8].traceback
    assert (hosted.folder / "starts").read_text() == "x" * 5
    passed_over, _ = await hosted.do(Kind.EVALUATE, MODEL, 1)
    assert passed_over.outcome is Outcome.UNSUPPORTED


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (("python train.py",), "cannot be started: No such file or directory; begin it with a program"),
        (("python", "absent.py"), "exited with code 2: python: can't open file"),
        (("python", "-c", "import absent"), "ModuleNotFoundError: No module named 'absent'"),
        (("python", "-c", "pass"), "call fedkeel.connect"),
        (("python", "-c", "from fedkeel import connect; connect(); connect()"), "Call it once"),
        (("python", "-c", STARTS_ITS_OWN_RANK), "begin the command with torchrun"),
    ],
)
async def test_a_command_that_never_takes_a_task_is_explained(hosted, command, message):
    hosted.command = command
    report, _ = await hosted.train(MODEL)
    assert message in report.message


@pytest.mark.parametrize(("condition", "starts"), [("not task.aborted", "x"), ("True", "xx")])
async def test_an_abort_reaches_the_script_and_one_that_goes_on_is_killed(hosted, condition, starts):
    write_script(
        hosted.folder,
        f"""
        with open("starts", "a") as file: file.write("x")
        site = fedkeel.connect()
        for task in site.tasks():
            if task.round == 1:
                pathlib.Path(f"{{os.getpid()}}.pid").touch()
                while {condition}: time.sleep(0.01)
                continue
            site.finish(Result(model=task.model, metrics={{"aborted": task.aborted}}))
        """,
    )
    running = asyncio.create_task(hosted.train(MODEL))
    [file] = await asyncio.to_thread(wait_until, lambda: list(hosted.folder.glob("*.pid")))
    script = psutil.Process(int(file.stem))
    running.cancel()
    await asyncio.wait([running])
    report, _ = await hosted.train(MODEL, 2)
    assert report.metrics == {"aborted": 0}
    assert (hosted.folder / "starts").read_text() == starts
    assert (script.is_running() and script.status() != psutil.STATUS_ZOMBIE) == (starts == "x")


async def test_a_repeated_task_starts_from_the_committed_state_and_the_same_random_numbers(hosted):
    write_script(
        hosted.folder,
        """
        import random
        np.random.seed(1)
        own = np.random.default_rng(2)
        site = fedkeel.connect()
        for task in site.tasks(keep=[own]):
            if task.round == 9:
                raise RuntimeError
            seen = task.state.get("seen", 0)
            metrics = {"seen": seen, "own": own.random(), "seeded": np.random.rand(), "not": random.random()}
            site.finish(Result(model=task.model, metrics=metrics, state=None if seen else {"seen": 1}))
        """,
    )

    async def metrics_of(round, state_round):
        return (await hosted.train(MODEL, round, state_round=state_round))[0].metrics

    first, second, third = [await metrics_of(round, round - 1) for round in (1, 2, 3)]
    assert [first["own"], second["own"], third["own"]] == np.random.default_rng(2).random(3).tolist()
    assert [first["seen"], second["seen"], third["seen"]] == [0, 1, 1]
    assert second["seeded"] != third["seeded"]
    await metrics_of(9, 2)
    again = await metrics_of(3, 2)
    # A generator that the script has not seeded must not become one that the coordinator can predict.
    assert again.pop("not") != third.pop("not")
    assert again == third


async def test_state_keeps_its_named_tuples_and_counters(hosted):
    """An optax state is made of the first, and MultiStepLR has the second."""
    write_script(
        hosted.folder,
        """
        from collections import Counter, namedtuple
        Moments = namedtuple("Moments", "mean steps")
        first = {"optimizer": (Moments(np.ones(2), Counter([3, 3])),)}
        site = fedkeel.connect()
        for task in site.tasks():
            [moments] = (task.state or first)["optimizer"]
            metrics = {"mean": moments.mean.sum(), "steps": sum(moments.steps.elements())}
            site.finish(Result(model=task.model, metrics=metrics, state=first))
        """,
    )
    await hosted.train(MODEL)
    report, _ = await hosted.train(MODEL, 2, state_round=1)
    assert report.metrics == {"mean": 2, "steps": 6}, report


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of mappings")
async def test_the_message_with_the_saved_state_is_freed_before_the_task(hosted):
    write_script(
        hosted.folder,
        """
        import psutil
        class Large:
            def state_dict(self): return {"a": np.ones(2**20)}
            def load_state_dict(self, state): pass
        site = fedkeel.connect()
        for task in site.tasks(keep=[Large()]):
            shared = sum(part.size for part in psutil.Process().memory_maps() if "memfd" in part.path)
            site.finish(Result(model=task.model, metrics={"bytes": shared}))
        """,
    )
    await hosted.train(MODEL)
    report, _ = await hosted.train(MODEL, 2, state_round=1)
    assert 0 < report.metrics["bytes"] < 2**20


def test_a_run_gives_the_script_its_arguments_its_site_and_time_after_the_loop(project):
    write_script(
        project.folder,
        """
        import json
        from fedkeel import metrics
        site = fedkeel.connect(lambda: {"body": {"w": np.zeros(2)}, "heads": [np.zeros(1)]})
        for task in site.tasks():
            task.model["body"]["w"] += site.config["step"]
            task.model["heads"][0] += site.index
            site.finish(Result(model=task.model, weight=1 + site.index, metrics={"rows": metrics.total(5)}))
        print("to the log", file=sys.stderr)
        # This is longer than a Learner has for closing.
        time.sleep(6)
        pathlib.Path(f"{site.name}.json").write_text(json.dumps([__name__, *sys.argv]))
        """,
    )
    words = ["train.py", "$(FEDKEEL_SITE).csv", "a b; $HOME"]
    learner = {"command": ["python", *words], "localTensors": ["heads/*"]}
    project.write(None, {"step": 2}, learner, sites=[{"name": "s", "replicas": 2}])
    assert "s-1 | to the log" in project.run(0, "--logs", "--workers=1")
    assert_identical(project.model(), {"body/w": np.full(2, 4.0)})
    assert project.history()[-1]["evaluate"] == {"rows": 10}
    assert project.history()[1]["software"][0]["code"].startswith("sha256:")
    said = json.loads((project.folder / "s-1.json").read_text())
    assert said == ["__main__", "train.py", "s-1.csv", "a b; $HOME"]


def test_a_script_answers_a_custom_workflow(project):
    write_script(
        project.folder,
        """
        site = fedkeel.connect()
        for task in site.tasks():
            site.finish(Result(sums={task.kind: task.question["x"] * 2}))
        """,
    )
    (project.folder / "ask.py").write_text(
        "from fedkeel import Ask, Finish\n"
        "def ask(round): return Finish(round.totals) if round.number else Ask({'x': 3})"
    )
    project.write(
        None, learner=ONCE, rounds=None, workflow={"type": "Custom", "entrypoint": "ask:ask"}
    ).play()
    assert json.loads((project.output / "result.json").read_text()) == {"answer": 12}


@pytest.mark.parametrize(
    ("initial", "settings", "message"),
    [
        ("", {}, "pass initial_model to fedkeel.connect"),
        ("{'w': np.zeros(1)}", {"statistics": {}}, "a script has no table"),
        ("{os.environ['FEDKEEL_SITE']: np.zeros(1)}", {}, "only the federation's model has the tensor 'a'"),
    ],
)
def test_a_script_that_does_not_fit_the_run_is_told(project, initial, settings, message):
    code = (
        f"site = fedkeel.connect({initial})\nfor task in site.tasks(): site.finish(Result(model=task.model))"
    )
    write_script(project.folder, code)
    assert message in project.write(None, learner=ONCE, participation={"minResults": 2}, **settings).play(
        "Failed"
    )


def test_a_script_that_is_started_by_hand_says_how_to_run_it(tmp_path):
    write_script(tmp_path, "fedkeel.connect()")
    done = subprocess.run(
        [sys.executable, "train.py", "--lr=1"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert 'command: ["python", "train.py", "--lr=1"]' in done.stderr
    assert "Traceback" not in done.stderr


def test_only_references_to_known_variables_are_expanded():
    words = ["$(FEDKEEL_SITE_INDEX)/$(FEDKEEL_SITE_COUNT)", "$(UNKNOWN)", "$$(FEDKEEL_SITE)", "$$"]
    assert Command(words, site="a", index=1, count=2).arguments == [
        "1/2",
        "$(UNKNOWN)",
        "$(FEDKEEL_SITE)",
        "$$",
    ]
