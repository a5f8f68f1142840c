"""What a run says where its result may not be what the user expects."""

import numpy as np

from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.transport import messages
from fedkeel.transport.site_client import SiteClient
from tests.builders import assert_identical

MODEL = {"w": np.zeros(2, np.float32), "mask": np.ones(2, np.float32), "steps": np.array(0)}


async def warnings_of(stage):
    return "\n".join((await stage.status_when(lambda status: status.phase == "Running")).warnings)


async def test_frozen_buffers_are_named_under_privacy(stage):
    await stage.start(MODEL, privacy={"mode": "Central", "clipNorm": 1, "noiseMultiplier": 1})
    assert "stay frozen as in model 0: mask, steps. " in await warnings_of(stage)


async def test_an_ordinary_run_has_no_warning(stage):
    await stage.start(MODEL, evaluation={"best": {"metric": "val_err"}})
    assert await warnings_of(stage) == ""


async def test_an_assumed_goal_is_told(stage):
    await stage.start(MODEL, evaluation={"best": {"metric": "days"}})
    assert "so higher is assumed (Maximize); set spec.evaluation.best.goal" in await warnings_of(stage)


async def test_a_notice_is_told_once_however_many_sites_give_it(stage):
    await stage.start(MODEL)
    for site in (stage.a, stage.site("b")):
        order = await site.order(Kind.EVALUATE, 0)
        await site.client.submit(Report(order, Outcome.OK, 1, notices=("mind\x1b the gap",)))
    assert await warnings_of(stage) == "a: mind? the gap"


async def test_the_site_whose_learner_is_being_built_is_named(stage, monkeypatch):
    monkeypatch.setattr(messages, "BEAT_SECONDS", 0.01)
    await stage.start()
    await stage.site("a").order(Kind.INITIALIZE, 0)
    client = SiteClient(stage.address, stage.keys("b"), "b", is_building=lambda: True)
    stage.stack.push_async_callback(client.close)
    await anext(directives := client.join())
    await stage.status_when(lambda status: "the learner of b is still being built" in status.message)
    await directives.aclose()


async def test_too_few_updates_with_a_weight_leave_the_model_as_it_was(stage):
    await stage.start(MODEL, sites="abc", rounds=3, participation={"minResults": 2})
    sites = [stage.a, stage.site("b"), stage.site("c")]
    for round, weights in enumerate([(4, 0, 0), (1, 0, 1)], 1):
        for site, weight in zip(sites, weights, strict=True):
            await site.evaluate(round - 1)
            await site.train(round, MODEL | {"w": MODEL["w"] + round}, weight=weight)
        assert_identical(await stage.model_after(round), MODEL | {"w": MODEL["w"] + 2 * (round - 1)})
    assert "minResults is 2, and only 1 of the updates" in (stage.folder / "history.jsonl").read_text()
