"""The learner's real child process, given learners written as users write them."""

import asyncio
import textwrap

import numpy as np
import pytest

from fedkeel.collaborator.process.host import LearnerHost, abort_grace
from fedkeel.collaborator.process.ipc import Build, LearnerSource, Run
from fedkeel.collaborator.state import SiteState, StateLost
from fedkeel.protocol.tasks import Kind, Order, Outcome
from fedkeel.spec.site_settings import SiteSettings
from tests.builders import layout_of, wait_until

LAYOUT = layout_of({"w": np.zeros(2, np.float32), "n": np.array(0)})
MODULE = """
import os, time, pathlib
import numpy as np
from fedkeel import Learner, Result

class Mine(Learner):
    def __init__(self, site):
        with open("builds", "a") as file: file.write("x")
        while os.path.exists("slow"): time.sleep(0.01)
    def initial_model(self): return {{}}
    def train(self, model, task):
{}
"""


@pytest.fixture
async def host():
    host = LearnerHost("a")
    yield host
    await host.close()


@pytest.fixture
def train(host, tmp_path):
    async def train(body, round=1, entrypoint="mine:Mine", kind=Kind.TRAIN, settings=None, **fields):
        (tmp_path / "mine.py").write_text(MODULE.format(textwrap.indent(body, " " * 8)))
        source = LearnerSource(
            site="a", entrypoint=entrypoint, code=tmp_path, state_dir=tmp_path, cache_dir=tmp_path
        )
        build = Build(
            source=source,
            index=0,
            count=1,
            seed=0,
            config={},
            settings=SiteSettings.model_validate(settings or {}),
        )
        return (await host.run(build, Run("a", Order(kind, round, **fields), LAYOUT.text))).report

    return train


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", "train returned None; return a fedkeel.Result"),
        ("return model", "train returned a dict; return a fedkeel.Result"),
        ("return Result()", "Result.model is a NoneType; return a dict of name -> array"),
        ("return Result(model={'w': model['w']})", "tensor 'n' is missing"),
        ("return Result(model={**model, 'v': model['w']})", "tensor 'v' is not in the model"),
        (
            "import torch\nreturn Result(model={**model, 'w': torch.eye(2).to_sparse()})",
            "'w' has no numpy form",
        ),
        (
            "return Result(model={**model, 'w': [1, 2]})",
            "tensor 'w' is a list; return an array of numpy, torch or JAX",
        ),
        (
            "return Result(model={**model, 'w': np.zeros(1)})",
            "tensor 'w' has shape (1,), but the model's has (2,)",
        ),
        ("return Result(model={**model, 'n': np.array(0.5)})", "convert it to the model's int64"),
        ("return Result(model=model, weight=-1)", "the weight is -1.0"),
        ("return Result(model=model, weight='9')", "the weight is '9'; return a single number"),
        ("return Result(model=model, state={'a': [{1, 2}]})", "state['a'][0] is a set"),
        ("return Result(model=model, state=np.zeros(3))", "Result.state is a ndarray; return a dict"),
        ("raise NotImplementedError", "NotImplementedError"),
        ("raise ValueError('bad \\udcff name')", "ValueError: bad ? name"),
    ],
)
def test_a_bad_result_fails_with_the_cause_and_the_fix(project, body, message):
    model = "return {'w': np.zeros(2, np.float32), 'n': np.array(0)}"
    code = MODULE.format(textwrap.indent(body, " " * 8)).replace("return {}", model)
    (project.folder / "mine.py").write_text(code)
    assert message in project.write("mine:Mine", learner={"maxAttempts": 1}, sites="a").play("Failed")


async def test_a_process_that_exits_fails_its_task(train):
    report = await train("os._exit(7)")
    assert report.outcome.failed
    assert "the learner's process exited with code 7" in report.message


@pytest.mark.parametrize(
    ("entrypoint", "message"),
    [
        ("mien:Mine", "there is no module 'mien'"),
        ("mine:build", "mine.py has no function or class 'build'"),
        ("builtins:repr", "builtins:repr returned a str; return a fedkeel.Learner"),
    ],
)
async def test_a_bad_entrypoint_is_explained(train, entrypoint, message):
    assert message in (await train("pass", entrypoint=entrypoint)).message


async def test_the_learner_works_in_its_codes_folder_even_if_that_is_importable_already(
    train, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert (await train("raise OSError(os.getcwd())")).message == f"OSError: {tmp_path}"


async def test_a_metric_that_is_no_number_is_left_out_and_the_update_counts(train):
    metrics = "{'auc': None, 'note': '0.5', 'per_class': np.ones(3), 'loss': np.array(2.0)}"
    report = await train(f"return Result(model=model, metrics={metrics})")
    assert (report.outcome, report.metrics) == (Outcome.OK, {"loss": 2})
    assert report.message == "metrics left out for not being single numbers: auc, note, per_class"


async def test_a_learner_sees_no_arguments(train):
    report = await train("import sys\nreturn Result(model=model, metrics={'count': len(sys.argv)})")
    assert report.metrics == {"count": 1}


async def test_a_learner_need_not_evaluate(train):
    assert (await train("pass", kind=Kind.EVALUATE)).outcome is Outcome.UNSUPPORTED


async def test_widened_floats_are_rounded_and_the_received_model_is_the_learners_own(train, host):
    body = "model['n'] += 1\nreturn Result(model={**model, 'w': np.array([0.1, 0.2])})"
    for _ in range(2):
        report = await train(body, settings={"compression": {"download": {"codec": "Float16"}}})
        assert report.outcome is Outcome.OK
    sent = LAYOUT.sections["model"].views(host.outboxes["a"].view(LAYOUT.nbytes))
    assert (sent["w"].tolist(), sent["n"]) == (np.float32([0.1, 0.2]).tolist(), 1)


async def test_a_model_that_the_learner_keeps_outlasts_the_buffer_that_it_came_in(train):
    body = """
self.first = getattr(self, "first", model)
return Result(model={**model, "n": model["n"] + 1}, metrics={"first": self.first["n"], "now": model["n"]})
"""
    assert [(await train(body)).metrics for _ in range(2)] == [{"first": 0, "now": 0}, {"first": 0, "now": 1}]


@pytest.mark.parametrize(("condition", "survives"), [("not task.aborted", True), ("True", False)])
async def test_an_aborted_task_returns_or_its_process_is_replaced(train, tmp_path, condition, survives):
    body = f"""
pathlib.Path(f"pid-{{task.round}}").write_text(str(os.getpid()))
while task.round == 1 and {condition}: time.sleep(0.01)
return Result(model=model, weight=task.round)"""
    stuck = asyncio.create_task(train(body))
    await asyncio.to_thread(wait_until, (tmp_path / "pid-1").exists)
    stuck.cancel()
    await asyncio.wait([stuck])
    assert (await train(body, round=2)).weight == 2
    assert ((tmp_path / "pid-1").read_text() == (tmp_path / "pid-2").read_text()) is survives


def test_a_task_that_is_nearly_done_may_run_out_rather_than_cost_a_new_process():
    assert [abort_grace(seconds_left, build_seconds=10) for seconds_left in (-1, 12, 600)] == [3, 15, 3]


async def test_an_abort_spares_a_learner_that_is_still_being_built(train, tmp_path):
    (tmp_path / "slow").touch()
    early = asyncio.create_task(train("return Result(model=model)"))
    await asyncio.to_thread(wait_until, (tmp_path / "builds").exists)
    early.cancel()
    await asyncio.wait([early])
    (tmp_path / "slow").unlink()
    assert (await train("return Result(model=model)")).outcome is Outcome.OK
    assert (tmp_path / "builds").read_text() == "x"


async def test_residuals_carry_the_learners_state_along_and_their_loss_is_reported(train, tmp_path):
    body = """
seen, task.state["kept"] = task.state.get("kept", 0), -1
state = {"kept": 7} if task.round == 1 else None
model["w"] += [4, 1]
return Result(model=model, state=state, weight=task.round != 3, metrics={"seen": seen})"""
    stc = {"compression": {"upload": {"codec": "STC", "keep": 0.5}}}
    reports = [await train(body, r, settings=stc, state_round=r - 1) for r in (1, 2, 3)]
    assert [(r.metrics["seen"], r.saved_state) for r in reports] == [(0, True), (7, True), (7, True)]
    assert [SiteState(tmp_path).load("residuals", r)["w"].tolist() for r in (2, 3)] == [[0, 2], [0, 2]]
    (tmp_path / "residuals/00000003.safetensors").unlink()
    assert "StateLost" in (await train(body, 4, settings=stc, state_round=3)).message


def test_state_keeps_its_types(tmp_path):
    state = {
        "plain": [1, 2.5, None, True, "é"],
        "adam": {0: (np.eye(2, dtype=np.float16), np.int8(3))},
        "e": {},
    }
    SiteState(tmp_path).save("rounds", 1, state, 0)
    assert repr(SiteState(tmp_path).load("rounds", 1)) == repr(state)


def test_state_stays_until_later_rounds_are_committed_and_its_loss_is_reported(tmp_path):
    state = SiteState(tmp_path)
    for round, committed in ((1, 0), (2, 1), (3, 2), (4, 3), (5, 3)):
        state.save("rounds", round, {"round": round}, committed)
    assert [state.load("rounds", round)["round"] for round in (2, 3, 5)] == [2, 3, 5]
    with pytest.raises(StateLost, match="saved in round 1"):
        state.load("rounds", 1)
