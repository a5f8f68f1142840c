"""Windows and budgets, on a virtual clock."""

import asyncio
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from fedkeel.aggregator import links
from fedkeel.aggregator.links import Direction, Links
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import StoredBundle
from fedkeel.transport.budget import Budget
from fedkeel.transport.content import Content
from fedkeel.transport.sending import Sender
from fedkeel.transport.windows import Window
from tests.simulation.clock import VirtualLoop

MIB = 2**20


def on_virtual_clock(activity):
    with asyncio.Runner(loop_factory=lambda: VirtualLoop(lambda: 0)) as runner:
        return runner.run(activity)


class Zeros:
    """A region of any size."""

    def read(self, offset, nbytes):
        return np.zeros(nbytes, np.uint8)


async def share_of_link(budget, bytes_per_second, round_trip_seconds, seconds=12, window=None):
    """Run a real sender against real credits. Return the share of the link used in the second half."""
    loop = asyncio.get_running_loop()
    began_at = loop.time()
    free_at = began_at
    arrived = asyncio.Queue()
    credited = asyncio.Queue()

    async def write(chunk):
        nonlocal free_at
        free_at = max(free_at, loop.time()) + len(chunk) / bytes_per_second
        loop.call_at(free_at + round_trip_seconds / 2, arrived.put_nowait, len(chunk))
        return True

    async def send():
        layout = BundleLayout.of([TensorInfo("w", "uint8", (2**40,))])
        with Budget.for_sending().share() as share:
            sender = Sender(
                Content.of_bundle(StoredBundle(layout, Zeros())), None, await credited.get(), share
            )
            while await sender.send(write):
                sender.credit = await credited.get()

    sending = asyncio.create_task(send())
    counted_bytes = 0
    with (window or Window("a")).call(budget) as credits:
        while loop.time() < began_at + seconds:
            if credits.is_due:
                loop.call_later(round_trip_seconds / 2, credited.put_nowait, credits.give(0))
            nbytes = await arrived.get()
            credits.note_arrival(nbytes)
            if loop.time() > began_at + seconds / 2:
                counted_bytes += nbytes
    sending.cancel()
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


def test_stalled_transfers_leave_a_fast_link_its_window():
    async def beside_stalled():
        budget = Budget.for_receiving()
        with budget.share() as one, budget.share() as other:
            one.resize(32 * MIB)
            other.resize(32 * MIB)
            return await share_of_link(budget, 125e6, 0.15)

    assert on_virtual_clock(beside_stalled()) > 0.95


def test_one_break_does_not_hold_a_link_back_for_good():
    async def after_a_break():
        budget = Budget.for_receiving()
        window = Window("a")
        with suppress(TimeoutError):
            await asyncio.wait_for(share_of_link(budget, 125e6, 0.15, window=window), 2.5)
        return await share_of_link(budget, 125e6, 0.15, window=window)

    assert on_virtual_clock(after_a_break()) > 0.95


async def test_greedy_transfers_stay_within_the_budget_and_end_up_with_equal_parts():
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


def test_one_hiccup_does_not_make_a_link_slow_for_good(monkeypatch):
    monkeypatch.setattr(links, "process_time", lambda: 0)

    async def verdicts():
        known = Links(lambda: None, lambda: None)
        found = []
        for seconds in (1, 0.1, 0.1, 0.1, 0.1):
            with known.transfer("a", Direction.UP, 0) as meter:
                await asyncio.sleep(seconds)
                meter.moved(0, 10e6)
            found.append(known.is_slow("a", Direction.UP))
        return found

    assert on_virtual_clock(verdicts()) == [True, True, True, True, False]
