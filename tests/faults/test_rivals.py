"""Two of what there should be one of."""

import os
import signal

import psutil

from fedkeel.process import Exit
from tests.builders import wait_until
from tests.faults.rig import free_port, until


async def test_of_two_aggregators_on_one_store_the_loser_exits_and_harms_nothing(rig):
    loser = rig.write({"holdAt": 2}, sites="a", rounds=2).aggregator(log="loser")
    stale_site = rig.site("a", log="stale")
    await rig.held("a")
    for process in (loser, stale_site):
        os.killpg(process.pid, signal.SIGSTOP)
    rig.let_go()
    rig.aggregator(port := free_port())
    rig.site("a", port)
    await rig.assert_ends_as_if_undisturbed(port)
    for process in (loser, stale_site):
        os.killpg(process.pid, signal.SIGCONT)
    await until(lambda: loser.poll() is not None)
    assert (loser.returncode, "another aggregator has committed" in rig.log("loser")) == (Exit.RETRY, True)
    await rig.assert_ends_as_if_undisturbed(port)


async def test_a_frozen_copy_of_a_site_that_wakes_leaves_and_spares_its_successors_state(rig):
    aggregator = rig.write({"holdAt": 1}, sites="a", rounds=4).aggregator()
    older = rig.site("a", log="older")
    await rig.held("a")
    os.killpg(older.pid, signal.SIGSTOP)
    rig.let_go()
    rig.site("a")
    await rig.assert_ends_as_if_undisturbed()
    # The learner's process wakes first, so it saves its stale round before it can be aborted.
    (learner,) = psutil.Process(older.pid).children()
    learner.resume()
    await until((rig.folder / "a/state/optimizer/00000001.safetensors").exists)
    older.send_signal(signal.SIGCONT)
    await until(lambda: older.poll() is not None)
    assert (older.returncode, "a newer copy of a has joined" in rig.log("older")) == (Exit.RETRY, True)
    aggregator.kill()
    aggregator.wait()
    rig.write({"holdAt": 1}, sites="a", rounds=5).aggregator()
    rig.site("a")
    await rig.assert_ends_as_if_undisturbed()


def test_a_run_waits_for_the_processes_that_a_killed_launcher_left(project):
    first = project.write(config={"holdAt": 2}).start()
    project.wait_until_held("a", "b")
    (orphan,) = project.processes("aggregator")
    orphan.suspend()
    first.kill()
    first.communicate()
    project.let_go()
    second = project.start()
    assert "Waiting for the processes of an earlier run in out to end" in second.stdout.readline()
    orphan.resume()
    second.wait()
    wait_until(lambda: not project.processes())
    project.finish(second)
    assert [line["round"] for line in project.history()] == [0, 1, 2]
