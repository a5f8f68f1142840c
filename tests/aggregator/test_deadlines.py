import numpy as np

from fedkeel.protocol.tasks import Kind, Verdict
from tests.builders import assert_identical

SOON = {"deadlineSeconds": 0.05}


def filled(value):
    return {"w": np.full(4, value, np.float32)}


async def test_a_late_update_is_dropped_and_counted_once(stage):
    await stage.start(filled(0), participation=SOON)
    slow = stage.site("b")
    order = await slow.order(Kind.TRAIN, 1)
    await stage.a.evaluate(0)
    await stage.a.train(1, filled(1))
    assert_identical(await stage.model_after(1), filled(1))
    assert (await slow.send(order, filled(100))).verdict is Verdict.LATE
    assert (await stage.scrape())["fedkeel_updates_total", "test", "late"] == 1
    await slow.evaluate(1)
    await slow.train(2, filled(2))
    assert_identical(await stage.model_after(2), filled(2))


async def test_status_says_why_a_round_is_open_past_its_deadline(stage):
    await stage.start(filled(0), sites="abc", participation=SOON | {"minResults": 2})
    await stage.a.evaluate(0)
    await stage.a.train(1, filled(1))
    status = await stage.status_when(lambda status: "deadline" in status.message)
    assert status.message == (
        "Round 1 of 2: waiting for b, c to connect; the deadline has passed, and it takes 1 more to close"
    )


async def test_a_first_site_that_never_comes_does_not_hold_up_model_0(stage):
    await stage.start(participation=SOON)
    site = stage.site("b")
    await site.send(await site.order(Kind.INITIALIZE, 0), filled(7))
    await site.order(Kind.TRAIN, 1)
    assert_identical(stage.last_model(), filled(7))
