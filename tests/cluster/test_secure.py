"""Secure aggregation among two pods and two external sites that pin each other."""

import json
import random
from contextlib import ExitStack

import pytest
from safetensors.numpy import load

from tests.builders import STATEFUL, assert_identical, wait_until
from tests.cluster.kube import AGGREGATOR, HELD, SITES
from tests.outside.hospital import Hospital
from tests.simulation.schedules import undisturbed

OUTSIDERS = ("basel", "zurich")
MASKED = {
    "rounds": 3,
    "secureAggregation": {},
    "aggregation": STATEFUL["aggregation"],
    "learner": {"entrypoint": "learners:Noisy"},
}
"""Nothing here but secureAggregation gives the pods their claims."""


@pytest.fixture
def hospitals(tmp_path):
    with ExitStack() as stack:
        yield {name: Hospital(tmp_path / name, stack) for name in OUTSIDERS}


def on_a_node_port(namespace):
    addresses = namespace.get("nodes")[0]["status"]["addresses"]
    node = next(found["address"] for found in addresses if found["type"] == "InternalIP")
    # Kubernetes gives these ports to other Services last.
    return {"service": {"type": "NodePort"}, "externalAddress": f"{node}:{random.randint(30000, 30085)}"}


def pin_each_other(namespace, hospitals):
    """Do what the hospitals' people would do, up to joining."""
    own = {"entrypoint": "learners:Noisy", "config": {"holdAt": 0}}
    digests = {}
    peers = {}
    for name, hospital in hospitals.items():
        command = ("fedkeel", "invite", "test", name)
        invite = wait_until(lambda: namespace.kubectl(*command, check=False).stdout)  # noqa: B023
        (hospital.folder / "invite").write_text(invite)
        digests[name], peers[name] = hospital.write(name=name, **own).check("invite")
    for name, hospital in hospitals.items():
        hospital.write(name=name, settingsDigest=digests[name], secureAggregation={"peers": peers}, **own)


def busy_sites(namespace):
    return [site["name"] for site in namespace.status()["collaborators"]["sites"] if "task" in site]


def seal_round_2_without_an_upload_of_zurich(namespace, hospitals):
    """The pods hold the round open until zurich has made its offer, and is dead. Return basel's process."""
    sites = ["a", "b", *({"name": name, "external": True} for name in OUTSIDERS)]
    namespace.federate(sites=sites, config=HELD, aggregator=on_a_node_port(namespace), **MASKED)
    pin_each_other(namespace, hospitals)
    basel, zurich = (hospital.start("invite") for hospital in hospitals.values())
    namespace.wait_for_round(1)
    wait_until(lambda: any("held" in line and line["round"] == 2 for line in hospitals["zurich"].sent()))
    wait_until(lambda: busy_sites(namespace) == ["a", "b"])
    hospitals["zurich"].kill(zurich)
    namespace.let_go()
    wait_until(lambda: "the cohort is sealed" in namespace.status()["message"])
    wait_until(lambda: hospitals["basel"].uploads(2))
    return basel


def test_deleting_the_aggregator_between_a_seal_and_its_commit_changes_nothing(
    namespace, hospitals, tmp_path
):
    basel = seal_round_2_without_an_upload_of_zurich(namespace, hospitals)
    assert hospitals["zurich"].uploads(2) == []
    before = len(hospitals["basel"].uploads(2))
    assert "deleted" in namespace.kubectl("delete", "pods", AGGREGATOR).stdout
    wait_until(lambda: len(hospitals["basel"].uploads(2)) > before)
    assert namespace.status()["round"] == 1
    hospitals["zurich"].join()
    hospitals["basel"].finish(basel)
    namespace.wait_for("Complete")

    model, _ = namespace.fetch(tmp_path / "fetched")
    inside = undisturbed(json.dumps(MASKED | {"sites": ["a", "b", *OUTSIDERS]}))
    assert_identical(model, load(inside.files["last.safetensors"]))
    assert_identical(hospitals["zurich"].model(), model)
    uploads = hospitals["basel"].uploads(2)
    assert len({(line["masked"]["cohort"], line["sha256"]) for line in uploads}) == 1
    assert uploads[0]["masked"]["members"] == ["a", "b", *OUTSIDERS]
    volumes = [volume for pod in namespace.get("pods", SITES) for volume in pod["spec"]["volumes"]]
    claims = {v["persistentVolumeClaim"]["claimName"] for v in volumes if "persistentVolumeClaim" in v}
    assert len(claims) == 2
