import asyncio
import os
import signal

import pytest

from tests.builders import STATEFUL, assert_identical
from tests.faults import link_kills
from tests.faults.kills import trial
from tests.faults.rig import until


def test_random_kills_change_nothing(tmp_path):
    """`trial` asserts that the models and the history equal an undisturbed run's."""
    trial(tmp_path, kills=4, kills_per_run=4, seed=0)


async def test_kills_during_packed_and_resumed_transfers_change_nothing(tmp_path):
    """`trial` asserts that too, and that transfers were packed and resumed."""
    await link_kills.trial(tmp_path, kills=2, seed=0)


async def test_an_aggregator_killed_while_saving_resumes_from_the_last_whole_commit(rig):
    aggregator = rig.write({"size": 2_000_000}, sites="a", rounds=6, compression={}).aggregator()
    rig.site("a")
    await rig.status_when(lambda status: status.round >= 1)
    while True:
        aggregator.send_signal(signal.SIGSTOP)
        os.waitpid(aggregator.pid, os.WUNTRACED)
        if drafts := list(rig.folder.glob("store/models/*.draft")):
            break
        assert not (rig.folder / "store/commits/00000006.json").exists(), "no save was caught"
        aggregator.send_signal(signal.SIGCONT)
        await asyncio.sleep(0.001)
    aggregator.kill()
    aggregator.wait()
    rig.aggregator()
    status = await rig.status_when(lambda _: True)
    assert (status.resumed_round, status.warnings) == (int(drafts[0].name[:8]) - 1, [])
    await rig.assert_ends_as_if_undisturbed()
    assert {path.suffix for path in rig.folder.glob("store/models/*")} == {".safetensors"}


async def test_a_site_that_starts_first_waits_and_one_that_restarts_gets_its_work(rig):
    site = rig.write({"holdAt": 2}, sites="a").site("a")
    await until(lambda: "Waiting for the aggregator" in rig.log("a"))
    rig.aggregator()
    await rig.held("a")
    site.kill()
    await rig.status_when(lambda status: status.message == "Round 2 of 3: waiting for a to connect")
    rig.let_go()
    rig.site("a")
    await rig.assert_ends_as_if_undisturbed()


async def test_a_site_that_crash_loops_is_named_and_a_deadline_lets_the_other_go_on(rig):
    sites = ["a", {"name": "b", "config": {"fault": "kill the site"}}]
    options = {"learner": {"entrypoint": "learners:Faulty", "optimizerState": "Reset"}, "sites": sites}
    aggregator = rig.write(**options).aggregator()
    rig.site("a")
    for _ in range(3):
        looping = rig.site("b")
        await until(lambda: looping.poll() is not None)  # noqa: B023
    status = await rig.status_when(lambda status: status.message == "Round 1 of 3: waiting for b to connect")
    assert "training in round 1: its process keeps ending" in status.collaborators.sites[1].problem
    aggregator.kill()
    aggregator.wait()
    rig.write(**options, participation={"deadlineSeconds": 0.5}).aggregator()
    await rig.status_when(lambda status: status.phase == "Succeeded")
    outcomes = [[tasks["train"]["outcome"] for tasks in line["sites"].values()] for line in rig.history()[1:]]
    assert outcomes == [["ok", "late"]] * 3


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("commits/*", lambda content: content[:100]),
        ("models/*state.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1])),
    ],
    ids=["truncated record", "altered state"],
)
def test_a_run_falls_back_from_a_damaged_commit_says_so_and_ends_the_same(project, pattern, damage):
    project.write(**STATEFUL, rounds=3).play()
    expected = project.model()
    newest = max((project.output / "store").glob(pattern))
    newest.write_bytes(damage(newest.read_bytes()))
    (project.output / "last.safetensors").unlink()
    assert f"fell back to round {3 if 'commits' in pattern else 2}" in project.play()
    assert_identical(project.model(), expected)
    assert [line["round"] for line in project.history()] == [0, 1, 2, 3]
