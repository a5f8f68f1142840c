"""A node that falls silent. tests/cluster/test_nodes.py kills a real one."""

import pytest


@pytest.fixture(params=["it reads nodes", "it has only roles"])
def any_world(request, world):
    if request.param == "it has only roles":
        world.give_the_operator_only_roles()
    return world


def test_its_pods_are_reported_and_replaced_without_waiting_for_them(any_world):
    world = any_world
    world.start()
    jobs, lost = {site: world.job_uid(site) for site in (None, "a")}, world.uids("pods")
    dead, world.said = world.kubelet.kill_node(), None
    for site, uid in jobs.items():
        world.wait_for_a_new_job(site, uid, seconds=1)
        assert world.pod(site)["spec"]["nodeName"] == world.kubelet.node
    assert lost.items() <= world.uids("pods").items()
    for who in ("The aggregator", "Site a"):
        assert f"{who} lost its node {dead}" in world.degradation()
    assert len(world.events("NodeLost")) == 2
    assert world.closed_links == 1
    world.commit(2)
    world.step(60)
    assert world.degradation() == ""


def test_a_site_that_goes_on_training_is_reported_and_left_until_it_falls_silent_too(world):
    world.start(aggregator={"podTemplate": {"spec": {"nodeName": world.kubelet.add_node("safe")}}})
    uid, dead = world.job_uid("a"), world.kubelet.kill_node()
    world.assert_reported("NodeLost", f"Site a lost its node {dead}")
    world.step(120)
    assert world.job_uid("a") == uid
    world.say(round=1, absent="a")
    world.wait_for_a_new_job("a", uid, seconds=5)


def test_a_pod_that_is_pinned_to_the_node_is_not_replaced(world):
    world.start(learner={"podTemplate": {"spec": {"nodeName": world.kubelet.node}}})
    uid, dead, world.said = world.job_uid("a"), world.kubelet.kill_node(), None
    world.until(lambda: f"Site a lost its node {dead}" in world.degradation(), 5)
    world.step(600)
    assert world.job_uid("a") == uid


@pytest.mark.parametrize("volume", ["local", "attached"])
def test_a_claim_that_holds_the_replacement_to_the_node_is_named(world, volume):
    world.start()
    world.bind_claims()
    world.kubelet.left_pending.add(None)
    dead, world.said = world.kubelet.kill_node(), None
    world.until(lambda: len(world.pods(None)) == 2, 1)
    pod, claim = world.pod(None, "Pending"), world.status()["storage"]["claimName"]
    if volume == "local":
        world.kubelet.cannot_place(pod, "1 node(s) didn't match PersistentVolume's node affinity")
    else:
        world.kubelet.bind(pod)
        world.kubelet.warn(pod, "Pod", "FailedAttachVolume", 'Multi-Attach error for volume "pv"')
    world.step(11)
    said = f"The aggregator is held to the lost node {dead} by the claim {claim}: bring the node back"
    assert said in world.degradation()
    assert any(said in message for message in world.events("NodeLost"))


def test_suspending_does_not_wait_for_its_pods(any_world):
    any_world.start()
    any_world.kubelet.kill_node()
    any_world.edit(suspend=True)
    any_world.until(lambda: any_world.status()["phase"] == "Suspended", 2)
    assert (len(any_world.get("pods")), any_world.get("jobs")) == (2, [])
