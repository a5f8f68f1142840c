import json
import random
import re
import sys
from datetime import datetime

import pytest

from tests.builders import ROOT, STATEFUL, manifest, wait_until
from tests.cluster.kube import call

AGGREGATOR = "--selector=app.kubernetes.io/component=aggregator"
ABRUPT = ("--force", "--grace-period=0")


@pytest.mark.alone
@pytest.mark.timeout(900)
def test_deleting_pods_and_the_operator_again_and_again_changes_nothing(request, system, namespace, tmp_path):
    """The run has no end in sight until the deletions are over, so each of them falls within it."""
    waves, chance = 8 if request.config.getoption("--heavy") else 2, random.Random(0)
    options = STATEFUL | {"learner": STATEFUL["learner"] | {"config": {"seconds": 0.2}}}
    namespace.federate(**options, rounds=1_000_000)
    for wave in range(waves):
        wait_for_progress(namespace, system)
        print(f"The sites joined within {seconds_to_join(namespace):.1f} s of the aggregator's listening")
        site = f"--selector=fedkeel.io/site={'abba'[wave % 4]}"
        victims = [(namespace, AGGREGATOR), (namespace, site), (system, "--all")]
        for number, (place, pods) in enumerate(chance.sample(victims, 3)):
            done = place.kubectl("delete", "pods", pods, "--wait=false", *ABRUPT * (wave % 2))
            assert "deleted" in done.stdout
            if number == wave % 3:
                wait_for_progress(namespace, system)
    rounds = wait_for_progress(namespace, system)
    namespace.federate(**options, rounds=rounds + 5)
    namespace.wait_for("Complete")
    rounds = namespace.status()["round"]
    print(f"{3 * waves} deletions in {rounds} rounds")

    pods, local = tmp_path / "pods", tmp_path / "local"
    namespace.kubectl("fedkeel", "fetch", "test", "--output", pods)
    (tmp_path / "learners.py").write_text((ROOT / "tests/learners.py").read_text())
    (tmp_path / "f.json").write_text(json.dumps(manifest(**STATEFUL, rounds=rounds)))
    call(sys.executable, "-m", "fedkeel", "run", tmp_path / "f.json", "--output", local)
    for name in ("last.safetensors", "best.safetensors"):
        assert (pods / name).read_bytes() == (local / name).read_bytes()
    assert results(pods) == results(local)
    assert [round for round, _ in results(pods)] == list(range(rounds + 1))


def seconds_to_join(namespace):
    log = namespace.kubectl("logs", AGGREGATOR, "--tail=-1").stdout
    stamps = (re.search(f"(.*) INFO .*{text}", log)[1] for text in ("is listening", "a joined", "b joined"))
    listening, *joined = map(datetime.fromisoformat, stamps)
    return (max(joined) - listening).total_seconds()


def results(folder):
    lines = map(json.loads, (folder / "history.jsonl").read_text().splitlines())
    return [(line["round"], line["sites"]) for line in lines]


def wait_for_progress(namespace, system):
    """Until the deleted pods are gone, and a round has been committed since."""
    for place in (namespace, system):
        wait_until(lambda: not any("deletionTimestamp" in pod["metadata"] for pod in place.get("pods")))  # noqa: B023
    for _ in range(2):
        before = namespace.status().get("round", 0)
        wait_until(lambda: namespace.status().get("round", 0) > before)  # noqa: B023
    return namespace.status()["round"]
