"""What the operator makes for a Federation, and how it keeps that in line."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from fedkeel.pki.identity import Identity
from fedkeel_operator.controller.workers import RESYNC
from fedkeel_operator.manifests import secrets
from tests.builders import manifest
from tests.reconciler.kubelet import DIGEST, site_of

KINDS = ("services", "networkpolicies", "secrets", "configmaps", "jobs")


def days_left(world, site):
    (secret,) = (secret for secret in world.get("secrets") if site_of(secret) == site)
    left = Identity.of(secrets.read_certificate(secret)).expires_at - datetime.now(UTC)
    return round(left / timedelta(days=1))


def test_deleted_children_come_back(world):
    def children():
        return {
            (kind, name): uid
            for kind in KINDS
            for name, uid in world.uids(kind).items()
            if "-ca-" not in name
        }

    world.federate()
    world.step()
    before = children()
    for kind, name in before:
        world.client.delete(f"{kind}/{name}")
    world.step(15)
    assert children().keys() == before.keys()
    assert not children().items() & before.items()


def test_a_pass_that_finds_nothing_changed_writes_nothing(world, monkeypatch):
    world.start()
    world.step(15)
    call, methods = world.api._call, []
    monkeypatch.setattr(
        world.api,
        "_call",
        lambda method, *rest, **more: methods.append(method) or call(method, *rest, **more),
    )
    world.step(15)
    assert set(methods) == {"GET"}


def test_a_sites_pod_is_told_the_digest_of_its_image_and_its_kubelet_is_reminded(world):
    def notes():
        return next((pod["metadata"].get("annotations", {}) for pod in world.pods("a")), {})

    world.federate(sites="a")
    assert world.until(lambda: notes().get("fedkeel.io/image")) == DIGEST
    # The clock goes back, so that the reminder is not yet due however slow the test is.
    assert world.step(-60) < RESYNC
    assert "fedkeel.io/image-reminder" not in notes()
    assert world.step(63) == RESYNC
    assert "fedkeel.io/image-reminder" in notes()


def test_a_refused_template_is_reported_and_can_be_fixed(world):
    def template(field):
        return {"podTemplate": {"spec": {"containers": [{"name": "collaborator", field: {}}]}}}

    world.federate(learner=template("resorces"))
    world.assert_reported("ChildRefused", "Cannot start site a", "resorces")
    world.federate(learner=template("resources"))
    world.pod("a")
    assert world.degradation() == ""


def test_a_typo_in_mid_run_stops_nothing(world):
    world.start()
    jobs = world.uids("jobs")
    world.edit(aggregator={"podTemplate": {"spec": {"nodeSelectr": {}}}})
    world.assert_reported("ChildRefused", "nodeSelectr")
    assert {
        job["metadata"]["name"]: job["metadata"].get("deletionTimestamp") for job in world.get("jobs")
    } == dict.fromkeys(jobs)


def test_an_edit_replaces_the_aggregator_and_only_the_sites_that_it_changes(world):
    world.start("abc")
    before = {site: world.job_uid(site) for site in (None, *"abc")}
    world.edit(collaborators=[{"name": "a"}, {"name": "b", "jobLabels": {"team": "x"}}, {"name": "d"}])
    for site in (None, "b", "d"):
        world.wait_for_a_new_job(site, before.get(site))
    assert world.job_uid("a") == before["a"]
    assert world.job("b")["metadata"]["labels"]["team"] == "x"
    world.until(lambda: not world.job("c"))
    assert len(world.get("configmaps")) == 1


def test_storage_that_is_added_in_mid_run_replaces_the_sites(world):
    world.start()
    uid = world.job_uid("a")
    world.edit(learner={"stateStorage": {}})
    world.wait_for_a_new_job("a", uid)
    assert len(world.get("persistentvolumeclaims")) == 2


def test_the_longest_names_are_accepted(world):
    name = "0.a-long-name-with-dots-".ljust(63, "x")
    world.federate(name, ["s" * 63], learner={"stateStorage": {}}, aggregator={"service": {}})
    world.until(lambda: len(world.get("pods")) == 2, name=name)
    assert world.events("ChildRefused") == []


def test_somebody_elses_service_is_left_alone(world):
    before = world.client.create("services", "test-aggregator", spec={"ports": [{"port": 80}]})
    world.federate()
    world.assert_reported("ChildRefused", "exists and is not this Federation's")
    assert world.get("services/test-aggregator") == before


def test_a_node_port_is_the_one_that_external_sites_dial(world):
    world.federate(aggregator={"service": {"type": "NodePort"}, "externalAddress": "fl.example.org:30043"})
    world.step()
    assert world.get("services/test-external")["spec"]["ports"][0]["nodePort"] == 30043


def test_an_ipv6_address_asks_for_a_service_of_both_families(world):
    world.federate(aggregator={"service": {"type": "NodePort"}, "externalAddress": "[2001:db8::1]:30044"})
    world.step()
    spec = world.get("services/test-external")["spec"]
    assert spec["ipFamilyPolicy"] == "PreferDualStack"
    assert spec["ports"][0]["nodePort"] == 30044


def test_the_network_policies_follow_the_chart(world):
    def sites_policy():
        return world.get("networkpolicies/test-sites")["spec"]

    world.federate()
    world.restart_operator(isolation="egress")
    world.step()
    assert sites_policy()["policyTypes"] == ["Ingress", "Egress"]
    world.restart_operator(isolation="ingress")
    world.step()
    assert (sites_policy()["policyTypes"], sites_policy().get("egress")) == (["Ingress"], None)
    world.restart_operator(isolation="none")
    world.step()
    assert world.get("networkpolicies") == []


@pytest.mark.parametrize("run", [{}, {"runId": "second"}], ids=str)
def test_certificates_are_replaced_every_day_even_while_the_spec_is_bad(world, run):
    world.start(**run)
    assert days_left(world, "a") == 7
    # The API server's patterns know only ASCII spaces, so it lets this through.
    world.edit(learner={"image": "pasted:1\N{NO-BREAK SPACE}"})
    world.assert_reported("InvalidSpec", "image")
    assert world.condition("Stalled")["status"] == "True"
    assert "cannot end until" in world.plugin("fetch", "test", "--wait", expect=1)
    world.step(2 * 86_400)
    assert days_left(world, "a") == 9


@pytest.mark.parametrize(
    ("verb", "fix"),
    [("create", {}), ("apply", {}), ("apply --server-side", {"secureAggregation": {}, "runId": "masked"})],
    ids=str,
)
def test_a_blank_secure_aggregation_starts_nothing_until_it_is_put_right(world, verb, fix):
    blank = json.dumps(manifest(sites="abc", secureAggregation=None))
    world.namespace.kubectl(*verb.split(), "--filename=-", given=blank)
    world.assert_reported("InvalidSpec", "spec.secureAggregation: it is blank")
    assert world.get("jobs") == []
    mend = "replace" if verb == "create" else verb
    world.namespace.kubectl(*mend.split(), "--filename=-", given=json.dumps(manifest(sites="abc", **fix)))
    world.until(lambda: world.get("jobs"))


def test_a_secret_that_cannot_be_changed_is_reported_and_holds_up_no_other(world):
    world.start("ab")
    (secret,) = (secret for secret in world.get("secrets") if site_of(secret) == "a")
    world.client.patch(f"secrets/{secret['metadata']['name']}", immutable=True)
    world.step(2 * 86_400)
    assert [days_left(world, site) for site in "ab"] == [7, 9]
    assert "Cannot replace a certificate" in world.status()["message"]
