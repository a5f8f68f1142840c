import math
import signal

import pytest

from tests.faults.rig import until


async def test_transfers_that_are_cut_midway_are_resumed_and_counted_once(rig):
    rig.write({"size": 750_000}, compression={}).aggregator()
    # Each is within a transfer of 3 MB: model 0 on its way up and down, an update, and a later model.
    proxy = await rig.proxy(cuts=[("up", 2e6), ("down", 2e6), ("up", 1.5e6), ("down", 1e6), ("up", 4e6)])
    rig.site("a", proxy.port)
    rig.site("b")
    await rig.assert_ends_as_if_undisturbed()
    assert (proxy.cuts, proxy.connections >= 6) == ([], True)


async def test_an_upload_whose_acknowledgement_is_swallowed_is_repeated_and_counted_once(rig):
    rig.write({"size": 3000}, compression={}).aggregator()
    proxy = await rig.proxy(deaf_after_bytes=10_000)
    rig.site("a")
    rig.site("b", proxy.port)
    await rig.status_when(lambda status: status.round == 1)
    await until(lambda: proxy.swallowed_bytes)
    proxy.deaf_after_bytes = math.inf
    proxy.drop_all()
    await rig.assert_ends_as_if_undisturbed()
    assert "Finished training in round 1 (duplicate)" in rig.log("b")


async def test_a_task_goes_on_while_a_proxy_drops_its_idle_connections(rig):
    rig.write({"holdAt": 2, "verbose": True}, sites="a").aggregator()
    proxy = await rig.proxy(idle_seconds=0.5)
    rig.site("a", proxy.port)
    await rig.held("a")
    drops = proxy.idle_drops
    await until(lambda: proxy.idle_drops >= drops + 3)
    rig.let_go()
    await rig.assert_ends_as_if_undisturbed()
    assert rig.log("a").count("began round 2") == 1


async def test_beats_keep_a_long_tasks_connection_open_and_find_a_frozen_site(rig):
    """Finding the frozen one takes longer than the proxy's timeout."""
    rig.write({"holdAt": 2}).aggregator()
    proxy = await rig.proxy(idle_seconds=15)
    rig.site("a", proxy.port)
    frozen = rig.site("b")
    await rig.held("a", "b")
    frozen.send_signal(signal.SIGSTOP)
    await rig.status_when(lambda status: status.message == "Round 2 of 3: waiting for b to connect")
    frozen.send_signal(signal.SIGCONT)
    rig.let_go()
    await rig.assert_ends_as_if_undisturbed()
    assert (proxy.idle_drops, rig.log("a").count("Joined")) == (0, 1)
    await until(lambda: "nothing was heard from b for 25 s" in rig.log("b"))


async def test_a_site_whose_every_handshake_takes_seconds_gets_in(rig):
    rig.write(sites="a").aggregator()
    proxy = await rig.proxy()
    proxy.first_delay_seconds = 4
    rig.site("a", proxy.port)
    await rig.assert_ends_as_if_undisturbed()


async def test_a_slow_link_with_deep_buffers_finishes_its_transfers(request, rig):
    if not request.config.getoption("--heavy"):
        pytest.skip("takes minutes: pass --heavy")
    rig.write({"size": 1_250_000}, compression={}, sites="a", rounds=1).aggregator()
    proxy = await rig.proxy(bytes_per_second=100_000)
    rig.site("a", proxy.port)
    await rig.assert_ends_as_if_undisturbed()
    assert proxy.connections == 1
