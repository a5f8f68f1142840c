"""Plays a project's run in this process: the real aggregator, sites and learners, over gRPC and TLS.

It is several times quicker than `fedkeel run`, and has no launcher, logs, signals or learners' processes.
"""

import asyncio
import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from unittest.mock import patch

from fedkeel.aggregator.server import Settings, serve
from fedkeel.collaborator.executor import Executor
from fedkeel.collaborator.process.ipc import LearnerSource
from fedkeel.collaborator.session import run_sites
from fedkeel.collaborator.site import Signals
from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import OBSERVER_NAME
from fedkeel.spec.loader import load_federation
from fedkeel.spec.members import members
from fedkeel.status.live import FINAL_PHASES
from fedkeel.tensors.shared_buffer import SharedBuffer
from fedkeel.transport.observer import Observer


class _Host:
    """The sites take turns in one thread, because their learners share this process."""

    def __init__(self, sites, thread):
        self.inboxes = {site: SharedBuffer.create() for site in sites}
        self.outboxes = {site: SharedBuffer.create() for site in sites}
        self._thread = thread
        self._executors = {}

    def is_building(self, site):
        return False

    async def run(self, build, request, is_wanted, on_start):
        on_start()
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._work, build, request)

    async def close(self):
        await asyncio.to_thread(self._thread.shutdown)
        self._executors.clear()
        for buffer in (*self.inboxes.values(), *self.outboxes.values()):
            buffer.close()

    def _work(self, build, request):
        site = request.site
        if site not in self._executors:
            self._executors[site] = Executor(build, self.inboxes[site], self.outboxes[site])
        return self._executors[site].run(request, Signals(lambda: False, lambda: False, lambda: None))


def play(folder, output):
    """Return the last status."""
    with contextlib.chdir(folder), patch("sys.path", list(sys.path)), patch("sys.argv", list(sys.argv)):
        try:
            return asyncio.run(_play(load_federation(folder / "federation.yaml"), folder, output))
        finally:
            sys.path_importer_cache.pop(str(folder), None)
            for path in folder.glob("*.py"):
                sys.modules.pop(path.stem, None)


async def _play(federation, code, output):
    now = datetime.now(UTC)
    authority = Authority.create(now)

    def keys_of(name):
        keys = authority.issue_client(name, now)
        return lambda: keys

    def source_of(site):
        return LearnerSource(
            site=site,
            entrypoint=federation.spec.learner.entrypoint or "",
            command=tuple(federation.spec.learner.command or ()),
            code=code,
            state_dir=output / "sites" / site / "state",
            cache_dir=output / "sites" / site / "cache",
        )

    (output / "store").mkdir(parents=True, exist_ok=True)
    settings = Settings(
        store=output / "store", scratch=output, export=output, listen="127.0.0.1:0", code=code
    )
    own_keys = authority.issue_server(["127.0.0.1"], now)
    async with serve(federation, lambda: own_keys, settings) as server:
        address, sites = f"127.0.0.1:{server.port}", list(members(federation.spec))
        host = _Host(sites, ThreadPoolExecutor(1))
        assert await run_sites(address, [(keys_of(site), source_of(site)) for site in sites], host) == 0
        async with contextlib.aclosing(Observer(address, keys_of(OBSERVER_NAME)).watch()) as statuses:
            status = await anext(statuses)
    assert status.phase in FINAL_PHASES
    return status
