"""Network namespaces that reach only their proxy, tinyproxy. Without root there is only the proxy."""

import os
import socket
import subprocess
import warnings
from contextlib import suppress

from tests.builders import wait_until
from tests.cluster.kube import call
from tests.faults.rig import free_port


def start(stack, *command):
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    stack.callback(process.kill)
    return process


def wall_in(stack, number=0):
    """Return the words that run a command behind the wall, and the one address that it can reach.

    Walls that stand at the same time need different numbers.
    """
    gate = f"10.201.{number}.1"
    link = f"fedkeel-gate{number}"
    if os.geteuid():
        warnings.warn("Without root, a site has no network namespace of its own", stacklevel=2)
        return (), "127.0.0.1"
    holder = start(stack, "unshare", "--net", "sh", "-c", "echo && exec sleep infinity")
    holder.stdout.readline()
    # The test cluster's /proc shows its own processes, not ours.
    inside = ("unshare", "--mount-proc", "nsenter", f"--target={holder.pid}", "--net")
    call("ip", "link", "add", link, "type", "veth", "peer", "name", "site", "netns", holder.pid)
    for prefix, device, address in (((), link, gate), (inside, "site", f"10.201.{number}.2")):
        call(*prefix, "ip", "address", "add", f"{address}/30", "dev", device)
        call(*prefix, "ip", "link", "set", device, "up")
    return inside, gate


def start_proxy(stack, folder, host):
    port = free_port()
    settings = (
        f'Listen {host}\nPort {port}\nTimeout 600\nBasicAuth zurich sesame\nLogFile "{folder}/proxy.log"\n'
    )
    (folder / "proxy.conf").write_text(settings)
    start(stack, "tinyproxy", "-d", "-c", folder / "proxy.conf")

    def listens():
        with suppress(OSError), socket.create_connection((host, port)):
            return True
        return False

    wait_until(listens)
    return f"http://zurich:sesame@{host}:{port}"
