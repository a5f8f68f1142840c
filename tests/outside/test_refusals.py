"""Each way in which joining fails is named. The aggregator is real, and so is `fedkeel join`."""

import asyncio
import base64
import ssl
import textwrap
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest

from fedkeel.aggregator.rpc import calls
from fedkeel.external.membership import read_invite
from fedkeel.pki import authority as authority_module
from fedkeel.pki.authority import Authority
from fedkeel.pki.identity import Identity, Purpose
from fedkeel.pki.invites import BadInvite, Invite
from fedkeel.pki.keys import new_key
from fedkeel.protocol.tasks import Kind, Verdict
from fedkeel.transport import messages, renewal
from fedkeel.transport.channels import CallFailed, Incompatible, Rejected, Uncertified
from fedkeel.transport.renewal import Renewer
from tests.faults.rig import free_port
from tests.stage import NOW

SITES = ["a", {"name": "zurich", "external": True}, {"name": "basel", "external": True}]
MODEL, DAY = {"w": np.zeros(2)}, timedelta(days=1)


@pytest.fixture
async def invite(stage):
    await stage.start(sites=SITES)

    def issue(site="zurich", lifetime=DAY, authority=stage.authority, address=stage.address):
        return Invite.issue(authority, address, site, 1, datetime.now(UTC), lifetime)

    return issue


async def serve(stage, handle, **options):
    server = await asyncio.start_server(handle, "127.0.0.1", 0, **options)
    stage.stack.callback(server.close)
    return f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def refusal(hospital, invite, *flags, **variables):
    return await asyncio.to_thread(hospital.join, invite.to_text(), *flags, expect=1, **variables)


@pytest.mark.parametrize("flags", [(), ("--check",)], ids=["join", "check"])
async def test_a_used_expired_or_misdirected_invite_or_a_wrong_pin_is_refused_as_such(
    stage, invite, new_hospital, caplog, flags
):
    await Renewer(stage.address, "zurich", (used := invite()).token).enrol(new_key())
    cases = {
        "the invite of zurich has been used already": used,
        "the invite of zurich expired at": invite(lifetime=-DAY),
        "the invite is for 'basel', not for 'zurich'": invite("basel"),
        "CA pin: ": invite(authority=Authority.create(NOW)),
    }
    shown = await asyncio.gather(*(refusal(new_hospital(), given, *flags) for given in cases.values()))
    for expected, found in zip(cases, shown, strict=True):
        assert expected in found
        assert expected in caplog.text or "pin" in expected


async def test_check_names_the_step_that_fails(stage, invite, new_hospital, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(authority_module, "AUTHORITY_NAME", "Hospital Firewall")
        Authority.create(NOW).issue_server(["127.0.0.1"], NOW).write(stage.folder / "firewall")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(stage.folder / "firewall/tls.crt", stage.folder / "firewall/tls.key")
    inspector = await serve(stage, lambda _, writer: writer.close(), ssl=context)
    monkeypatch.setattr(messages, "PROTOCOL_VERSION", 2)
    cases = {
        # A name with an empty label fails before any server is asked.
        "FAILED  DNS: no..name cannot be looked up": invite(address="no..name:443"),
        "FAILED  TCP: ": invite(address=f"127.0.0.1:{free_port()}"),
        "FAILED  TLS inspection: the certificate comes from 'CN=Hospital Firewall'": invite(
            address=inspector
        ),
        "FAILED  version: zurich speaks protocol 1": invite(),
    }
    shown = await asyncio.gather(*(refusal(new_hospital(), given, "--check") for given in cases.values()))
    for expected, found in zip(cases, shown, strict=True):
        assert expected in found


async def test_a_proxy_gets_its_password_whatever_is_in_it_and_no_log_does(stage, invite, new_hospital):
    wanted, tunnels = base64.b64encode("me:p@ss:w/örd".encode()), []

    async def pump(reader, writer):
        while content := await reader.read(2**16):
            writer.write(content)
        writer.close()

    async def connect(reader, writer):
        if wanted not in (request := await reader.readuntil(b"\r\n\r\n")):
            writer.write(b"HTTP/1.0 407 Proxy Authentication Required\r\n\r\n")
            return writer.close()
        tunnels.append(request.split()[1].decode())
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", stage.server.port)
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
        return await asyncio.gather(
            pump(reader, far_writer), pump(far_reader, writer), return_exceptions=True
        )

    proxy = await serve(stage, connect)
    shown = await refusal(new_hospital(proxy=f"http://me:sesame@{proxy}"), invite())
    assert "proxy: it answers '407 Proxy Authentication Required'" in shown
    assert "sesame" not in shown
    url, hospital = f"http://me:p%40ss%3Aw%2F%C3%B6rd@{proxy}", new_hospital(proxy=None)
    shown = await asyncio.to_thread(hospital.join, invite().to_text(), "--check", HTTPS_PROXY=url)
    assert ("ok      proxy" in shown, tunnels) == (True, [stage.address] * 2)


async def test_an_enrolment_whose_answer_was_lost_is_repeated_and_too_many_are_put_off(stage, invite):
    renewer, key = Renewer(stage.address, "zurich", invite().token), new_key()
    for _ in range(10):
        assert Identity.of((await renewer.enrol(key)).certificate).purpose is Purpose.RENEWAL
    with pytest.raises(CallFailed, match="has asked 10 times in a minute"):
        await renewer.enrol(key)
    await Renewer(stage.address, "basel", invite("basel").token).enrol(key)


async def test_only_an_unexpired_work_certificate_is_good_for_work_and_only_for_that(
    stage, invite, monkeypatch
):
    token = invite().token
    for name, keys in (("a", stage.keys("a")), ("zurich", token)):
        with pytest.raises(Uncertified, match="needs a work certificate"):
            await anext(stage.site(name, keys).directives)
    with pytest.raises(Rejected, match="revoked"):
        await Renewer(stage.address, "zurich", stage.keys("zurich")).check()

    site, granted = stage.site("a"), []
    monkeypatch.setattr(site.client, "use", lambda keys: asyncio.sleep(0, granted.append(keys)))
    await Renewer(stage.address, "a", stage.keys("a"))._renew(site.client)
    with pytest.raises(Rejected, match="cannot be used to get another"):
        await Renewer(stage.address, "a", granted[0]).check()
    site = stage.site("a", granted[0])
    assert (await site.send(await site.order(Kind.INITIALIZE, 0), MODEL)).verdict is Verdict.COUNTED

    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + DAY

    monkeypatch.setattr(calls, "datetime", Later)
    with pytest.raises(Uncertified, match="the certificate of a has expired"):
        await site.evaluate(0)


async def test_a_site_that_cannot_renew_is_told_to_upgrade(stage, invite, monkeypatch):
    monkeypatch.setattr(messages, "FEATURES", [name for name in messages.FEATURES if name != messages.RENEW])
    with pytest.raises(Incompatible, match="too old to renew certificates"):
        await anext(stage.site("a").directives)


async def test_an_external_sites_keys_are_worth_nothing_once_a_pod_has_its_name(stage):
    await stage.start(sites=["zurich"])
    invite = Invite.issue(stage.authority, stage.address, "zurich", 1, NOW, DAY)
    for purpose in Purpose:
        certificate = stage.authority.certify(replace(invite.identity, purpose=purpose), NOW)
        keys = replace(invite.token, certificate=certificate)
        with pytest.raises(Rejected, match="the certificate is for 'fedkeel:"):
            await anext(stage.site("zurich", keys).directives)


@pytest.mark.parametrize(
    "between", [[SITES[1] | {"credentialGeneration": 2}], ["a"]], ids=["raised", "removed"]
)
async def test_an_old_manifest_does_not_undo_a_revocation(stage, between):
    for sites in (SITES[1:2], between, SITES[1:2]):
        await stage.stack.aclose()
        await stage.start(sites=sites)
    invite = Invite.issue(stage.authority, stage.address, "zurich", 1, NOW, DAY)
    with pytest.raises(Rejected, match="has been revoked"):
        await Renewer(stage.address, "zurich", invite.token).check()
    assert "set credentialGeneration to 2 or more" in (await stage.status_when(lambda _: True)).warnings[0]


async def test_a_consortiums_run_leaves_revocations_to_the_roster(stage):
    for sites in (SITES[1:2], [{"name": "bern", "external": True}], SITES[1:2]):
        await stage.stack.aclose()
        await stage.start(sites=sites, consortium="hospitals", learner={"name": "counter"})
    invite = Invite.issue(stage.authority, stage.address, "zurich", 1, NOW, DAY)
    assert await Renewer(stage.address, "zurich", invite.token).check()


async def test_a_site_whose_machine_has_slept_renews_when_it_wakes(stage, invite, monkeypatch):
    site, granted = stage.site("a"), asyncio.Queue()
    monkeypatch.setattr(site.client, "use", granted.put)
    monkeypatch.setattr(renewal, "_POLL_SECONDS", 0.01)
    serving = asyncio.create_task(
        Renewer(stage.address, "a", stage.keys("a"), save_certificate=print).serve(site.client)
    )
    stage.stack.callback(serving.cancel)
    first = await granted.get()
    monkeypatch.setattr(renewal, "time", SimpleNamespace(time=lambda: time.time() + DAY.total_seconds()))
    assert (await granted.get()).key != first.key


def test_an_invite_survives_mail_and_windows_and_a_cut_one_is_named(tmp_path):
    invite = Invite.issue(Authority.create(NOW), "fl.example.org:443", "zurich", 1, NOW, DAY)
    wrapped = "\r\n".join(textwrap.wrap(invite.to_text(), 72, break_on_hyphens=False)) + "\r\n"
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "invite").write_bytes(wrapped.encode(encoding))
        assert read_invite(str(tmp_path / "invite")) == invite
    with pytest.raises(BadInvite, match="cut short or altered"):
        read_invite(invite.to_text()[:-9])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"metric": []}, "metric: unknown field; did you mean metrics?"),
        ({"metrics": None}, "metrics: it is blank"),
        ({"proxy": {"url": "http://me:sesame@host"}}, "proxy: expected text"),
        ({"proxy": "socks5://me:sesame@host"}, "write the proxy as http://"),
    ],
)
def test_a_bad_site_file_exits_2(new_hospital, fields, message):
    invite = Invite.issue(Authority.create(NOW), "127.0.0.1:1", "zurich", 1, NOW, DAY)
    shown = new_hospital(**fields).join(invite.to_text(), expect=2)
    assert (message in shown, "sesame" in shown) == (True, False)
