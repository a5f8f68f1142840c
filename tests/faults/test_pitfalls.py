"""Faults that users of other systems have met, where no other suite runs them from end to end."""

import gc
import json
import math
import shutil
import tracemalloc

import numpy as np
import psutil
import pytest
from safetensors import safe_open

from fedkeel.protocol.tasks import Kind
from tests.aggregation.playing import Rounds
from tests.builders import ROOT, assert_identical
from tests.faults.rig import until
from tests.learners import Awkward


@pytest.mark.parametrize("name", ["Adam", "Yogi"])
async def test_a_variance_stays_positive_under_a_server_optimizer_that_overshoots(stage, name):
    def model(value, count):
        return {"w": np.float32([value]), "mask": np.float32([value]), "count": np.array(count)}

    optimizer = {"name": name, "learningRate": 10}
    rounds = await Rounds(stage).start(model(1, 0), 2, aggregation={"optimizer": optimizer})
    found = await rounds.play([model(0.25, 3), model(0.75, 6)])
    assert found["w"] < 0
    assert_identical(
        {n: found[n] for n in ("mask", "count")}, {"mask": np.float32([0.5]), "count": np.array(4)}
    )


def test_views_tied_weights_and_odd_names_come_back_right_through_a_codec(project):
    float16 = {"codec": "Float16"}
    project.write("learners:Awkward", compression={"upload": float16, "download": float16}).play()
    assert_identical(project.model(), {n: t + 2 for n, t in Awkward.initial_model(None).items()})


async def test_a_weight_or_metric_that_is_not_finite_reaches_neither_the_model_nor_the_json(stage):
    await stage.start({"w": np.zeros(1)}, learner={"maxAttempts": 1}, rounds=1)
    a, b = stage.a, stage.site("b")
    for site in (a, b):
        await site.evaluate(0, loss=math.inf)
    await a.train(1, {"w": np.full(1, 9.0)}, weight=math.nan)
    await b.train(1, {"w": np.ones(1)}, loss=math.nan, accuracy=1)
    for site in (a, b):
        await site.evaluate(1)
    status = await stage.status_when(lambda status: status.phase == "Succeeded")
    assert "the weight is nan" in status.collaborators.sites[0].problem
    assert_identical(stage.last_model(), {"w": np.ones(1)})
    lines = (stage.folder / "history.jsonl").read_text().splitlines()
    assert [json.loads(line, parse_constant=pytest.fail)["train"] for line in lines] == [{}, {"accuracy": 1}]


def test_clipping_an_update_that_equals_the_model_divides_by_no_zero(project):
    shutil.copy(ROOT / "examples/clipping/clipping.py", project.folder)
    project.write(
        config={"step": 0}, aggregation={"method": "Custom", "entrypoint": "clipping:clipped_mean"}
    ).play()
    assert (project.model()["w"].tolist(), [line.get("note") for line in project.history()]) == (
        [0] * 3,
        [None] * 3,
    )


async def test_nothing_but_the_history_piles_up_over_hundreds_of_rounds(stage):
    model, yogi = {"w": np.zeros(5000)}, {"optimizer": {"name": "Yogi"}}
    await stage.start(model, 0, sites="a", rounds=999, aggregation=yogi)
    stage.stack.callback(tracemalloc.stop)
    held = []
    for round in range(1, 251):
        await stage.a.evaluate(round - 1, loss=-round)
        await stage.a.train(round, {"w": model["w"] + round})
        if round == 30:
            tracemalloc.start()
        if round in (50, 250):
            await stage.a.order(Kind.TRAIN, round + 1)
            # Old models are deleted after the next round has been announced.
            await until(lambda: len(list(stage.folder.glob("store/models/*"))) <= 5)
            gc.collect()
            files = [path for path in stage.folder.rglob("*") if path.parent.name != "commits"]
            # pathlib interns the names of files, and Python's table of those is one block, which may grow.
            blocks = sorted(trace.size for trace in tracemalloc.take_snapshot().traces)
            held.append((len(files), psutil.Process().num_fds(), sum(blocks[:-1])))
    assert (np.subtract(held[1], held[0]) <= (0, 0, 25 * model["w"].nbytes)).all(), held


def test_a_model_over_2_gb_in_one_tensor_travels_and_is_saved(request, project):
    if not request.config.getoption("--heavy"):
        pytest.skip("needs 20 GB of memory: pass --heavy")
    project.write("learners:Huge", {"bytes": 2_500_000_000}, sites="a", rounds=1).run()
    print(f"The round took {project.history()[1]['seconds']:.0f} s")
    with safe_open(project.output / "last.safetensors", "np") as file:
        big, after = file.get_tensor("big"), file.get_tensor("after")
    assert (big.nbytes, big[:-1].min(), big[:-1].max(), big[-1]) == (2_500_000_000, 1, 1, 2)
    assert after.tolist() == [1, 1, 2]
    shutil.rmtree(project.output)
