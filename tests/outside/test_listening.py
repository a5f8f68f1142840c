"""The aggregator and the operator answer at every address of a pod, whichever IP families it has."""

import errno
import json
import socket
import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest
import yaml

from fedkeel.pki.authority import Authority
from fedkeel.transport import addresses
from tests.builders import manifest
from tests.operator.tools import tool
from tests.outside.networks import KINDS, needs_namespaces, open_network

HANDSHAKE = """
import socket, ssl, sys
host, authority = sys.argv[1:]
context = ssl.create_default_context(cafile=authority)
context.set_alpn_protocols(["h2"])
print(context.wrap_socket(socket.create_connection((host, 7443)), server_hostname=host).version())
"""
OPERATORS_SERVER = """
import asyncio, sys, types
from fedkeel_operator.controller.health import LivenessProbe
from fedkeel_operator.controller.server import start_server

async def serve():
    await start_server(sys.argv[1], LivenessProbe(types.SimpleNamespace(seconds_since_success=lambda: 0)))
    print("listening", flush=True)
    await asyncio.Event().wait()

asyncio.run(serve())
"""


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def start_listening(stack, network, folder, *arguments):
    command = [*network.prefix, sys.executable, *arguments]
    process = subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    said = ""
    while "listening" not in said:
        line = process.stdout.readline()
        assert line, said
        said += line


@needs_namespaces
@pytest.mark.parametrize("kind", KINDS)
def test_the_aggregator_serves_sites_and_metrics_at_every_address(kind, stack, tmp_path):
    network = stack.enter_context(open_network(kind))
    now = datetime.now(UTC)
    Authority.create(now).issue_server(network.hosts, now).write(tmp_path)
    (tmp_path / "f.json").write_text(json.dumps(manifest()))
    arguments = "aggregator f.json --store s --credentials . --listen [::]:7443 --metrics-listen 0.0.0.0 9090"
    start_listening(stack, network, tmp_path, "-m", "fedkeel", *arguments.split())
    for host in network.hosts:
        assert "TLSv1.3" in network.python(HANDSHAKE, host, tmp_path / "ca.crt")
        assert "fedkeel_" in network.get(host, 9090, "/metrics")


@needs_namespaces
@pytest.mark.parametrize("kind", KINDS)
def test_the_charts_operator_serves_probes_and_metrics_at_every_address(kind, stack, tmp_path):
    objects = yaml.safe_load_all(tool("helm", "template", "charts/fedkeel", "--kube-version=1.31.0"))
    (deployment,) = (found for found in objects if found and found["kind"] == "Deployment")
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    (flag,) = (argument for argument in container["args"] if argument.startswith("--liveness="))
    port = container["ports"][0]["containerPort"]
    network = stack.enter_context(open_network(kind))
    start_listening(stack, network, tmp_path, "-c", OPERATORS_SERVER, flag.removeprefix("--liveness="))
    for host in network.hosts:
        assert network.get(host, port, "/healthz") == "ok\n"
        assert "python_info" in network.get(host, port, "/metrics")


@needs_namespaces
@pytest.mark.parametrize(
    ("kind", "host"), [("only IPv6", "::1"), ("only IPv4", "127.0.0.1"), ("both", "127.0.0.1")]
)
def test_loopback_is_an_address_that_the_machine_has(kind, host):
    with open_network(kind) as network:
        assert (
            network.python("from fedkeel.transport.addresses import loopback; print(loopback())")
            == f"{host}\n"
        )


def test_a_kernel_without_ipv6_listens_on_ipv4(monkeypatch):
    def refuse(family):
        raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")

    monkeypatch.setattr(socket, "socket", refuse)
    assert addresses.bindable("::") == "0.0.0.0"
