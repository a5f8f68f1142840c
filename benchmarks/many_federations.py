"""Applies 200 Federations at once, whose pods cannot be scheduled. Run it under `tools/cluster run`."""

import json
import re
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parent.parent))

from tests.builders import manifest
from tests.cluster.kube import call, installed_chart, restricted_namespace

COUNT = 200
NOWHERE = {"podTemplate": {"spec": {"nodeSelector": {"no-such": "node"}}}}
HOLD_SECONDS = 45
"""Long enough for the periodic checks, and for every pod's trouble to be reported."""

with installed_chart() as system, restricted_namespace() as namespace:
    # No class, so that the claims leave the test cluster's volumes alone.
    options = {"learner": NOWHERE, "aggregator": NOWHERE, "storage": {"storageClassName": "none"}}
    items = [manifest(f"f{number}", **options) for number in range(COUNT)]
    started_at = time.monotonic()
    namespace.kubectl(
        "create", "--filename=-", given=json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    )
    # Status is written after the children are made.
    seen = "--output=jsonpath={.items[*].status.images.aggregator}"
    while len(namespace.kubectl("get", "federations", seen).stdout.split()) < COUNT:
        time.sleep(1)
    seconds = time.monotonic() - started_at
    jobs = len(namespace.kubectl("get", "jobs", "--output=name").stdout.split())
    time.sleep(HOLD_SECONDS)
    (pod,) = system.get("pods")
    status = call(
        "kubectl", "exec", "-n", system.name, pod["metadata"]["name"], "--", "cat", "/proc/1/status"
    ).stdout
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
    print(f"{COUNT} Federations and their {jobs} Jobs in {seconds:.0f} s; operator's peak: {peak:.0f} MiB")
    assert (jobs, pod["status"]["containerStatuses"][0]["restartCount"]) == (3 * COUNT, 0)
