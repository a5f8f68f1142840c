"""Reaches into the nodes of the two test clusters, which tools/cluster makes."""

import json
import os
from contextlib import contextmanager

from tests.cluster.kube import TIMEOUT, call

_IS_BARE = "CONTAINERD_ADDRESS" in os.environ
_PREFERENCE = {"matchExpressions": [{"key": "fedkeel.io/test", "operator": "Exists"}]}
PREFERS_THE_WORKER = {
    "spec": {
        "tolerations": [{"key": "fedkeel.io/test", "operator": "Exists"}],
        "affinity": {
            "nodeAffinity": {
                "preferredDuringSchedulingIgnoredDuringExecution": [
                    {"weight": 100, "preference": _PREFERENCE}
                ]
            }
        },
    }
}


def worker():
    return "worker" if _IS_BARE else f"{os.environ['CLUSTER_NAME']}-worker"


def on_first_node(*command):
    """In the bare cluster the tests are on it already. kind's is a container."""
    prefix = () if _IS_BARE else ("docker", "exec", f"{os.environ['CLUSTER_NAME']}-control-plane")
    return call(*prefix, *command)


def address_of_this_machine():
    """As pods reach it: the first node's bridge, or kind's gateway."""
    if _IS_BARE:
        return "10.244.0.1"
    (network,) = json.loads(call("docker", "network", "inspect", "kind").stdout)
    return next(c["Gateway"] for c in network["IPAM"]["Config"] if "." in c.get("Gateway", ""))


@contextmanager
def dead_worker():
    call("tools/cluster", "kill-worker")
    try:
        yield
    finally:
        call("tools/cluster", "start-worker")
        call("kubectl", "wait", f"node/{worker()}", "--for=condition=Ready", TIMEOUT)
