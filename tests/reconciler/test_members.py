"""A Consortium's gateway, its Secrets, and how members enrol and are revoked."""

import json
from base64 import b64encode
from datetime import UTC, datetime, timedelta

import pytest

from fedkeel.pki.authority import Authority
from fedkeel.transport.channels import Rejected
from tests.reconciler.consortium import NAME


def store_ca(world, authority):
    data = {name: b64encode(content).decode() for name, content in authority.files().items()}
    world.client.apply(
        "secrets/mine", {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "mine"}, "data": data}
    )


def test_a_member_enrols_once_and_stays_enrolled_when_the_consortium_is_made_anew(world, host):
    host.start()
    invite = host.invite("a")
    member = host.enrol(invite)
    assert member.call() == {}
    host.until(lambda: host.member("a")["online"])
    assert host.member("a")["version"] == "9.9"
    assert host.status()["counts"] == {"members": 2, "enrolled": 1, "online": 1, "runs": 0}
    with pytest.raises(Rejected, match="has enrolled already, with another key"):
        host.enrol(invite)
    assert "only the holder of its key" in host.plugin("invite", "--consortium", NAME, "a")

    world.client.delete(f"consortiums/{NAME}")
    host.until(lambda: not world.get("invitations"))
    host.apply()
    host.until(lambda: host.status().get("members"))
    assert host.member("a")["enrolled"]
    for name in ("roster", "consortium-ca"):
        assert "ownerReferences" not in world.get(f"secrets/{NAME}-{name}")["metadata"]


def test_revoking_returns_once_the_desk_and_every_aggregator_refuse_the_old_key(world, host):
    host.start()
    member = host.admit("a")
    host.federate()
    old_job = host.until(lambda: world.job(None))
    refusal = world.plugin("revoke", "test", "a", expect=1)
    assert f"run kubectl fedkeel revoke --consortium {NAME} a" in refusal

    assert "credentialGeneration: 2" in host.plugin("revoke", "--consortium", NAME, "a")
    assert world.job_uid(None) != old_job["metadata"]["uid"]
    with pytest.raises(Rejected, match="revoked or removed"):
        member.call()
    assert world.get("invitations") == []
    new_job = host.until(lambda: world.job(None))
    manifest = world.get(f"configmaps/{new_job['metadata']['annotations']['fedkeel.io/manifest']}")
    entries = json.loads(manifest["data"]["federation.json"])["spec"]["collaborators"]
    assert {entry["name"]: entry["credentialGeneration"] for entry in entries} == {"a": 2, "b": 1}
    assert host.enrol(host.invite("a")).call()["test"].is_active


def test_the_commands_fail_while_the_gateway_has_not_confirmed_them(world, host):
    host.apply()
    host.step()
    output = world.plugin("invite", "--consortium", NAME, "a", "--timeout-seconds=0", expect=1)
    assert "Waiting for the gateway" in output
    assert world.get("invitations") == []
    assert "has no member z" in world.plugin("invite", "--consortium", NAME, "z", expect=1)
    assert "give either FEDERATION SITE" in world.plugin("invite", "--consortium", NAME, expect=2)
    output = host.plugin("revoke", "--consortium", NAME, "a", "--timeout-seconds=2", expect=1)
    assert "the gateway has not confirmed it" in output


def test_invitations_that_are_wrong_are_refused_and_dead_ones_are_withdrawn(world, host):
    host.start()
    far = (datetime.now(UTC) + timedelta(days=40)).isoformat()
    assert "is not a member" in host.ask("stranger", "z")[1]["refusal"]
    assert "is in generation 1" in host.ask("early", "a", generation=2)[1]["refusal"]
    assert "at most 30 days" in host.ask("long", "a", expiresAt=far)[1]["refusal"]
    assert "not a P-256 key" in host.ask("keyless", "a", publicKey="00")[1]["refusal"]
    with pytest.raises(AssertionError, match="an Invitation cannot change"):
        world.client.patch("invitations/long", spec={"member": "b"})

    invite = host.invite("b")
    [name] = [name for name in world.uids("invitations") if name.startswith(NAME)]
    world.client.delete(f"invitations/{name}")
    host.step()
    with pytest.raises(Rejected, match="has been revoked"):
        host.enrol(invite)

    assert "certificate" in host.ask("brief", "a")[1]
    host.ahead = timedelta(hours=2)
    host.step()
    assert world.get("invitations") == []


def test_the_status_says_what_is_missing_and_a_member_follows_a_new_ca(world, host):
    host.apply(ca={"secretName": "mine"}, externalAddress=None)
    host.step()
    assert "The Secret mine of spec.ca.secretName does not exist" in host.status()["message"]
    store_ca(world, Authority.create(datetime.now(UTC)))
    host.start_gateway()
    balancer = {"loadBalancer": {"ingress": [{"ip": "192.0.2.7"}]}}
    world.client.patch(f"services/{NAME}-gateway/status", status=balancer)
    host.step()
    assert "the load balancer has 192.0.2.7:7443" in host.condition("Ready")["message"]
    assert "has no address yet" in world.plugin("invite", "--consortium", NAME, "a", expect=1)

    host.edit(externalAddress=host.address)
    member = host.admit("a")
    assert host.condition("Ready")["status"] == "True"
    renewed = Authority.create(datetime.now(UTC))
    store_ca(world, renewed)
    host.restart_operator()
    host.until(lambda: member.call() == {} and member.card.authority == renewed.certificate.decode())
    assert member.call() == {}


def test_a_damaged_or_lost_roster_is_reported_and_not_replaced(world, host):
    host.apply()
    host.step()
    damaged = {"roster.json": b64encode(b"{}").decode()}
    world.client.patch(f"secrets/{NAME}-roster", data=damaged)
    host.step()
    assert "has no valid roster.json; restore it" in host.status()["message"]
    assert world.get(f"secrets/{NAME}-roster")["data"] == damaged
    world.client.delete(f"secrets/{NAME}-roster")
    host.step()
    assert "is gone; restore it" in host.status()["message"]
    assert world.get(f"secrets/{NAME}-roster") is None


def test_a_roster_from_a_backup_does_not_undo_a_revocation(world, host):
    host.start()
    member = host.admit("a")
    backup = world.get(f"secrets/{NAME}-roster")["data"]
    for members in ("b", "ab"):
        host.apply(members)
        host.step()
    world.client.patch(f"secrets/{NAME}-roster", data=backup)
    host.step()
    assert host.member("a")["generation"] == 2
    with pytest.raises(Rejected, match="revoked or removed"):
        member.call()
    assert host.enrol(host.invite("a")).call() == {}


def test_the_gateways_pod_is_restricted_follows_its_template_and_gets_no_lasting_key(world, host):
    def template():
        return world.get(f"deployments/{NAME}-gateway")["spec"]["template"]

    edge = {"key": "edge", "operator": "Exists"}
    host.apply(gateway={"podTemplate": {"spec": {"nodeSelector": {"edge": "yes"}, "tolerations": [edge]}}})
    host.step()
    assert template()["spec"]["nodeSelector"] == {"edge": "yes"}
    assert [found.get("tolerationSeconds") for found in template()["spec"]["tolerations"]] == [None, 15, 15]
    assert template()["spec"]["automountServiceAccountToken"] is False
    assert world.client.create("pods", "admitted", spec=template()["spec"])

    stolen = {"name": "x", "secret": {"secretName": f"{NAME}-consortium-ca"}}
    host.apply(gateway={"podTemplate": {"spec": {"volumes": [stolen]}}})
    host.step()
    assert host.condition("Ready")["reason"] == "SecretExposed"
    assert "consortium-ca" not in json.dumps(template())

    host.apply(gateway={"podTemplate": {"spec": {"nodeSelecter": {}}}})
    host.step()
    assert "nodeSelecter" in host.status()["message"]
    host.apply()
    host.step()
    assert "nodeSelector" not in template()["spec"]
