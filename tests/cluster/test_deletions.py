import random
import re
from datetime import datetime

import pytest

from tests.builders import STATEFUL, wait_until
from tests.cluster.kube import AGGREGATOR
from tests.cluster.undisturbed import assert_as_if_undisturbed

ABRUPT = ("--force", "--grace-period=0")


@pytest.mark.alone
@pytest.mark.timeout(900)
def test_deleting_pods_and_the_operator_again_and_again_changes_nothing(request, system, namespace, tmp_path):
    """The run has no end in sight until the deletions are over, so each of them falls within it."""
    waves, chance = 8 if request.config.getoption("--heavy") else 2, random.Random(0)
    options = STATEFUL | {"learner": STATEFUL["learner"] | {"config": {"seconds": 0.5}}}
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
    wait_for_progress(namespace, system)
    namespace.kubectl("delete", "services,configmaps,jobs", AGGREGATOR)
    rounds = wait_for_progress(namespace, system)
    namespace.federate(**options, rounds=rounds + 2)
    namespace.wait_for("Complete")
    rounds = namespace.status()["round"]
    print(f"{3 * waves} deletions in {rounds} rounds")

    namespace.fetch(tmp_path)
    assert_as_if_undisturbed(tmp_path, **STATEFUL, rounds=rounds)


def seconds_to_join(namespace):
    log = namespace.kubectl("logs", AGGREGATOR, "--tail=-1").stdout
    stamps = (re.search(f"(.*) INFO .*{text}", log)[1] for text in ("is listening", "a joined", "b joined"))
    listening, *joined = map(datetime.fromisoformat, stamps)
    return (max(joined) - listening).total_seconds()


def wait_for_progress(namespace, system):
    """Until the deleted pods are gone, and a round has been committed since."""
    for place in (namespace, system):
        wait_until(lambda: not any("deletionTimestamp" in pod["metadata"] for pod in place.read("pods")))  # noqa: B023
    for _ in range(2):
        namespace.wait_for_round(namespace.status().get("round", 0) + 1)
    return namespace.status()["round"]
