"""A site with no task costs the aggregator no message, no bytes and no beat."""

import asyncio
import json

import numpy as np
import pytest

from fedkeel.aggregator.roster import Roster
from fedkeel.aggregator.rpc.calls import claims
from fedkeel.aggregator.rpc.joins import Joins
from fedkeel.aggregator.site_health import SiteHealth
from fedkeel.aggregator.status import describe_sites
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report
from fedkeel.transport import messages
from fedkeel.transport.channels import Rejected
from fedkeel.transport.heartbeat import Heartbeat
from fedkeel.transport.site_client import SiteClient
from tests.stage import PlayedSite

MODEL = {"w": np.zeros(10_000, np.float32)}
SITES = "abcdefgh"


async def play(site):
    """Act as a learner that has no `evaluate`. Return the rounds of the assignments that came."""
    rounds = []
    async for directive in site.directives:
        if not isinstance(directive, messages.Assignment):
            continue
        rounds.append(max((order.round for order in directive.orders), default=None))
        for order in directive.orders:
            if order.kind is Kind.EVALUATE:
                await site.client.submit(Report(order, Outcome.UNSUPPORTED, lacks_method=True))
            else:
                await site.send(order, MODEL if order.kind.uploads else None)
    return rounds


async def test_after_the_first_round_only_the_drawn_sites_hear_of_a_round(stage):
    await stage.start(sites=SITES, rounds=5, participation={"sampleFraction": 0.25})
    heard = await asyncio.gather(*(play(stage.site(name)) for name in SITES))
    history = [json.loads(line) for line in (stage.folder / "history.jsonl").read_text().splitlines()]
    for name, rounds in zip(SITES, heard, strict=True):
        drawn_in = [line["round"] for line in history[2:] if name in line["sites"]]
        assert [round for round in rounds if round not in (0, 1)] == drawn_in
    for line in history[1:5]:
        assert len(line["sites"]) == 2
        assert line["bytesDown"] == pytest.approx(2 * MODEL["w"].nbytes, rel=0.01)


async def test_one_site_beats_for_its_process_unless_another_has_news(stage, monkeypatch):
    beats = asyncio.Queue()
    beat = Joins.beat

    async def noted(joins, request, context):
        beats.put_nowait((claims(context)[0], request.is_building))
        return await beat(joins, request, context)

    monkeypatch.setattr(Joins, "beat", noted)
    monkeypatch.setattr(messages, "BEAT_SECONDS", 0.05)
    await stage.start(sites=SITES)
    heartbeat = Heartbeat()
    building = set()
    sites = []
    for name in SITES:
        client = SiteClient(
            stage.address, stage.keys(name), name, None, lambda n=name: n in building, heartbeat
        )
        stage.stack.push_async_callback(client.close)
        sites.append(PlayedSite(name, client))
        await anext(sites[-1].directives)
    assert {await beats.get() for _ in SITES} == {("a", False)}
    building.add("e")
    await stage.status_when(lambda status: "the learner of e is still being built" in status.message)
    building.clear()
    await stage.status_when(lambda status: "still being built" not in status.message)
    for site in sites:
        await site.directives.aclose()


async def test_a_site_makes_way_for_the_next_once_its_join_is_answered_or_has_failed(stage):
    await stage.start(sites="ab")
    heartbeat = Heartbeat()
    heartbeat.join_slots = asyncio.Semaphore(1)
    clients = [SiteClient(stage.address, stage.keys(name), name, heartbeat=heartbeat) for name in "xab"]
    stranger, *joins = [client.join() for client in clients]
    for client in clients:
        stage.stack.push_async_callback(client.close)
    with pytest.raises(Rejected):
        await anext(stranger)
    for join in joins:
        assert isinstance(await anext(join), messages.Welcome)
    for join in joins:
        await join.aclose()


async def test_a_call_from_one_site_keeps_only_the_sites_of_its_process_connected():
    roster = Roster()
    with (
        roster.session("a", "one") as caller,
        roster.session("b", "one") as neighbour,
        roster.session("c", "other") as stranger,
    ):
        for session in (caller, neighbour, stranger):
            session.process.heard_at -= 1000
        roster.heard_from("a")
        assert not await stranger.until(stranger.wake, silence_seconds=500)
        asyncio.get_running_loop().call_soon(neighbour.wake.set)
        assert await neighbour.until(neighbour.wake, silence_seconds=500)


def test_status_lists_the_failing_the_absent_and_the_busy_among_thousands():
    sites = [f"s{number:04}" for number in range(5000)]
    order = Order(Kind.TRAIN, 1)
    health = SiteHealth()
    health.record("s4000", Report(order, Outcome.EXCEPTION))
    collaborators, _ = describe_sites(sites, {"s2000": order}, set(sites) - {"s3000"}, health, {}, {})
    assert [site.name for site in collaborators.sites] == [*sites[:17], "s2000", "s3000", "s4000"]


async def test_a_site_that_is_alone_is_not_kept_alive_by_another_of_its_instance():
    roster = Roster()
    with roster.session("a", "one") as caller, roster.session("outside", "one", is_alone=True) as outsider:
        assert outsider.process is not caller.process
