"""`fedkeel run` and `fedkeel join` on machines that have only one IP family."""

import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from fedkeel.pki.authority import Authority
from fedkeel.pki.invites import Invite
from tests.builders import assert_identical, wait_until
from tests.outside.hospital import Hospital
from tests.outside.networks import IPV4, IPV6, needs_namespaces, open_network

pytestmark = needs_namespaces

PROXY = """
import asyncio

async def pump(reader, writer):
    while content := await reader.read(2**16):
        writer.write(content)
    writer.close()

async def connect(reader, writer):
    target = (await reader.readuntil(b"\\r\\n\\r\\n")).split()[1].decode()
    print(target, flush=True)
    host, _, port = target.rpartition(":")
    far_reader, far_writer = await asyncio.open_connection(host.strip("[]"), int(port))
    writer.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
    await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer), return_exceptions=True)

async def serve():
    server = await asyncio.start_server(connect, "::1", 3128)
    print("listening", flush=True)
    await server.serve_forever()

asyncio.run(serve())
"""


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def host(project, network, address, *flags):
    """Start a run with a site of its own and an external one, and return it with the invite."""
    project.command[:0] = network.prefix
    sites = ("a", {"name": "zurich", "external": True})
    launcher = project.write(sites=sites, aggregator={"externalAddress": address}).start(*flags)
    assert "Send out/invites/zurich.invite" in launcher.stdout.readline()
    log = project.output / "logs/aggregator.log"
    wait_until(lambda: log.exists() and "is listening" in log.read_text())
    return launcher, project.output / "invites/zurich.invite"


@pytest.mark.parametrize(
    ("kind", "address", "flags"),
    [
        ("only IPv6", f"[{IPV6}]:7443", ["--metrics-port", "9090"]),
        ("only IPv4", f"{IPV4}:7443", ["--listen", "[::]:7443"]),
    ],
)
def test_a_site_joins_and_gets_the_runs_model(kind, address, flags, project, stack, tmp_path):
    network = stack.enter_context(open_network(kind))
    launcher, invite = host(project, network, address, *flags)
    hospital = Hospital(tmp_path / "hospital", stack, network.prefix).write()
    assert "ok      TLS" in hospital.join(invite, "--check")
    hospital.join(invite)
    project.finish(launcher)
    assert_identical(hospital.model(), project.model())


def test_a_site_reaches_an_ipv6_address_through_a_proxy(project, stack, tmp_path):
    network = stack.enter_context(open_network("only IPv6"))
    command = [*network.prefix, sys.executable, "-c", PROXY]
    proxy = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(proxy.kill)
    assert proxy.stdout.readline() == "listening\n"
    _, invite = host(project, network, "[::1]:7443")
    hospital = Hospital(tmp_path / "hospital", stack, network.prefix).write(proxy="http://[::1]:3128")
    assert "ok      token" in hospital.join(invite, "--check")
    proxy.kill()
    assert proxy.stdout.read().split() == ["[::1]:7443"] * 2


def test_a_site_without_ipv6_is_told_so(stack, tmp_path):
    network = stack.enter_context(open_network("only IPv4"))
    now = datetime.now(UTC)
    invite = Invite.issue(Authority.create(now), f"[{IPV6}]:7443", "zurich", 1, now, timedelta(days=1))
    hospital = Hospital(tmp_path / "hospital", stack, network.prefix).write()
    assert "check that this machine has IPv6" in hospital.join(invite.to_text(), "--check", expect=1)
