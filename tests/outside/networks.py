"""Network namespaces with one IP family or both. Each has only a loopback device, so no packet leaves it."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

IPV4, IPV6 = "192.0.2.1", "2001:db8::1"
_UNSHARE = ["unshare", "--map-root-user", "--net"]
_ADD_IPV4 = f"ip address add {IPV4} dev lo"
_ADD_IPV6 = f"ip address add {IPV6} dev lo nodad"
_KINDS = {
    "only IPv6": ([IPV6], f"ip -4 address flush dev lo && {_ADD_IPV6}"),
    "only IPv4": ([IPV4], f"echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6 && {_ADD_IPV4}"),
    "both": ([IPV4, IPV6], f"{_ADD_IPV4} && {_ADD_IPV6}"),
}
KINDS = list(_KINDS)

needs_namespaces = pytest.mark.skipif(
    not os.environ.get("FEDKEEL_NO_SKIPS")
    and (
        not all(map(shutil.which, ("unshare", "nsenter", "ip")))
        or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode
    ),
    reason="needs a network namespace, and ip",
)


@dataclass(frozen=True)
class Network:
    hosts: list[str]
    """Its addresses, apart from 127.0.0.1 and ::1."""
    prefix: list[str]
    """A command that follows these words runs inside."""

    def python(self, code, *arguments):
        command = [*self.prefix, sys.executable, "-c", code, *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def get(self, host, port, path):
        code = (
            "import sys, http.client; host, port, path = sys.argv[1:]; "
            "connection = http.client.HTTPConnection(host, int(port)); connection.request('GET', path); "
            "print(connection.getresponse().read().decode())"
        )
        return self.python(code, host, port, path)


@contextmanager
def open_network(kind):
    hosts, set_up = _KINDS[kind]
    script = f"ip link set lo up && {set_up} && echo ready && exec cat"
    with subprocess.Popen(
        [*_UNSHARE, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as holder:
        assert holder.stdout.readline() == "ready\n"
        yield Network(
            hosts, ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]
        )
