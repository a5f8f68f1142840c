"""What spares a round its calls and round trips, and that none of it weakens a check."""

import asyncio
import errno
from pathlib import Path
from unittest.mock import AsyncMock

import numpy as np
import pytest

from fedkeel.aggregator.driver import Driver
from fedkeel.aggregator.storage_wait import StorageWait
from fedkeel.protocol.tasks import Kind, Outcome, Report, Verdict
from fedkeel.rounds.events import DeadlinePassed
from fedkeel.rounds.selection import Roles, reserves, select_sites
from fedkeel.spec.members import members
from fedkeel.storage.results import ResultFolder
from fedkeel.transport import chunks, messages
from fedkeel.transport.channels import CallFailed, Rejected
from fedkeel.transport.chunks import CHUNK_BYTES
from fedkeel.transport.heartbeat import Heartbeat
from fedkeel.transport.messages import Assignment
from tests.builders import federation

MODEL = {"w": np.zeros(4, np.float32)}


async def next_assignment(site):
    while not (isinstance(directive := await anext(site.directives), Assignment) and directive.orders):
        pass
    return directive


@pytest.mark.parametrize(
    ("size", "download", "knows_push", "is_pushed"),
    [
        (4, "Lossless", True, True),
        (CHUNK_BYTES, "Lossless", True, False),
        (4, "Float16", True, False),
        (4, "Lossless", False, False),
    ],
)
async def test_a_small_lossless_model_comes_once_with_the_assignment(
    stage, monkeypatch, size, download, knows_push, is_pushed
):
    await stage.start({"w": np.zeros(size, np.float32)}, compression={"download": {"codec": download}})
    await stage.a.evaluate(0)
    if not knows_push:
        monkeypatch.setattr(messages, "FEATURES", [f for f in messages.FEATURES if f != messages.PUSH])
    b = stage.site("b")
    first = await next_assignment(b)
    await b.client.submit(Report(first.orders[-1], Outcome.EXCEPTION))
    assert (bool(first.model), bool((await next_assignment(b)).model)) == (is_pushed, False)


async def test_a_site_that_takes_pushed_models_has_to_beat(stage, monkeypatch):
    """Its Join would otherwise bring it models after its certificate has expired."""
    await stage.start()
    monkeypatch.setattr(messages, "FEATURES", [messages.PUSH])
    monkeypatch.setattr(messages, "SILENCE_SECONDS", 0.1)
    monkeypatch.setattr(Heartbeat, "_keep_beating", AsyncMock())
    with pytest.raises(CallFailed, match="nothing was heard from a"):
        async for _ in stage.site("a").directives:
            pass


async def test_a_call_that_stays_open_is_checked_again_for_each_report(stage):
    await stage.start(MODEL)
    order = await stage.a.order(Kind.TRAIN, 1)
    assert (await stage.a.evaluate(0)).stays_open
    await stage.site("a").order(Kind.TRAIN, 1)
    before = (await stage.scrape())["fedkeel_transfer_bytes_total", "up", "test"]
    with pytest.raises(Rejected, match="a newer copy of a has joined"):
        await stage.a.send(order, MODEL)
    assert (await stage.scrape())["fedkeel_transfer_bytes_total", "up", "test"] == before


async def test_a_learner_with_no_evaluate_is_not_asked_again_until_its_site_rejoins(stage):
    await stage.start(MODEL, sites="a", rounds=3)
    await stage.a.client.submit(
        Report(await stage.a.order(Kind.EVALUATE, 0), Outcome.UNSUPPORTED, lacks_method=True)
    )
    await stage.a.train(1, MODEL)
    order = await stage.a.order(Kind.TRAIN, 2)
    assert (await stage.scrape())["fedkeel_tasks_total", "test", "unsupported", "evaluate"] == 1
    mended = stage.site("a")
    await mended.send(await mended.order(order.kind, 2), MODEL)
    await mended.evaluate(2, loss=5)
    await mended.train(3, MODEL)
    status = await stage.status_when(lambda status: status.round == 3)
    assert status.metrics.evaluate == {"loss": 5}


@pytest.mark.parametrize(("replicas", "is_unasked"), [(10, True), (1000, False)])
async def test_with_many_sites_even_a_small_model_waits_for_its_place(
    stage, monkeypatch, replicas, is_unasked
):
    sizes, parse = [], chunks.parse
    model = {"w": np.zeros(CHUNK_BYTES // 8, np.float32)}
    await stage.start(model, sites=["a", {"name": "b", "replicas": replicas}])
    await stage.a.evaluate(0)
    assignment = await next_assignment(site := stage.site("b-0"))
    monkeypatch.setattr(chunks, "parse", lambda content: sizes.append(len(content)) or parse(content))
    assert (await site.send(assignment.orders[-1], model)).verdict is Verdict.COUNTED
    assert (bool(assignment.model), len(sizes) == 1) == (is_unasked, is_unasked)


async def test_a_reserve_that_joins_past_the_deadline_is_told_at_once(stage, monkeypatch):
    overdue = asyncio.Event()

    def pass_once(driver, seconds):
        """No later deadline comes to wake the site."""
        if driver.machine.progress:
            driver.send(DeadlinePassed())
            overdue.set()

    monkeypatch.setattr(Driver, "_on_deadline", pass_once)
    participation = {"sampleFraction": 0.3, "deadlineSeconds": 0.05}
    await stage.start(MODEL, sites="abc", participation=participation)
    await overdue.wait()
    await stage.a.client.close()
    status = await stage.status_when(lambda status: not status.collaborators.connected)
    spec = federation(sites="abc", participation=participation).spec
    drawn = select_sites(spec, Roles.of(members(spec)), 1)
    pool = reserves(spec, {"b", "c"} - drawn, 1, Kind.TRAIN, order_for=None)
    late = stage.site(min(pool.sites, key=pool.rank))
    await late.evaluate(0)
    assert (status.round, (await late.train(1, MODEL)).verdict) == (0, Verdict.COUNTED)


async def test_what_is_kept_only_to_save_time_gives_way_on_a_full_disk(stage, monkeypatch):
    update, lacks = ResultFolder.update, []

    def update_if_there_is_room(results, record):
        scratch = [
            link for link in Path("/proc/self/fd").iterdir() if f"{stage.folder}/#" in str(link.resolve())
        ]
        # The newest model lies in a scratch file, and so may the one before it.
        if len(scratch) > 2 or len(list(stage.folder.glob("store/models/*"))) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        update(results, record)

    monkeypatch.setattr(ResultFolder, "update", update_if_there_is_room)
    monkeypatch.setattr(StorageWait, "_begin", lambda _, key, lack: lacks.append(lack))
    await stage.start(MODEL, staging_bytes=0, sites="a", rounds=3)
    for round in (1, 2, 3):
        await stage.a.evaluate(round - 1)
        await stage.a.train(round, MODEL)
    await stage.model_after(3)
    assert lacks == []
