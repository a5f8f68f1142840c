"""The gateway and enrolment, over real TLS."""

import socket
import subprocess
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from fedkeel.consortium import names
from fedkeel.consortium.calls import ControlClient, DeskClient
from fedkeel.consortium.messages import Call, Directory, Standing
from fedkeel.external.preflight import walk
from fedkeel.gateway import desk
from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import Credentials
from fedkeel.pki.invites import BadInvite, Invite
from fedkeel.pki.keys import new_key, public_part
from fedkeel.standing.enrolling import enrol
from fedkeel.standing.keys import Keys, route_to_desk
from fedkeel.transport import addresses
from fedkeel.transport.channels import CallFailed, Rejected
from fedkeel.transport.renewal import Renewer
from tests.builders import wait_until
from tests.standing.offering import SiteFolder, certify


async def enrolled(folder, invite):
    await enrol(folder.write().load(), Invite.from_text(invite.to_text()))
    return Keys(folder.state).enrolled(folder.name)


async def fetch(coordinator, credentials):
    client = DeskClient.open(coordinator.address, credentials, None)
    try:
        return await client.fetch_mail(Call(standing=Standing(version="1.2")))
    finally:
        await client.close()


async def test_an_invite_enrols_one_key_which_may_ask_again(coordinator, folder, tmp_path):
    invite = coordinator.invite("zurich")
    first = await enrolled(folder, invite)
    again = await enrolled(folder, coordinator.invite("zurich"))
    assert again.membership.key == first.membership.key
    with pytest.raises(Rejected, match="zurich has enrolled already, with another key"):
        await enrolled(SiteFolder(tmp_path / "thief"), invite)


async def test_a_used_invite_needs_no_desk_so_that_a_pod_can_restart(coordinator, folder):
    invite = coordinator.invite("zurich")
    first = await enrolled(folder, invite)
    coordinator.revoke("zurich")
    assert await enrolled(folder, invite) == first


async def test_an_invite_that_is_expired_withdrawn_or_not_ours_is_refused(coordinator, folder):
    with pytest.raises(Rejected, match="the invite of zurich expired at"):
        await enrolled(folder, coordinator.invite("zurich", hours=-1))
    invite = coordinator.invite("zurich")
    coordinator.revoke("zurich")
    with pytest.raises(Rejected, match="the invite of zurich has been revoked"):
        await enrolled(folder, invite)
    with pytest.raises(BadInvite, match=r"the invite is for basel, and .* names the site zurich"):
        await enrolled(folder, coordinator.invite("basel"))
    with pytest.raises(BadInvite, match="use `fedkeel join`"):
        await enrolled(folder, replace(invite, consortium_key=""))
    assert coordinator.keys == {}


async def test_a_state_folder_belongs_to_one_consortium(coordinator, folder):
    await enrolled(folder, coordinator.invite("zurich"))
    coordinator.signing_key = new_key()
    with pytest.raises(BadInvite, match="belongs to the consortium hearts"):
        await enrolled(folder, coordinator.invite("zurich"))


async def test_the_desk_admits_only_the_key_in_the_roster(coordinator, folder):
    invite = coordinator.invite("zurich")
    member = await enrolled(folder, invite)
    assert await fetch(coordinator, member.credentials)
    key = new_key()
    same_name = certify(coordinator.authority, "zurich", public_part(key).hex())
    others = [
        invite.token,
        Credentials(coordinator.authority.certificate, same_name, key),
        coordinator.authority.issue_client("zurich", datetime.now(UTC)),
    ]
    for credentials in others:
        with pytest.raises(Rejected):
            await fetch(coordinator, credentials)
    coordinator.revoke("zurich")
    with pytest.raises(Rejected, match="zurich has been revoked or removed"):
        await fetch(coordinator, member.credentials)


async def test_a_member_is_online_until_it_falls_silent(coordinator, folder, monkeypatch):
    member = await enrolled(folder, coordinator.invite("zurich"))
    assert coordinator.attendance.members == {}
    await fetch(coordinator, member.credentials)
    presence = wait_until(lambda: coordinator.attendance.members.get("zurich"))
    assert presence.is_online
    assert presence.standing.version == "1.2"
    monkeypatch.setattr(desk, "ONLINE_SECONDS", 0)
    await fetch(coordinator, member.credentials)
    wait_until(lambda: not coordinator.attendance.members["zurich"].is_online)


async def test_one_port_leads_to_each_run_and_a_certificate_is_good_for_one(coordinator, folder):
    member = await enrolled(folder, coordinator.invite("zurich"))
    for seed, name in enumerate(("first", "second")):
        coordinator.start(name, seed=seed)
    _, (first, second) = member.membership.opened(await fetch(coordinator, member.credentials))

    async def seed_of(run, certificate):
        credentials = Credentials(run.authority.encode(), certificate.encode(), member.credentials.key)
        name = names.server_name(names.run_label(run.run), coordinator.address)
        return (await Renewer(coordinator.address, "zurich", credentials, server_name=name).check()).seed

    assert await seed_of(first, first.certificate) == 0
    assert await seed_of(second, second.certificate) == 1
    for certificate in (first.certificate, member.card.certificate):
        with pytest.raises(CallFailed):
            await seed_of(second, certificate)


async def test_an_intermediate_rsa_ca_serves_without_its_root(coordinator, folder, tmp_path):
    def make(name, *issuer):
        files = ["-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.crt"]
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={name}"]
        subprocess.run([*command, *files, *issuer], check=True, capture_output=True)

    make("root")
    make("tls", "-CA", tmp_path / "root.crt", "-CAkey", tmp_path / "root.key")
    coordinator.use_authority(Authority.read(tmp_path))
    member = await enrolled(folder, coordinator.invite("zurich"))
    assert await fetch(coordinator, member.credentials)
    steps = dict(walk(route_to_desk(coordinator.address, member.credentials.authority, "")))
    assert steps["TLS"] == "the gateway's certificate is from the invite's CA"


async def test_only_the_operator_may_send_a_directory(coordinator):
    credentials = coordinator.control_authority.issue_client("zurich", datetime.now(UTC))
    client = ControlClient.open(coordinator.control_address, credentials)
    with pytest.raises(Rejected, match="only the operator"):
        await client.send(Directory(desks=[], members={}, runs=[]))
    await client.close()


@pytest.mark.parametrize("greeting", [b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01\x00\x05hello"])
def test_what_is_no_tls_hello_is_hung_up_on(coordinator, greeting):
    with socket.create_connection(addresses.split(coordinator.address)) as connection:
        connection.sendall(greeting)
        assert connection.recv(100) == b""


async def test_only_an_offered_run_is_looked_up(coordinator):
    coordinator.start("heart")
    run = names.run_id("heart")
    credentials = coordinator.authority.issue_client("zurich", datetime.now(UTC))
    for label in ("run-postgres", "postgres", f"run-{'1' * 20}", f"run-{run}"):
        with pytest.raises(CallFailed):
            await Renewer(coordinator.address, "zurich", credentials, server_name=f"{label}.invalid").check()
    assert set(coordinator.looked_up) == {run}
