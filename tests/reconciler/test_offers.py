"""A consortium's Federations: their sites, their offers, and the members' decisions."""

import json
from datetime import timedelta

from fedkeel.consortium import names
from fedkeel.pki.identity import Identity, Purpose
from tests.reconciler.consortium import NAME
from tests.spec.cases import member


def reason(world, name="test"):
    return next(c["reason"] for c in world.status(name).get("conditions", ()) if c["type"] == "Ready")


def decisions(world, name="test"):
    return {entry["site"]: entry["decision"] for entry in world.status(name).get("approvals", ())}


def admitted(world):
    """The sites that the aggregator admits, or None if there is none."""
    job = world.job(None)
    if job is None or "deletionTimestamp" in job["metadata"]:
        return None
    return list(json.loads(job["metadata"]["annotations"]["fedkeel.io/members"])["generations"])


def test_a_run_is_offered_and_its_status_follows_the_decisions(world, host):
    host.start()
    a = host.admit("a")
    host.federate()
    offer = host.until(lambda: a.call().get("test"))
    identity = Identity.of(offer.certificate.encode())
    assert (identity.site, identity.purpose, identity.generation) == ("a", Purpose.RENEWAL, 1)
    assert offer.authority != a.card.authority
    assert offer.terms.others == ["b"]
    service = world.get(f"services/{names.run_service(NAME, offer.run)}")
    assert service["spec"]["selector"]["fedkeel.io/federation"] == "test"
    assert reason(world) == "WaitingForApproval"
    assert "b (not enrolled)" in world.events("WaitingForApproval")[0]

    b = host.admit("b")
    a.decide("Approved", is_running=True)
    b.decide("Declined", reason="no\n\x1b[2Jtime")
    host.until(lambda: decisions(world) == {"a": "Approved", "b": "Declined"})
    assert reason(world) == "SiteDeclined"
    assert 'Site b has declined the run: "no ?[2Jtime"' in world.events("SiteDeclined")[0]
    assert "To go on without it" in world.events("SiteDeclined")[0]
    assert "b       Declined" in world.plugin("status", "test")
    host.until(lambda: host.member("b")["decisions"] == {"test": "Declined"})

    world.say(round=1)
    host.until(lambda: world.status()["round"] == 1)
    assert reason(world) == "Training"

    world.said = None
    world.edit(rounds=9)
    host.until(lambda: decisions(world) == {"a": "Pending", "b": "Pending"})
    a.decide("Approved")
    b.decide("Approved", is_running=True)
    host.until(lambda: world.status()["message"] == "Waiting for a (queued behind other runs)")


def test_going_on_without_a_site_is_not_advised_if_too_few_would_be_left(world, host):
    host.start("abc")
    a = host.admit("a")
    host.federate(secureAggregation={})
    host.until(lambda: a.call().get("test"))
    a.decide("Refused", reason="no such learner")
    [message] = host.until(lambda: world.events("SiteDeclined"))
    assert message.endswith("(a frozen field needs a new runId)")


def test_an_offer_is_withdrawn_when_the_run_ends_and_comes_back_when_it_goes_on(world, host):
    host.start("a")
    a = host.admit("a")
    host.federate(suspend=True)
    first = host.until(lambda: a.call().get("test"))
    assert not first.is_active
    world.edit(suspend=False)
    host.until(lambda: a.call()["test"].is_active)
    world.say(phase="Succeeded", reason="Done", round=2)
    host.until(lambda: a.call() == {})

    host.apply("b")
    host.until(lambda: world.job(None) is None)
    assert world.status()["phase"] == "Succeeded"

    world.said = None
    host.apply("a")
    a = host.enrol(host.invite("a"))
    world.edit(rounds=3)
    assert host.until(lambda: a.call().get("test")).run == first.run
    note = host.until(lambda: world.job(None))["metadata"]["annotations"]["fedkeel.io/members"]
    assert json.loads(note)["generations"] == {"a": 2}
    world.edit(runId="next")
    host.until(lambda: "test" in a.call() and a.call()["test"].run != first.run)
    assert world.get(f"services/{names.run_service(NAME, first.run)}") is None


def test_restarts_neither_withdraw_nor_reorder_the_offers(world, host):
    host.start()
    a = host.admit("a")
    b = host.admit("b")
    host.federate("first")
    host.federate("second")
    host.until(lambda: list(a.call()) == ["first", "second"])
    a.decide("Approved", "second")
    b.decide("Approved", "second")
    host.until(lambda: decisions(world, "second") == {"a": "Approved", "b": "Approved"})
    offers = a.call()
    assert list(offers) == ["second", "first"]
    host.step()
    assert a.call() == offers

    host.stop_gateway()
    host.restart_operator()
    host.step()
    host.start_gateway(with_federations=False)
    assert list(a.call()) == ["second", "first"]
    host.until(lambda: world.attendances[world.name, NAME].members)
    assert decisions(world, "second") == {"a": "Approved", "b": "Approved"}

    host.ahead = timedelta(minutes=2)
    waiting = "Waiting for a (queued behind other runs), b (offline)"
    host.until(lambda: a.call() and world.status("second")["message"] == waiting)
    assert list(a.call()) == ["second", "first"]


def test_a_run_with_an_offline_site_makes_way_for_one_that_can_go_ahead(world, host):
    host.start()
    a = host.admit("a")
    b = host.admit("b")
    host.federate("first")
    host.federate("second", sites=[member("a")])
    host.until(lambda: len(a.call()) == 2 and b.call())
    for site, run in ((b, "first"), (a, "first"), (a, "second")):
        site.decide("Approved", run)
    host.until(lambda: decisions(world, "second") == {"a": "Approved"})
    host.until(lambda: list(a.call()) == ["first", "second"])
    host.stop_gateway()
    host.step()
    host.start_gateway()
    host.step()
    host.ahead = timedelta(minutes=2)
    host.until(lambda: list(a.call()) == ["second", "first"])


def test_a_run_whose_offers_would_crowd_out_the_others_is_refused(world, host):
    host.apply([f"site-{number}" for number in range(50)])
    host.federate(learner={"name": "heart", "config": {"data": "x" * 100_000}})
    host.until(lambda: "put paths in config, not data" in world.status()["message"])
    assert admitted(world) is None


def test_the_members_are_pinned_and_a_removed_one_drops_out(world, host):
    host.apply("abc")
    host.federate()
    host.until(lambda: admitted(world) == ["a", "b", "c"])
    host.apply("abd")
    host.until(lambda: admitted(world) == ["a", "b"])
    world.edit(runId="next")
    host.until(lambda: admitted(world) == ["a", "b", "d"])
    world.edit(collaborators=[member("a"), member("c"), member("z")])
    host.until(lambda: reason(world) == "NotAMember")
    assert "Site z is not a member" in world.status()["message"]
    assert admitted(world) is None


def test_an_aggregator_whose_sites_cannot_be_worked_out_is_ended(world, host):
    host.federate(secureAggregation={})
    world.step()
    assert f"There is no Consortium {NAME}" in world.status()["message"]
    host.apply("ab")
    host.until(lambda: reason(world) == "InvalidSpec")
    assert "needs at least 3 sites" in world.status()["message"]
    host.apply("abc")
    host.until(lambda: admitted(world))

    stolen = {"name": "aggregator", "envFrom": [{"secretRef": {"name": f"{NAME}-roster"}}]}
    world.edit(aggregator={"podTemplate": {"spec": {"containers": [stolen]}}})
    world.step()
    assert reason(world) == "SecretExposed"
    assert admitted(world) is None
    world.edit(aggregator=None)
    host.until(lambda: admitted(world))

    world.client.delete(f"consortiums/{NAME}")
    world.step()
    assert admitted(world) is None


def test_a_federation_that_continues_a_run_takes_over_its_id_and_its_service(world, host):
    host.start("a")
    a = host.admit("a")
    host.federate()
    first = host.until(lambda: a.call().get("test"))
    claim = world.status()["storage"]["claimName"]
    world.edit(suspend=True)
    host.until(lambda: world.status()["phase"] == "Suspended")
    host.federate("heir", storage={"existingClaim": claim})
    host.until(lambda: list(a.call()) == ["heir"])
    assert a.call()["heir"].run == first.run
    service = world.get(f"services/{names.run_service(NAME, first.run)}")
    assert service["spec"]["selector"]["fedkeel.io/federation"] == "heir"
    assert [owner["name"] for owner in service["metadata"]["ownerReferences"]] == ["heir"]
