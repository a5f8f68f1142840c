"""Windows and budgets, on a virtual clock."""

import asyncio
from contextlib import ExitStack

import pytest

from fedkeel.aggregator import links
from fedkeel.aggregator.links import Direction, Links
from fedkeel.transport.budget import Budget
from fedkeel.transport.chunks import CHUNK_BYTES
from fedkeel.transport.windows import Window
from tests.simulation.clock import VirtualLoop

MIB = 2**20


def on_virtual_clock(activity):
    with asyncio.Runner(loop_factory=lambda: VirtualLoop(lambda: 0)) as runner:
        return runner.run(activity)


async def share_of_link(budget, bytes_per_second, round_trip_seconds, seconds=20):
    """Receive from a sender that obeys its credits. Return the share of the link used in the second half."""
    loop = asyncio.get_running_loop()
    arrived = asyncio.Queue()
    sent_bytes = 0
    free_at = 0

    def send(credit):
        nonlocal sent_bytes, free_at
        while sent_bytes - credit.received_bytes < credit.window_bytes:
            nbytes = min(credit.window_bytes // 2, CHUNK_BYTES)
            sent_bytes += nbytes
            free_at = max(free_at, loop.time()) + nbytes / bytes_per_second
            loop.call_at(free_at + round_trip_seconds / 2, arrived.put_nowait, nbytes)

    counted_bytes = 0
    with Window("a").call(budget) as credits:
        while loop.time() < seconds:
            if credits.is_due:
                loop.call_later(round_trip_seconds / 2, send, credits.give(0))
            nbytes = await arrived.get()
            credits.note_arrival(nbytes)
            if loop.time() > seconds / 2:
                counted_bytes += nbytes
    return counted_bytes / (bytes_per_second * seconds / 2)


@pytest.mark.parametrize(
    ("bytes_per_second", "round_trip_seconds"), [(125e6, 0.15), (125e6, 0.001), (2e6, 0.6), (1e5, 0.05)]
)
def test_the_window_grows_until_the_link_is_full(bytes_per_second, round_trip_seconds):
    used = on_virtual_clock(share_of_link(Budget.for_receiving(), bytes_per_second, round_trip_seconds))
    assert used > 0.95


@pytest.mark.parametrize(("bytes_per_second", "is_told"), [(23e6, True), (12e6, False), (125e6, False)])
def test_a_transfer_at_the_limit_of_linuxs_default_buffers_says_so(caplog, bytes_per_second, is_told):
    on_virtual_clock(share_of_link(Budget.for_receiving(), bytes_per_second, 0.15))
    assert ("net.ipv4.tcp_wmem" in caplog.text) == is_told


def test_many_slow_links_leave_a_fast_one_its_window():
    async def together():
        budget = Budget.for_receiving()
        slow = [share_of_link(budget, 1e6, 0.03, seconds=10) for _ in range(50)]
        return await asyncio.gather(*slow, share_of_link(budget, 125e6, 0.15, seconds=10))

    assert min(on_virtual_clock(together())) > 0.95


def test_greedy_transfers_stay_within_the_budget_and_end_up_with_equal_parts():
    budget = Budget(64 * MIB)
    with ExitStack() as stack:
        shares = []
        for count in range(1, 65):
            shares.append(stack.enter_context(budget.share()))
            shares[-1].resize(32 * MIB)
            assert budget.held_bytes <= 64 * MIB + count * 2**16
        for _ in range(2):
            sizes = [share.resize(32 * MIB) for share in shares]
        assert set(sizes) == {MIB}
    assert budget.held_bytes == 0


@pytest.mark.parametrize(
    ("rates", "cpu_share", "others_rate", "is_slow"),
    [
        ([12e6], 0.1, 0, True),
        ([150e6], 0.1, 0, False),
        ([12e6], 0.9, 0, False),
        ([12e6], 0.1, 300e6, False),
        ([12e6, 150e6], 0.1, 0, False),
    ],
    ids=["slow", "fast", "busy aggregator", "busy with others", "no longer slow"],
)
def test_a_link_counts_as_slow_only_while_transfers_wait_for_it(
    monkeypatch, rates, cpu_share, others_rate, is_slow
):
    monkeypatch.setattr(links, "process_time", lambda: cpu_share * asyncio.get_running_loop().time())

    async def verdicts():
        known = Links(lambda: None, lambda: None)
        for rate in rates:
            with (
                known.transfer("a", Direction.DOWN, 0) as meter,
                known.transfer("b", Direction.UP, 0) as other,
            ):
                for tenth in range(1, 20):
                    await asyncio.sleep(0.1)
                    other.moved(0, others_rate * tenth / 10)
                    meter.moved(0, rate * tenth / 10)
        return [known.is_slow("a", direction) for direction in Direction]

    assert on_virtual_clock(verdicts()) == [is_slow, is_slow]
