"""Site a holds its own certificate, and sends what no fedkeel would."""

import asyncio
import itertools
import random
import re
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pytest

from fedkeel.aggregator.rpc import transfer_limits
from fedkeel.protocol.references import Reference
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report, Verdict
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.channels import open_channel
from fedkeel.transport.chunks import CHUNK_BYTES
from fedkeel.transport.messages import write_report
from fedkeel.transport.site_client import SiteClient
from tests.builders import assert_identical
from tests.stage import PlayedSite

SIZE = CHUNK_BYTES
MODEL = {"w": np.zeros(SIZE, np.float32)}


def header(name="w", shape=(SIZE,), **fields):
    fields = {"tags": ["trained", "compressed"], "pipeline": "Lossless", "dtype": "float32"} | fields
    return pb.TensorHeader(name=name, shape=shape, payload_bytes=4 * int(np.prod(shape)), **fields)


def chunk(order=None, metrics=None, **fields):
    report = order and write_report(Report(order, Outcome.OK, 1, metrics or {}))
    return pb.Chunk(report=report, **fields).SerializeToString()


def opening(order, **fields):
    return chunk(order, tensor_count=1, headers=[header(**fields)])


STREAMS = {
    "oversized message": (
        lambda order: [chunk(order, data=bytes(5 * 2**20))],
        "RESOURCE_EXHAUSTED|DATA_LOSS",
    ),
    "not protobuf": (lambda _: [random.Random(0).randbytes(999)], "not a valid Chunk"),
    "no report": (lambda _: [chunk(tensor_count=1)], "unknown outcome"),
    "oversized tensor": (lambda order: [opening(order, shape=(2**40,))], "but the model's is float32"),
    "too many tensors": (lambda order: [chunk(order, tensor_count=2**31)], "1 to 100000 tensors"),
    "long name": (lambda order: [opening(order, name="w" * 2000)], "1 to 1024 bytes"),
    "long tags": (lambda order: [opening(order, tags=["x" * 2**21])], "far too long"),
    "unknown dtype": (lambda order: [opening(order, dtype="object")], "has dtype object"),
    "many metrics": (lambda order: [chunk(order, {str(n): n for n in range(999)})], "at most 256"),
    "endless headers": (
        lambda order: [chunk(order, tensor_count=99_999, headers=[header(), header("other")])],
        "'other' is not in the model",
    ),
    "empty chunk": (lambda order: [opening(order), b""], "neither headers nor data"),
    "unaligned data": (lambda order: [opening(order), chunk(data=b"odd")], "multiples of 8"),
    "data past the end": (
        lambda order: [opening(order), *[chunk(data=bytes(3 * 2**20))] * 2],
        "data after the last tensor",
    ),
    "a later round": (lambda order: [opening(replace(order, round=order.round + 1))], "^LATE"),
    "an earlier round": (lambda order: [opening(replace(order, round=0))], "^LATE"),
    "another model's": (lambda order: [opening(replace(order, input=Reference(0, 0)))], "^LATE"),
}


async def submit(channel, contents):
    """How the call ended, in words."""
    method = channel.stream_stream("/fedkeel.v1.Aggregator/Submit", None, pb.Receipt.FromString)
    call = method(metadata=[("fedkeel-site", "a")])
    try:
        for content in contents:
            await call.write(content)
    except (asyncio.InvalidStateError, grpc.aio.AioRpcError):
        pass
    try:
        while (receipt := await call.read()).verdict == pb.Receipt.PROCEED:
            pass
        return f"{pb.Receipt.Verdict.Name(receipt.verdict)}: {receipt.refusal}"
    except grpc.aio.AioRpcError as error:
        return f"{error.code().name}: {error.details()}"


async def round_one(stage, **options):
    await stage.start(MODEL, **options)
    b = stage.site("b")
    await stage.a.evaluate(0)
    await b.evaluate(0)
    channel = await stage.stack.enter_async_context(open_channel(stage.address, stage.keys("a")))
    return channel, await stage.a.order(Kind.TRAIN, 1), b


async def assert_round_is_bs_alone(stage, b):
    assert (await b.train(1, {"w": MODEL["w"] + 4})).verdict is Verdict.COUNTED
    assert_identical(await stage.model_after(1), {"w": MODEL["w"] + 4})


@pytest.mark.parametrize(("stream", "answer"), STREAMS.values(), ids=STREAMS)
async def test_a_bad_stream_is_refused_and_the_others_go_on(stage, stream, answer):
    channel, order, b = await round_one(stage, participation={"closeAtFraction": 0.5}, rounds=5)
    assert re.search(answer, await submit(channel, stream(order)))
    await assert_round_is_bs_alone(stage, b)


async def test_a_site_that_opens_many_uploads_holds_only_one_place(stage):
    channel, order, b = await round_one(stage, participation={"closeAtFraction": 0.5})
    method = channel.stream_stream("/fedkeel.v1.Aggregator/Submit", None, pb.Receipt.FromString)
    stalled = []
    # One after another: a call that ends before its write loses its status in grpc.aio.
    for _ in range(9):
        stalled.append(call := method(metadata=[("fedkeel-site", "a")]))
        await call.write(opening(order))
        assert (await call.read()).verdict == pb.Receipt.PROCEED
    for call in stalled[:-1]:
        assert "has begun another" in await call.details()
    await assert_round_is_bs_alone(stage, b)


async def test_a_trickle_loses_its_place(stage, monkeypatch):
    channel, order, _ = await round_one(stage)
    monkeypatch.setattr(transfer_limits, "SECONDS_PER_CHUNK", 1)
    method = channel.stream_stream("/fedkeel.v1.Aggregator/Submit", None, pb.Receipt.FromString)

    async def trickle():
        yield opening(order)
        while True:
            yield chunk(data=bytes(8))
            await asyncio.sleep(0.02)

    call = method(trickle(), metadata=[("fedkeel-site", "a")])
    await call.read()
    assert await call.code() is not grpc.StatusCode.OK
    monkeypatch.undo()
    assert (await stage.a.send(order, MODEL)).verdict is Verdict.COUNTED


async def test_a_download_that_is_not_read_is_ended_and_told_why(stage, monkeypatch):
    await stage.start({"w": np.zeros(16 * CHUNK_BYTES, np.float32)})
    request = pb.DownloadRequest(model_id=(await stage.a.order(Kind.TRAIN, 1)).input.id)
    channel = await stage.stack.enter_async_context(open_channel(stage.address, stage.keys("a")))
    monkeypatch.setattr(transfer_limits, "SECONDS_PER_CHUNK", 0.5)
    stalled = channel.stream_stream("/fedkeel.v1.Aggregator/Fetch")(metadata=[("fedkeel-site", "a")])
    await stalled.write(request.SerializeToString())
    with pytest.raises(grpc.aio.AioRpcError, match="moved under 1 MiB"):
        while await stalled.read() is not grpc.aio.EOF:
            pass


async def test_only_four_unpaced_uploads_run_at_once_and_a_replaced_copys_is_not_counted(stage):
    await stage.start(MODEL, sites="abcde")
    calls, instance = {}, stage.a.client._metadata
    for name in "abcde":
        site = stage.a if name == "a" else stage.site(name)
        order = await site.order(Kind.TRAIN, 1)
        channel = await stage.stack.enter_async_context(open_channel(stage.address, stage.keys(name)))
        method = channel.stream_stream("/fedkeel.v1.Aggregator/Submit", None, pb.Receipt.FromString)
        calls[name] = method(metadata=instance if name == "a" else [("fedkeel-site", name)])
        await calls[name].write(opening(order))
        if name != "e":
            await calls[name].read()
    fifth = asyncio.create_task(calls["e"].read())
    await stage.site("a").order(Kind.TRAIN, 1)
    assert not fifth.done()
    for _ in range(4):
        await calls["a"].write(chunk(data=bytes(CHUNK_BYTES)))
    assert "a newer copy of a" in await calls["a"].details()
    assert (await fifth).verdict == pb.Receipt.PROCEED


async def test_a_first_model_that_could_never_fit_is_refused_by_its_header(stage):
    await stage.start()
    order = await stage.site("a").order(Kind.INITIALIZE, 0)
    async with open_channel(stage.address, stage.keys("a")) as channel:
        assert "more scratch space" in await submit(channel, [opening(order, shape=(2**45,))])


async def test_a_flood_leaves_the_aggregators_memory_bounded(rig):
    """Endless data, endless headers, and hundreds of uploads and downloads at once."""
    learner = {"entrypoint": "learners:Counter", "optimizerState": "Reset", "maxAttempts": 100}
    aggregator = rig.write(learner=learner, compression={}).aggregator()
    await rig.status_when(lambda _: True)
    address = f"127.0.0.1:{rig.port}"
    site = PlayedSite("a", client := SiteClient(address, rig.keys("a"), "a"))
    rig.stack.push_async_callback(client.close)
    await site.send(await site.order(Kind.INITIALIZE, 0), MODEL)
    await site.evaluate(0)
    channel = await rig.stack.enter_async_context(open_channel(address, rig.keys("a")))
    before, large = peak_mib(aggregator), chunk(data=bytes(3 * 2**20))

    order = await site.order(Kind.TRAIN, 1)
    await submit(channel, itertools.chain([opening(order)], itertools.repeat(large)))
    order = await site.order(Kind.TRAIN, 1, 2)
    headers = (chunk(headers=[header(f"{n}-{i}".ljust(999)) for i in range(999)]) for n in itertools.count())
    await submit(channel, itertools.chain([chunk(order, tensor_count=99_999)], headers))
    order = await site.order(Kind.TRAIN, 1, 3)
    other = await rig.stack.enter_async_context(open_channel(address, rig.keys("a")))
    download = other.unary_stream("/fedkeel.v1.Aggregator/Download", pb.DownloadRequest.SerializeToString)
    request = pb.DownloadRequest(model_id=order.input.id)
    unread = [download(request, metadata=[("fedkeel-site", "a")]) for _ in range(100)]
    stale = opening(Order(Kind.TRAIN, 9)) + large
    await asyncio.gather(*(submit(channel, itertools.repeat(stale)) for _ in range(200)))

    print(f"The peak grew by {peak_mib(aggregator) - before:.0f} MiB, with {len(unread)} downloads unread")
    assert peak_mib(aggregator) - before < 150
    assert (await site.send(order, MODEL)).verdict is Verdict.COUNTED


def peak_mib(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
