"""A standing consortium. As root, each site has a network namespace that reaches only its proxy."""

import asyncio
import re

import pytest
import yaml

from fedkeel.consortium import names
from fedkeel.pki.credentials import Credentials
from fedkeel.standing.keys import Keys
from fedkeel.transport.channels import CallFailed, Rejected
from fedkeel.transport.renewal import Renewer
from tests.builders import STATEFUL, assert_identical, manifest, wait_until
from tests.cluster.kube import TIMEOUT, call, code, small_image
from tests.cluster.walls import start_proxy, wall_in
from tests.local.conftest import Project
from tests.standing.member import Member
from tests.standing.offering import LOCAL

SITES = ("basel", "zurich")
INPUTS = (
    "charts/fedkeel/templates/*",
    "operator/fedkeel_operator/**/*.py",
    "runtime/fedkeel/cli/site/*.py",
    "runtime/fedkeel/consortium/*.py",
    "runtime/fedkeel/gateway/*.py",
    "runtime/fedkeel/standing/*.py",
)
GATEWAY = "--selector=app.kubernetes.io/component=gateway"
ROUNDS = 8
SEEDS = {"first": 1, "second": 2}
"""The two runs that go on at the same time."""


def consortium(members, **spec):
    return {
        "apiVersion": "fedkeel.io/v1alpha1",
        "kind": "Consortium",
        "metadata": {"name": "hearts"},
        "spec": {"members": [{"name": name} for name in members], **spec},
    }


def run_of(name, learner, **options):
    document = manifest(name, consortium="hearts", learner=learner, **options)
    del document["spec"]["collaborators"]
    del document["spec"]["learner"]["entrypoint"]
    return document


def invite(namespace, site):
    return namespace.kubectl("fedkeel", "invite", "--consortium", "hearts", site).stdout


def node_address(namespace):
    """Return HOST:PORT of the consortium's NodePort Service."""
    services = wait_until(lambda: [s for s in namespace.read("services") if s["spec"]["type"] == "NodePort"])
    [port] = services[0]["spec"]["ports"]
    addresses = namespace.get("nodes")[0]["status"]["addresses"]
    host = next(found["address"] for found in addresses if found["type"] == "InternalIP")
    return f"{host}:{port['nodePort']}"


def walled_member(name, folder, stack):
    """Return a site whose `stateful` runs stay in their last round until the file `go` exists."""
    prefix, gate = wall_in(stack, number=1 + SITES.index(name))
    member = Member(folder / name, name, stack, prefix)
    config = {"gate": str(folder), "holdAt": ROUNDS, "seconds": 1}
    fields = {
        "data": [{"name": "patients"}, {"name": "rare", "privacy": {"maxEpsilon": 4.5}}],
        "learners": [
            {"name": "stateful", "entrypoint": "learners:Stateful", "data": "patients", "config": config},
            {"name": "counter", "entrypoint": "learners:Counter", "data": "rare"},
        ],
        "approve": [{"learner": "stateful"}],
        "proxy": start_proxy(stack, member.folder, gate),
    }
    if name == "basel":
        fields["data"][1]["privacy"]["maxEpsilon"] = 100
        fields["approve"].append({"learner": "counter", "privacy": "Local"})
    member.write()
    site = yaml.safe_load((member.folder / "site.yaml").read_text())
    (member.folder / "site.yaml").write_text(yaml.safe_dump(site | fields))
    return member


def kill_pod(namespace, selector):
    said = namespace.kubectl("delete", "pods", selector, "--force", "--grace-period=0").stdout
    assert "force deleted" in said


def trained_round(member, run):
    return max((line["round"] for line in member.audit("sent", run) if line["task"] == "train"), default=0)


def wait_for_both_runs(member, round):
    wait_until(lambda: min(trained_round(member, run) for run in SEEDS) >= round)


def decisions(namespace, run):
    return {entry["site"]: entry["decision"] for entry in namespace.status(run).get("approvals", ())}


def wait_for_refusal(namespace, run, expected):
    """Return the message of a run that a site has declined or refused."""
    wait_until(lambda: decisions(namespace, run) == expected)

    def condition():
        conditions = namespace.status(run).get("conditions", ())
        return next((found for found in conditions if found["reason"] == "SiteDeclined"), None)

    return wait_until(condition)["message"]


def present(enrolled, run, certificate):
    """Present a certificate to a run's aggregator, and return the run's seed."""
    address = enrolled.membership.address
    credentials = Credentials(run.authority.encode(), certificate.encode(), enrolled.credentials.key)
    server_name = names.server_name(names.run_label(run.run), address)
    return asyncio.run(Renewer(address, "zurich", credentials, server_name=server_name).check()).seed


def answer_of(enrolled, run):
    """Return how a run's aggregator answers the certificate for it, once that aggregator is up."""

    def answer():
        try:
            return f"seed {present(enrolled, run, run.certificate)}"
        except Rejected as error:
            return str(error)
        except CallFailed:
            return None

    return wait_until(answer)


def assert_as_a_local_run(namespace, members, folder, rounds):
    for run, seed in SEEDS.items():
        local = Project(folder / f"local-{run}-{rounds}").write(
            sites=SITES, rounds=rounds, seed=seed, **STATEFUL
        )
        local.play()
        namespace.wait_for_round(rounds, run)
        namespace.wait_for("Complete", run)
        model, _ = namespace.fetch(folder / f"fetched-{run}-{rounds}", run)
        assert_identical(model, local.model())
        for member in members:
            assert_identical(member.model(run), local.model())


@pytest.mark.alone
@pytest.mark.slow(*INPUTS)
@pytest.mark.timeout(900)
def test_two_sites_enrol_once_and_serve_run_after_run_through_one_port(namespace, system, tmp_path, stack):
    namespace.apply(consortium(SITES, service={"type": "NodePort"}))
    address = node_address(namespace)
    namespace.patch("consortium/hearts", {"spec": {"externalAddress": address}})
    members = basel, zurich = [walled_member(name, tmp_path, stack) for name in SITES]
    for member in members:
        member.enrol(invite(namespace, member.name))
        member.serve()

    # Two runs go on at once. Neither can end before `go`, so each kill falls in the middle of both.
    for run, seed in SEEDS.items():
        options = STATEFUL | {"learner": STATEFUL["learner"] | {"name": "stateful"}}
        namespace.apply(run_of(run, rounds=ROUNDS, seed=seed, **options))
    wait_for_both_runs(zurich, 1)
    basel.kill()
    basel.serve()
    wait_for_both_runs(zurich, 3)
    kill_pod(system, "--all")
    wait_for_both_runs(zurich, 5)
    kill_pod(namespace, GATEWAY)
    (tmp_path / "go").touch()
    assert_as_a_local_run(namespace, members, tmp_path, ROUNDS)

    # Zurich declines a third run, and then approves it after all.
    private = {"learner": {"name": "counter"}, "privacy": LOCAL}
    namespace.apply(run_of("third", **private))
    wait_until(lambda: decisions(namespace, "third") == {"basel": "Approved", "zurich": "Pending"})
    zurich.run("decline", "third", "--reason", "The board has not met")
    message = wait_for_refusal(namespace, "third", {"basel": "Approved", "zurich": "Declined"})
    assert "zurich" in message
    assert "The board has not met" in message
    assert not zurich.audit("sent", "third")
    zurich.approve("third")
    namespace.wait_for("Complete", "third")

    # That run has spent two of the three updates that Zurich's data affords, and a new run cannot reset that.
    namespace.patch("federation/third", {"spec": {"runId": "again"}})
    message = wait_for_refusal(namespace, "third", {"basel": "Approved", "zurich": "Refused"})
    assert "the limit is 4.5" in message
    assert [line["round"] for line in zurich.audit("sent", "third") if line["task"] == "train"] == [1, 2]
    namespace.kubectl("delete", "federation/third")

    # Both runs are extended with nobody at Zurich. They wait for Basel, which is off.
    basel.kill()
    for run in SEEDS:
        namespace.patch(f"federation/{run}", {"spec": {"rounds": ROUNDS + 1}})
    wait_for_both_runs(zurich, ROUNDS + 1)
    enrolled = Keys(zurich.state).enrolled("zurich")
    offers = {offer.federation: offer for offer in enrolled.offers}
    assert [answer_of(enrolled, offers[run]) for run in SEEDS] == ["seed 1", "seed 2"]
    with pytest.raises(CallFailed):
        present(enrolled, offers["second"], offers["first"].certificate)

    namespace.kubectl("fedkeel", "revoke", "--consortium", "hearts", "zurich")
    for run in SEEDS:
        assert "the certificate of zurich has been revoked" in answer_of(enrolled, offers[run])
    zurich.wait_for("zurich has been revoked or removed")
    assert len(basel.audit("enrolled")) == len(zurich.audit("enrolled")) == 1

    zurich.enrol(invite(namespace, "zurich"))
    basel.serve()
    assert_as_a_local_run(namespace, members, tmp_path, ROUNDS + 1)
    for member in members:
        assert set(re.findall(r"CONNECT (\S+) HTTP", (member.folder / "proxy.log").read_text())) == {address}


@pytest.mark.slow(*INPUTS)
def test_a_site_serves_from_its_printed_deployment(namespace, tmp_path, stack):
    namespace.apply(consortium(["zurich"], service={"type": "NodePort"}))
    namespace.patch("consortium/hearts", {"spec": {"externalAddress": node_address(namespace)}})
    member = Member(tmp_path / "zurich", "zurich", stack).write(learner={"config": {"step": 3}})
    printed = member.run("enrol", invite(namespace, "zurich"), "--print-manifest", "--image", small_image())
    *others, deployment = yaml.safe_load_all(printed)
    # A ConfigMap stands in for the working folder of the site's own image.
    pod = deployment["spec"]["template"]["spec"]
    pod["volumes"].append({"name": "code", "configMap": {"name": "code"}})
    pod["containers"][0]["volumeMounts"].append({"name": "code", "mountPath": "/code"})
    pod["containers"][0]["workingDir"] = "/code"
    namespace.apply({"apiVersion": "v1", "kind": "List", "items": [code(), *others, deployment]})
    namespace.apply(run_of("test", {"name": "counter"}))
    namespace.kubectl("rollout", "status", "deployment/fedkeel-zurich", TIMEOUT)
    wait_until(
        lambda: "waits for a decision" in namespace.kubectl("logs", "deployment/fedkeel-zurich").stdout
    )

    def in_the_pod(*words):
        return call("kubectl", "exec", "-n", namespace.name, "deployment/fedkeel-zurich", "--", *words).stdout

    [command] = re.findall(r"To approve: (.*)", in_the_pod("fedkeel", "site", "list"))
    in_the_pod(*command.split())
    namespace.wait_for("Complete")
    assert namespace.status()["metrics"]["evaluate"] == {"loss": 6}
