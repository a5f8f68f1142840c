"""The second node loses its cable and its power in mid-run, under three Federations at once."""

import time

import pytest

from tests.builders import STATEFUL, wait_until
from tests.cluster.kube import HELD, TIMEOUT
from tests.cluster.nodes import PREFERS_THE_WORKER, address_of_this_machine, dead_worker, worker
from tests.cluster.undisturbed import assert_as_if_undisturbed
from tests.s3 import running_s3

RUNS = {
    "site": {"learner": {"entrypoint": "learners:Seeded"}, "rounds": 4, "sites": "ab"},
    "aggregator": STATEFUL | {"rounds": 4, "sites": "a"},
    "claim": STATEFUL | {"rounds": 4, "sites": "ab"},
}
"""By what they have on the worker. Site a is on the other node, and keeps round 2 open."""


@pytest.fixture
def s3(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3"), address_of_this_machine()) as server:
        yield server


@pytest.mark.timeout(600)
@pytest.mark.usefixtures("second_node")
def test_runs_go_on_to_the_same_tensors_unless_a_claim_holds_them_to_the_dead_node(namespace, s3, tmp_path):
    a, b = {"name": "a", "config": HELD}, {"name": "b", "podTemplate": PREFERS_THE_WORKER}
    on_s3 = {
        "aggregator": {"podTemplate": PREFERS_THE_WORKER},
        "storage": {"url": "s3://runs/team/", "secretName": "s3"},
    }
    namespace.federate(name="aggregator", **RUNS["aggregator"] | on_s3 | {"sites": [a]})
    for name in ("site", "claim"):
        namespace.federate(name=name, **RUNS[name] | {"sites": [a, b]})
    wait_until(lambda: 'secret "s3" not found' in namespace.degradation("aggregator"))
    secret = {"metadata": {"name": "s3"}, "stringData": s3.environment()}
    namespace.apply({"apiVersion": "v1", "kind": "Secret", **secret})
    for name in RUNS:
        namespace.wait_for_round(1, name)
    assert namespace.fetch(tmp_path / "early", "aggregator")[0]["steps"] == 1
    doomed = namespace.uids("pods", f"--field-selector=spec.nodeName={worker()}")
    survivors = namespace.uids("pods") - doomed
    assert (len(doomed), len(survivors)) == (3, 5)

    with dead_worker():
        killed_at = time.monotonic()
        namespace.let_go("fedkeel.io/site=a")
        for name in ("site", "aggregator"):
            namespace.wait_for("Complete", name)
            print(
                f"The run that lost its {name} had ended {time.monotonic() - killed_at:.0f} s after the kill"
            )
        held = f"Site b is held to the lost node {worker()} by the claim claim-b-"
        wait_until(lambda: held in namespace.degradation("claim"))
        assert doomed | survivors <= namespace.uids("pods")
        said = "\n".join(message for reason, message in namespace.events() if reason == "NodeLost")
        for text in (f"Site b lost its node {worker()}", f"The aggregator lost its node {worker()}", held):
            assert text in said
    namespace.wait_for("Complete", "claim")

    folder = f"team/aggregator-{namespace.get('federation', 'aggregator')['metadata']['uid']}"
    assert namespace.status("aggregator")["storage"] == {"url": f"s3://runs/{folder}"}
    namespace.kubectl("delete", "federation/aggregator", "--cascade=foreground", TIMEOUT)
    for name, options in RUNS.items():
        namespace.fetch(tmp_path / name, name)
        assert_as_if_undisturbed(tmp_path / name, **options)

    s3.bucket().put(f"{folder}/notes.txt", b"mine")
    stored = namespace.kubectl("fedkeel", "runs", "aggregator").stdout.splitlines()[1].split()[0]
    deletion = ("fedkeel", "delete-run", "aggregator", stored, "--yes")
    too_old = namespace.kubectl(*deletion, "--image=localhost/fedkeel:0.1.0", check=False)
    assert "name a newer one with --image" in too_old.stderr
    namespace.kubectl(*deletion)
    assert s3.names(folder) == [f"{folder}/notes.txt"]
