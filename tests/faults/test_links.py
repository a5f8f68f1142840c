"""Slow, broken and silent links, between real gRPC ends."""

import asyncio
import logging
import re
import tracemalloc
import weakref
from unittest.mock import Mock

import grpc
import numpy as np
import pytest
import zstandard

from fedkeel.aggregator import links
from fedkeel.codec.deltas import send_delta
from fedkeel.codec.tensor_codec import TensorCodec
from fedkeel.collaborator.inbox import Inbox
from fedkeel.limits import MAX_CONNECTIONS_PER_SITE
from fedkeel.protocol.tasks import Kind, Outcome, Report, Verdict
from fedkeel.tensors.bundle import Bundle
from fedkeel.tensors.key import trained_key
from fedkeel.tensors.layout import Layout, Section
from fedkeel.tensors.shared_buffer import SharedBuffer
from fedkeel.tensors.staging import Staging
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport import messages, site_transfers
from fedkeel.transport.channels import CallFailed, open_channel
from fedkeel.transport.chunks import CHUNK_BYTES, Parcel, parse
from fedkeel.transport.incoming import Garbled, Incoming
from fedkeel.transport.site_client import SiteClient
from fedkeel.transport.site_transfers import Outgoing
from tests.builders import assert_identical
from tests.codec.samples import codec
from tests.faults.proxy import Proxy
from tests.faults.rig import until
from tests.faults.test_bad_sites import MODEL, assert_round_is_bs_alone, chunk, header, round_one, submit
from tests.stage import PlayedSite

SERVICE = "/fedkeel.v1.Aggregator"
RANDOM = np.random.default_rng(0)
TUNED = {
    "frozen": RANDOM.standard_normal(2 * CHUNK_BYTES, np.float32),
    "odd": np.ones(3, np.float16),
    "w": RANDOM.standard_normal(CHUNK_BYTES // 2, np.float32),
}
TUNED_BYTES = sum(tensor.nbytes for tensor in TUNED.values())


def stepped(model):
    return model | {"w": model["w"] * np.float32(1 + 1e-5)}


class Site(PlayedSite):
    """A played site behind a proxy, with a real inbox. It repeats a call that fails."""

    @classmethod
    async def behind_proxy(cls, stage, name, **options):
        proxy = await stage.stack.enter_async_context(Proxy(stage.server.port, **options))
        site = cls(name, SiteClient(f"127.0.0.1:{proxy.port}", stage.keys(name), name))
        site.proxy = proxy
        site.failures = []
        site.buffer = SharedBuffer.create()
        site.inbox = Inbox(site.client, site.buffer)
        stage.stack.callback(site.buffer.close)
        stage.stack.push_async_callback(site.client.close)
        return site

    async def fetch(self, order):
        layout = await self._retry(lambda: self.inbox.fetch(order.input, TensorCodec()))
        return Bundle(layout, self.buffer.view(layout.nbytes))[Section.MODEL]

    async def upload(self, order, model):
        outgoing = Outgoing(Parcel.of(self.encode(order, model)), self.inbox.content_of(order.input))
        return await self._retry(lambda: self.client.submit(Report(order, Outcome.OK, 1), outgoing))

    async def _retry(self, call):
        while True:
            try:
                return await call()
            except CallFailed as error:
                self.failures.append(str(error))
                await self.client.wait_until_connected(1)


@pytest.fixture
def slow_links(monkeypatch):
    """Every link counts as slow from the start."""
    monkeypatch.setattr(links.Meter, "is_slow", True)


@pytest.mark.parametrize(("cut_bytes", "max_overhead"), [(4e6, 1.6), (4e5, 2)])
async def test_a_model_that_outlasts_every_connection_arrives(stage, caplog, cut_bytes, max_overhead):
    """The first break may lose all that its connection carried, and the later ones lose little."""
    caplog.set_level(logging.INFO)
    await stage.start(TUNED, sites="a")
    await stage.a.evaluate(0)
    order = await stage.a.order(Kind.TRAIN, 1)
    site = await Site.behind_proxy(stage, "a", cuts=[("down", cut_bytes)] * 999)
    assert_identical(await site.fetch(order), TUNED)
    site.inbox.forget()
    site.proxy.cuts = [("up", cut_bytes)] * 999
    assert (await site.upload(order, stepped(TUNED))).verdict is Verdict.COUNTED
    assert_identical(await stage.model_after(1), stepped(TUNED))
    assert max(site.proxy.passed_bytes.values()) < max_overhead * TUNED_BYTES
    assert "a: Resuming the download at" in caplog.text
    assert "a: Resuming the upload at" in caplog.text


async def test_a_transfer_gets_through_connections_that_are_shorter_than_its_first_chunk(stage):
    model = {"w": TUNED["w"]}
    await stage.start(model, sites="a")
    await stage.a.evaluate(0)
    order = await stage.a.order(Kind.TRAIN, 1)
    site = await Site.behind_proxy(stage, "a", cuts=[("down", 1.5e6), *[("down", 1.2e5)] * 99])
    assert_identical(await site.fetch(order), model)
    assert site.proxy.cuts
    site.inbox.forget()
    site.proxy.cuts = [("up", 1.2e5)] * 99
    assert (await site.upload(order, model)).verdict is Verdict.COUNTED
    assert site.proxy.cuts


async def test_a_broken_upload_is_let_go_of_when_its_phase_closes(stage, monkeypatch):
    regions = weakref.WeakSet()
    allocate = Staging.allocate

    def watched(staging, nbytes):
        regions.add(region := allocate(staging, nbytes))
        return region

    await stage.start(TUNED, participation={"closeAtFraction": 0.5}, rounds=5)
    await stage.a.evaluate(0)
    order = await stage.a.order(Kind.TRAIN, 1)
    site = await Site.behind_proxy(stage, "a", cuts=[("up", 9e6)])
    with monkeypatch.context() as patched, pytest.raises(CallFailed):
        patched.setattr(Staging, "allocate", watched)
        await site.send(order, TUNED)
    assert regions
    await stage.site("b").train(1, TUNED)
    await until(lambda: not regions)


async def test_unfinished_lossy_uploads_wait_in_staging(stage):
    model = {"w": np.zeros(4 * CHUNK_BYTES, np.float32)}
    compression = {"upload": {"codec": "Float16"}}
    await stage.start(model, staging_bytes=0, sites="a", compression=compression)
    await stage.a.evaluate(0)
    order = await stage.a.order(Kind.TRAIN, 1)
    (info,) = Layout.of(model)
    sent = send_delta(codec("Float16"), trained_key("w", 1, "a"), info, model["w"] + 1, model["w"], None)
    outgoing = Outgoing(Parcel.of([sent.encoded]))
    site = await Site.behind_proxy(stage, "a", cuts=[("up", 8e6)])
    tracemalloc.start()
    try:
        with pytest.raises(CallFailed):
            await site.client.submit(Report(order, Outcome.OK, 1), outgoing)
        gathering = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/tensor_codec.py")])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in gathering.traces) < CHUNK_BYTES // 4
    await stage.a.client.submit(Report(order, Outcome.OK, 1), outgoing)
    assert_identical(await stage.model_after(1), {"w": model["w"] + 1})


def test_a_failure_that_a_broken_call_never_heard_of_is_raised_again():
    incoming = Incoming(Mock(complete=True), pb.Start(transfer_id="id"))
    last = parse(chunk(data=bytes(8), digest=b"wrong"))
    for step in (lambda: incoming.feed(last), lambda: incoming.feed(last), incoming.checked):
        with pytest.raises(Garbled, match="digest"):
            step()


async def test_another_result_for_the_same_task_does_not_go_on_from_the_first(stage):
    await stage.start(TUNED, sites="a")
    await stage.a.evaluate(0)
    order = await stage.a.order(Kind.TRAIN, 1)
    site = await Site.behind_proxy(stage, "a", cuts=[("up", 4e6)])
    with pytest.raises(CallFailed):
        await site.send(order, {name: -tensor for name, tensor in TUNED.items()})
    assert (await stage.a.send(order, stepped(TUNED))).verdict is Verdict.COUNTED
    assert_identical(await stage.model_after(1), stepped(TUNED))


@pytest.mark.usefixtures("slow_links")
async def test_on_a_slow_link_a_frozen_tensor_costs_nothing_and_a_trained_one_less(stage):
    await stage.start(TUNED, sites="a", rounds=3)
    site = await Site.behind_proxy(stage, "a")
    order = await site.order(Kind.TRAIN, 1)
    await site.fetch(order)
    await site.evaluate(0)
    site.proxy.passed_bytes.clear()
    await site.upload(order, stepped(TUNED))
    assert_identical(await site.fetch(await site.order(Kind.TRAIN, 2)), stepped(TUNED))
    assert site.proxy.passed_bytes["up"] < 0.4 * TUNED["w"].nbytes
    assert site.proxy.passed_bytes["down"] < 0.4 * TUNED["w"].nbytes


@pytest.mark.usefixtures("slow_links")
async def test_a_base_that_has_changed_at_the_site_is_found_by_the_digest(stage, caplog):
    await stage.start(TUNED, sites="a", rounds=3)
    site = await Site.behind_proxy(stage, "a")
    order = await site.order(Kind.TRAIN, 1)
    (await site.fetch(order))["w"][7] += 1
    await site.evaluate(0)
    receipt = await site.upload(order, stepped(TUNED))
    assert (receipt.verdict, receipt.refusal) == (Verdict.COUNTED, "")
    assert len(site.failures) == 1
    assert_identical(await stage.model_after(1), stepped(TUNED))
    assert_identical(await site.fetch(await site.order(Kind.TRAIN, 2)), stepped(TUNED))
    assert "fetched again, whole, because the digest" in caplog.text


async def test_on_any_link_a_site_is_not_sent_the_last_model_twice(stage):
    await stage.start(TUNED, sites="a", rounds=1, evaluation={"crossSite": True})
    await stage.a.evaluate(0)
    await stage.a.train(1, stepped(TUNED))
    site = await Site.behind_proxy(stage, "a")
    await site.fetch(await site.order(Kind.EVALUATE, 1))
    await site.evaluate(1, loss=1)
    site.proxy.passed_bytes.clear()
    assert_identical(await site.fetch(await site.order(Kind.CROSS, 1)), stepped(TUNED))
    assert site.proxy.passed_bytes["down"] < 10_000


async def test_a_real_slow_link_is_recognised_and_gives_the_same_tensors(rig):
    rig.write({"size": 100_000, "frozen": 400_000}, compression={}, sites="a").aggregator()
    proxy = await rig.proxy(bytes_per_second=1e6)
    rig.site("a", proxy.port)
    await rig.assert_ends_as_if_undisturbed()
    last = rig.history()[-1]
    assert last["bytesUp"] < 400_000
    assert last["bytesDown"] < 400_000


def paced_opening(order):
    start = pb.Start(transfer_id="id", data_bytes=MODEL["w"].nbytes)
    return chunk(order, tensor_count=1, headers=[header()], start=start)


async def test_stalled_transfers_hold_up_no_other_site(stage):
    await stage.start(MODEL, sites=["a", {"name": "slow", "replicas": 8}])
    stalled = []
    for name in (f"slow-{number}" for number in range(8)):
        stalled.append(site := stage.site(name))
        order = await site.order(Kind.TRAIN, 1)
        channel = await stage.stack.enter_async_context(open_channel(stage.address, stage.keys(name)))
        request = pb.DownloadRequest(model_id=order.input.id, credit=pb.Credit(window_bytes=CHUNK_BYTES))
        for method, first in (("Submit", paced_opening(order)), ("Fetch", request.SerializeToString())):
            stalled.append(
                call := channel.stream_stream(f"{SERVICE}/{method}")(metadata=[("fedkeel-site", name)])
            )
            await call.write(first)
            await call.read()
    site = await Site.behind_proxy(stage, "a")
    order = await stage.a.order(Kind.TRAIN, 1)
    assert_identical(await site.fetch(order), MODEL)
    assert (await site.upload(order, MODEL)).verdict is Verdict.COUNTED
    assert not any(call.done() for call in stalled if isinstance(call, grpc.aio.Call))


def difference(data_bytes, data=b"", width=4, **fields):
    return chunk(difference=pb.Difference(data_bytes=data_bytes, width=width), data=data, **fields)


@pytest.mark.parametrize(
    ("hostile", "answer"),
    [
        (difference(2**31), "it may have up to 1048576"),
        (difference(64, zstandard.compress(bytes(2**26))), "unfolds to 67108864 bytes, and should to 64"),
        (difference(64, zstandard.compress(bytes(64)), width=3), "3 bytes wide"),
        (difference(64, offset=3), "multiples of 8"),
        (difference(64, offset=2**40), "DATA_LOSS: .* the receiver does not hold"),
        (chunk(data=bytes(8), offset=8), "DATA_LOSS: .* starts at byte 8"),
    ],
    ids=["too long", "bomb", "odd width", "odd offset", "past the base", "gap"],
)
async def test_a_bad_paced_chunk_is_refused_and_the_others_go_on(stage, hostile, answer):
    channel, order, b = await round_one(stage, participation={"closeAtFraction": 0.5}, rounds=5)
    assert re.search(answer, await submit(channel, [paced_opening(order), hostile]))
    await assert_round_is_bs_alone(stage, b)


async def test_a_wrong_digest_is_forgiven_once_and_never_counted(stage):
    channel, order, b = await round_one(stage, participation={"closeAtFraction": 0.5}, rounds=5)
    data = [chunk(data=bytes(CHUNK_BYTES), offset=n * CHUNK_BYTES, digest=b"wrong") for n in range(4)]
    assert "DATA_LOSS: the upload has to start again" in await submit(channel, [paced_opening(order), *data])
    assert "garbled twice" in await submit(channel, [paced_opening(order), *data])
    await assert_round_is_bs_alone(stage, b)


async def test_status_and_the_sites_log_show_how_far_a_long_transfer_is(stage, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    await stage.start(TUNED, sites="a")
    monkeypatch.setattr(links, "PROGRESS_SECONDS", 0)
    monkeypatch.setattr(site_transfers, "PROGRESS_SECONDS", 0)
    site = await Site.behind_proxy(stage, "a", bytes_per_second=2e5)
    fetching = asyncio.create_task(site.fetch(await site.order(Kind.TRAIN, 1)))
    stage.stack.callback(fetching.cancel)
    status = await stage.status_when(lambda s: "downloading" in s.message and "g 0.0 of" not in s.message)
    progress = status.collaborators.sites[0].transfer
    assert progress.endswith(" of 10.5 MB")
    assert status.message.endswith(f"waiting for results from a ({progress})")
    await until(lambda: "a: The download is at 0." in caplog.text)


async def test_a_site_gives_up_a_silent_connection_and_its_transfers(stage, monkeypatch):
    await stage.start(TUNED, sites="a")
    monkeypatch.setattr(messages, "BEAT_SECONDS", 0.2)
    site = await Site.behind_proxy(stage, "a")
    order = await site.order(Kind.TRAIN, 1)
    monkeypatch.setattr(messages, "SILENCE_SECONDS", 1)
    site.proxy.deaf_after_bytes = 0
    fetching = asyncio.create_task(site.inbox.fetch(order.input, TensorCodec()))
    for waiting in (anext(site.directives), fetching):
        with pytest.raises(CallFailed, match="nothing was heard from it for 1 s"):
            await waiting
    site.proxy.deaf_after_bytes = np.inf
    assert_identical(await site.fetch(order), TUNED)


async def test_a_site_with_too_many_connections_loses_its_oldest(stage):
    await stage.start(MODEL)
    proxies = []
    for _ in range(MAX_CONNECTIONS_PER_SITE + 3):
        proxies.append(proxy := await stage.stack.enter_async_context(Proxy(stage.server.port)))
        channel = await stage.stack.enter_async_context(
            open_channel(f"127.0.0.1:{proxy.port}", stage.keys("b"))
        )
        await channel.unary_unary(f"{SERVICE}/Beat")(b"", metadata=[("fedkeel-site", "b")])
    await until(lambda: sum(proxy.open_connections for proxy in proxies) <= MAX_CONNECTIONS_PER_SITE)
    assert [proxy.open_connections for proxy in proxies] == [0] * 3 + [1] * MAX_CONNECTIONS_PER_SITE
    assert (await stage.a.train(1, MODEL)).verdict is Verdict.COUNTED
