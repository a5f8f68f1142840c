"""Kills the processes of a run whose slow links keep breaking, so its transfers are packed and resumed."""

import asyncio
import random
import signal
from collections import Counter
from contextlib import AsyncExitStack

from tests.faults.rig import Rig, until

_TRAINED = 150_000
_FROZEN = 350_000
_MODEL_BYTES = 4 * (_TRAINED + _FROZEN)


async def trial(folder, kills, seed):
    """Return what was done to whom. The run has to end like an undisturbed one."""
    chance = random.Random(seed)
    struck = Counter()
    async with AsyncExitStack() as stack:
        rig = Rig(folder, stack)
        # The last rounds wait until the killing is over, and then show that the differences are back.
        rounds = kills + 4
        config = {"size": _TRAINED, "frozen": _FROZEN, "holdAt": rounds - 2}
        rig.write(config, learner={"maxAttempts": 100}, compression={}, rounds=rounds)
        cuts = [(chance.choice(["up", "down"]), chance.uniform(0.5e6, 1.5e6)) for _ in range(999)]
        proxy = await rig.proxy(bytes_per_second=1e6, cuts=[("up", 1e6), ("down", 1e6), *cuts])
        starts = {"aggregator": rig.aggregator}
        starts |= {site: lambda site=site: rig.site(site, proxy.port) for site in "ab"}
        processes = {name: start() for name, start in starts.items()}
        await rig.status_when(lambda status: status.round >= 1)
        for _ in range(kills):
            # Strike after a random number of bytes, which is mostly in the middle of a transfer.
            target = proxy.passed_bytes.total() + chance.uniform(0, _MODEL_BYTES)
            await until(lambda: proxy.passed_bytes.total() > target or any(folder.glob("held-*")))  # noqa: B023
            name = chance.choice(["aggregator", "aggregator", "a", "b"])
            processes[name].send_signal(signal.SIGKILL)
            await asyncio.to_thread(processes[name].wait)
            processes[name] = starts[name]()
            struck["SIGKILL", "aggregator" if name == "aggregator" else "site"] += 1
        rig.let_go()
        await rig.assert_ends_as_if_undisturbed()
        logs = rig.log("a") + rig.log("b")
        assert "Resuming the upload" in logs
        assert "Resuming the download" in logs
        assert "fetched again" not in logs
        assert "has to start again" not in logs
        for direction in ("bytesUp", "bytesDown"):
            assert min(line[direction] for line in rig.history()[1:]) < _MODEL_BYTES
    return struck
