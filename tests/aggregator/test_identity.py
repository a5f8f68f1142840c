"""Nobody unnamed takes part."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from unittest import mock

import grpc
import numpy as np
import pytest

from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import OBSERVER_NAME
from fedkeel.protocol.tasks import Kind, Order, Verdict
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport import messages
from fedkeel.transport.channels import CallFailed, Incompatible, Rejected, bind_server
from fedkeel.transport.site_transfers import Wanted
from tests.faults.rig import until
from tests.stage import NOW

MODEL = {"w": np.zeros(2)}
FIRST_ORDER = Order(Kind.INITIALIZE, 0)
CALLS = {
    "Join": lambda site: anext(site.directives),
    "Download": lambda site: site.client.download(Wanted("any", None)),
    "Submit": lambda site: site.send(FIRST_ORDER, MODEL),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def writing_too_late(site, method="submit"):
    """Each write finds its call ended, as if the news had not yet reached the event loop."""
    line = site.client._connections[0]
    start = getattr(line, method)

    def submit(**options):
        call = start(**options)
        write = call.write

        async def write_late(content):
            await call.code()
            with mock.patch.object(call, "done", return_value=False):
                await write(content)

        call.write = write_late
        return call

    setattr(line, method, submit)
    return site


async def assert_the_real_site_is_still_needed(stage):
    assert (await stage.site("a").send(FIRST_ORDER, MODEL)).verdict is Verdict.COUNTED


@pytest.mark.parametrize("presents", ["its certificate", "no certificate", "no TLS"])
async def test_a_plain_grpc_client_gets_in_only_with_its_certificate(stage, presents):
    await stage.start()
    keys, options = stage.keys("a"), [("grpc.enable_http_proxy", 0)]
    pair = (keys.key, keys.certificate) if presents == "its certificate" else ()
    if presents == "no TLS":
        channel = grpc.aio.insecure_channel(stage.address, options)
    else:
        channel = grpc.aio.secure_channel(
            stage.address, grpc.ssl_channel_credentials(keys.authority, *pair), options
        )
    async with channel:
        request = pb.JoinRequest(protocol_version=1).SerializeToString()
        call = channel.unary_stream("/fedkeel.v1.Aggregator/Join")(request, metadata=[("fedkeel-site", "a")])
        if pair:
            assert pb.Directive.FromString(await call.read()).HasField("welcome")
        else:
            assert await call.code() is grpc.StatusCode.UNAVAILABLE


@every_call
@pytest.mark.parametrize("fault", ["another federation's", "expired", "the aggregator's"])
async def test_an_unfit_certificate_fails_the_handshake(stage, call, fault):
    await stage.start()
    keys = {
        # It trusts our aggregator, so the refusal is the aggregator's.
        "another federation's": replace(
            Authority.create(NOW).issue_client("a", NOW), authority=stage.authority.certificate
        ),
        "expired": stage.authority.issue_client("a", NOW - timedelta(days=4000)),
        "the aggregator's": stage.authority.issue_server(["a"], NOW),
    }[fault]
    with pytest.raises(CallFailed, match="failed to connect"):
        await call(stage.site("a", keys))
    await assert_the_real_site_is_still_needed(stage)


@every_call
@pytest.mark.parametrize("holder", ["b", OBSERVER_NAME])
async def test_another_name_on_the_certificate_is_refused(stage, call, holder):
    await stage.start()
    with pytest.raises(Rejected, match=f"the certificate is for '{holder}', not for 'a'"):
        await call(stage.site("a", stage.keys(holder)))
    await assert_the_real_site_is_still_needed(stage)


@every_call
async def test_a_site_that_the_spec_does_not_name_is_refused(stage, call):
    await stage.start()
    with pytest.raises(Rejected, match=r"'c' is not in spec\.collaborators"):
        await call(stage.site("c"))


async def test_a_certificate_that_expires_is_refused_over_an_open_connection_too(stage):
    await stage.start()
    expiry = (now := datetime.now(UTC)) + timedelta(seconds=5)
    site = stage.site("a", stage.authority.issue_client("a", now, expiry - now))
    await site.order(Kind.INITIALIZE, 0)
    await until(lambda: datetime.now(UTC) > expiry)
    with pytest.raises(
        CallFailed, match="the certificate of a has expired; check that the operator is running"
    ):
        await site.send(FIRST_ORDER, MODEL)


async def test_a_site_cannot_watch_or_release_the_run(stage):
    await stage.start()
    with pytest.raises(Rejected):
        await anext(stage.observer("a").watch())
    with pytest.raises(Rejected):
        await stage.observer("a").release()
    with pytest.raises(CallFailed, match="the run has not ended"):
        await stage.observer().release()


async def test_a_site_cannot_pose_as_the_aggregator(stage):
    impostor, port = bind_server("127.0.0.1:0", lambda: stage.keys("127.0.0.1"))
    await impostor.start()
    stage.stack.push_async_callback(impostor.stop, 0)
    stage.address = f"127.0.0.1:{port}"
    with pytest.raises(CallFailed, match="failed to connect"):
        await anext(stage.site("a").directives)


async def test_of_two_copies_of_a_site_the_newer_wins(stage):
    await stage.start()
    older, newer = stage.site("a"), stage.site("a")
    await older.order(Kind.INITIALIZE, 0)
    await newer.order(Kind.INITIALIZE, 0)
    for call in CALLS.values():
        with pytest.raises(Rejected, match="a newer copy of a has joined"):
            await call(older)
    assert (await newer.send(FIRST_ORDER, MODEL)).verdict is Verdict.COUNTED


async def test_a_refusal_that_arrives_during_a_write_keeps_its_reason(stage):
    await stage.start()
    with pytest.raises(Rejected, match=r"'c' is not in spec\.collaborators"):
        await writing_too_late(stage.site("c")).send(FIRST_ORDER, MODEL)
    with pytest.raises(Rejected, match=r"'c' is not in spec\.collaborators"):
        await CALLS["Download"](writing_too_late(stage.site("c"), "fetch"))


async def test_another_protocol_version_is_refused_with_the_fix(stage, monkeypatch):
    await stage.start()
    request = pb.JoinRequest(protocol_version=messages.PROTOCOL_VERSION + 1)
    site = stage.site("a")
    monkeypatch.setattr(pb, "JoinRequest", lambda **_: request)
    with pytest.raises(Incompatible, match="install the same fedkeel release"):
        await anext(site.directives)
