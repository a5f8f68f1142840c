"""Lossy transfers against a real aggregator."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save

from fedkeel.codec.deltas import send_delta
from fedkeel.codec.tensor_codec import Encoded
from fedkeel.collaborator.inbox import Inbox
from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.tensors.bundle import Bundle
from fedkeel.tensors.layout import Section
from fedkeel.tensors.shared_buffer import SharedBuffer
from fedkeel.transport import messages
from fedkeel.transport.channels import Incompatible
from fedkeel.transport.chunks import CHUNK_BYTES, Parcel
from fedkeel.transport.site_transfers import Outgoing
from tests.aggregation.playing import Rounds
from tests.builders import assert_identical, awkward_model
from tests.codec.samples import KEY, LOSSY, codec, gaussian, info, settings


class Holder:
    """A site's real inbox."""

    def __init__(self, stage, site, name):
        self.stage, self.site, self.codec = stage, site, codec(name)
        self.buffer = SharedBuffer.create()
        stage.stack.callback(self.buffer.close)
        self.inbox = Inbox(site.client, self.buffer)

    async def fetch(self, round):
        """Return the model, and the bytes that it took."""
        order, before = await self.site.order(Kind.TRAIN, round + 1), await self._bytes_down()
        layout = await self.inbox.fetch(order.input, self.codec)
        return Bundle(layout, self.buffer.view(layout.nbytes))[
            Section.MODEL
        ], await self._bytes_down() - before

    async def _bytes_down(self):
        return (await self.stage.scrape())["fedkeel_transfer_bytes_total", "down", "test"]


def big(seed):
    return {"w": gaussian(300, 300, seed=seed) * gaussian(300, 1, seed=9), "mask": gaussian(200, seed=seed)}


@pytest.mark.parametrize("name", LOSSY)
async def test_after_a_lossy_download_every_site_holds_exactly_the_aggregators_model(stage, name):
    rounds = await Rounds(stage).start(awkward_model() | big(0), 2, compression={"download": settings(name)})
    steady, absent = (Holder(stage, site, name) for site in rounds.sites)
    _, whole_bytes = await steady.fetch(0)
    await absent.fetch(0)
    for round in (1, 2, 3):
        trained = {n: (t * 1.5).astype(t.dtype) for n, t in rounds.model.items()} | big(round)
        committed = await rounds.play([trained] * 2)
        model, delta_bytes = await steady.fetch(round)
        assert_identical(model, committed)
        assert delta_bytes < 0.6 * whole_bytes
        assert not np.array_equal(model["w"], trained["w"])
        assert np.array_equal(model["mask"], trained["mask"])
    model, late_bytes = await absent.fetch(3)
    assert_identical(model, committed)
    assert late_bytes == pytest.approx(whole_bytes, rel=0.001)


async def test_a_site_whose_rebuilt_model_differs_fetches_it_whole(stage, caplog):
    rounds = await Rounds(stage).start(big(0), 1, compression={"download": settings("KC")})
    holder = Holder(stage, stage.a, "KC")
    (await holder.fetch(0))[0]["w"][0, 0] += 1
    committed = await rounds.play([big(1)])
    assert_identical((await holder.fetch(1))[0], committed)
    assert "fetched again, whole" in caplog.text


@pytest.mark.parametrize(("feedback", "expected"), [(True, [4, 1]), (False, [4, 0])])
async def test_the_aggregator_sends_later_what_a_download_left_out(stage, feedback, expected):
    compression = {"download": {"codec": "STC", "keep": 0.5}, "errorFeedback": feedback}
    rounds = await Rounds(stage).start({"w": np.zeros(2)}, 1, compression=compression)
    assert (await rounds.play([{"w": np.array([4.0, 1])}]))["w"].tolist() == [4, 0]
    assert (await rounds.play([rounds.model]))["w"].tolist() == expected


@pytest.mark.parametrize("size", [500, 4 * CHUNK_BYTES], ids=["one chunk", "many chunks"])
async def test_a_truncated_upload_is_refused_with_the_reason_and_the_next_attempt_counts(stage, size):
    base, new = np.ones(size, np.float32), gaussian(size)
    await stage.start({"w": base}, sites="a", compression={"upload": settings("KC")})
    await stage.a.evaluate(0)
    sent = send_delta(codec("KC"), KEY, info(new), new, base, None)
    cut = Encoded(
        replace(sent.encoded.envelope, payload_bytes=len(sent.encoded.payload) - 8), sent.encoded.payload[:-8]
    )
    refusals = []
    for attempt, encoded in enumerate((cut, sent.encoded), 1):
        report = Report(await stage.a.order(Kind.TRAIN, 1, attempt), Outcome.OK, 1)
        refusals.append((await stage.a.client.submit(report, Outgoing(Parcel.of([encoded])))).refusal)
    assert refusals == ["tensor 'w' is not valid KC: it is truncated", ""]
    assert_identical(await stage.model_after(1), {"w": sent.received})


async def test_a_site_from_before_compression_joins_only_where_none_is_used(stage, monkeypatch):
    monkeypatch.setattr(messages, "FEATURES", ())
    await stage.start()
    assert await stage.site("a").order(Kind.INITIALIZE, 0)
    await stage.start(compression={"upload": settings("KC")})
    with pytest.raises(Incompatible, match="a has a fedkeel that is too old for compression"):
        await asyncio.wait_for(anext(stage.site("a").directives), 60)


async def test_the_file_offered_for_model_0_is_no_base_for_model_1(stage):
    (stage.folder / "start").write_bytes(save({name: t.astype(np.float16) for name, t in big(0).items()}))
    await stage.start(
        sites="a", initialModel={"url": str(stage.folder / "start")}, compression={"download": settings("KC")}
    )
    site = stage.site("a")
    holder, order = Holder(stage, site, "KC"), await site.order(Kind.INITIALIZE, 0)
    await holder.inbox.fetch(order.input, holder.codec)
    await site.send(order, big(0))
    await site.evaluate(0)
    await site.train(1, big(1))
    assert_identical((await holder.fetch(1))[0], stage.last_model())


async def test_a_median_of_sparse_updates_is_warned_of(stage):
    await stage.start(aggregation={"method": "Median"}, compression={"upload": settings("STC")})
    assert "the model may barely move" in (await stage.status_when(lambda _: True)).warnings[0]
