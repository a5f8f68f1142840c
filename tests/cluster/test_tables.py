"""Statistics and trees with no code, in the chart's default image and at an external site."""

import base64
import json
import os
from contextlib import ExitStack

import pytest

from tests.builders import manifest, wait_until
from tests.cluster.kube import call, code
from tests.cluster.test_outside import ZURICH, exists
from tests.local.conftest import Project
from tests.outside.hospital import Hospital
from tests.study.data import patients, split

TABLE = "fedkeel.learning.table:build"
CONFIG = {"file": "rows.csv", "testFraction": 0.25}
OWN_PROC = () if os.geteuid() else ("unshare", "--mount-proc")
"""The reader opens /dev/fd, and the test cluster's /proc shows the cluster's processes, not ours."""
RUNS = {
    "statistics": ({"workflow": {"type": "Statistics"}, "rounds": None}, ["statistics.json"]),
    "trees": (
        {"workflow": {"type": "BoostedTrees", "trees": {"target": "ill", "positive": [1]}}, "rounds": 4},
        ["best.xgboost.json", "last.xgboost.json"],
    ),
}


@pytest.mark.parametrize("run", RUNS)
def test_a_pod_and_an_external_site_end_in_the_files_of_a_local_run(namespace, tmp_path, run):
    options, files = RUNS[run]
    tables = {site: frame.to_csv(index=False) for site, frame in split(patients(400), 250).items()}
    namespace.apply(code({"rows.csv": base64.b64encode(tables["a"].encode()).decode()}))
    learner = {"entrypoint": TABLE, "config": CONFIG, "code": {"configMap": "code"}}
    aggregator = {"service": {"type": "NodePort"}}
    namespace.apply(manifest(sites=["a", ZURICH], learner=learner, aggregator=aggregator, **options))

    local = Project(tmp_path / "local")
    (local.folder / "rows.csv").write_text(tables["a"])
    (local.folder / "zurich.csv").write_text(tables["b"])
    sites = ["a", {"name": "zurich", "config": {"file": "zurich.csv"}}]
    local.write(TABLE, CONFIG, sites=sites, **options)
    call(
        *OWN_PROC,
        *local.command[:4],
        local.folder / "federation.yaml",
        "--output",
        local.output,
        "--workers=1",
    )

    wait_until(lambda: exists(namespace, "service", "test-external"))
    (port,) = namespace.get("service", "test-external")["spec"]["ports"]
    addresses = namespace.get("nodes")[0]["status"]["addresses"]
    node = next(found["address"] for found in addresses if found["type"] == "InternalIP")
    address = f"{node}:{port['nodePort']}"
    namespace.patch("federation/test", {"spec": {"aggregator": {"externalAddress": address}}})
    with ExitStack() as stack:
        hospital = Hospital(tmp_path / "zurich", stack, OWN_PROC).write(entrypoint=TABLE, config=CONFIG)
        (hospital.folder / "rows.csv").write_text(tables["b"])
        hospital.join(namespace.kubectl("fedkeel", "invite", "test", "zurich").stdout.strip())

    fetched = tmp_path / "fetched"
    namespace.kubectl("fedkeel", "fetch", "test", "--wait", "--output", fetched)
    for name in files:
        assert json.loads((fetched / name).read_text()) == json.loads((local.output / name).read_text())
    if run == "trees":
        assert namespace.status()["best"]["metric"] == "loss"
        assert namespace.status()["metrics"]["evaluate"]["auroc"] == local.history()[-1]["evaluate"]["auroc"]
