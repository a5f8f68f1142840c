"""One simulated run: its processes, what restarts them, and what befalls them."""

import asyncio
import logging
import re
import uuid
from contextlib import ExitStack, suppress
from unittest.mock import AsyncMock, patch

from fedkeel.aggregator import links, server
from fedkeel.aggregator.metrics import RunMetrics
from fedkeel.collaborator import session
from fedkeel.collaborator.executor import Executor
from fedkeel.collaborator.process.ipc import LearnerSource, layout_from
from fedkeel.collaborator.site import Signals
from fedkeel.pki.credentials import OBSERVER_NAME
from fedkeel.spec.members import members
from fedkeel.status.live import FINAL_PHASES
from fedkeel.tensors.shared_buffer import SharedBuffer
from fedkeel.transport import budget, chunks, observer, site_client, windows
from fedkeel.transport.channels import CallFailed
from tests.simulation.clock import Life, VirtualLoop
from tests.simulation.disk import Disk
from tests.simulation.network import Network
from tests.simulation.promises import AGGREGATOR, Broken, Watch

_PATIENCE_SECONDS = 5000


class _Host:
    """The real executor, with no process of its own."""

    def __init__(self, sites, watch):
        (site,) = sites
        self._watch = watch
        self.inboxes, self.outboxes = {site: SharedBuffer.create()}, {site: SharedBuffer.create()}
        self._executor = None

    def is_building(self, site):
        return False

    async def run(self, build, request, is_wanted, on_start):
        self._executor = self._executor or Executor(build, *self.inboxes.values(), *self.outboxes.values())
        on_start()
        signals = Signals(lambda: False, lambda: False, lambda: None)
        work = asyncio.get_running_loop().run_in_executor(self, self._executor.run, request, signals)
        try:
            done = await asyncio.shield(work)
        except asyncio.CancelledError:
            # The abort comes too late for the learner to see, so its state is saved all the same.
            await asyncio.wait([work])
            raise
        if build.masking and done.report.has_tensors:
            nbytes = layout_from(done.layout).nbytes if done.layout else 0
            self._watch.uploads(
                request.site, request.order, self.outboxes[request.site].view(nbytes).tobytes()
            )
        return done

    async def close(self):
        for buffer in (*self.inboxes.values(), *self.outboxes.values()):
            buffer.close()


class World:
    def __init__(self, federation, faults, folder):
        self._federation, self._faults, self.folder = federation, faults, folder
        self._sites = list(members(federation.spec))
        self._disk = Disk(folder, faults.random, self._before_call, lambda path: self._watch.exported(path))
        self._watch = Watch(folder, self._disk, faults, self._fail)
        self._network = Network(faults, self._watch.answered, self._watch.call_ended, self._fail)
        self._lives, self._all_lives = {}, []
        self._staging_bytes = faults.random.choice([0, 2**20])
        self._chunk_bytes = 2**20 if faults.is_calm else faults.random.choice([128, 2**20])
        self._cpu_share = 1 if faults.is_calm else faults.random.choice([0, 0, 1])

    def _process_time(self):
        return self._cpu_share * asyncio.get_running_loop().time()

    def run(self):
        """Return the last status, or raise Broken."""
        random, network = self._faults.random, self._network
        for name in ("store", *(f"{site}/cache" for site in self._sites)):
            (self.folder / name).mkdir(parents=True)
        with ExitStack() as stack:
            for replacement in (
                patch.object(server, "bind_server", network.bind_server),
                patch.object(site_client, "open_channel", network.open_channel),
                patch.object(observer, "open_channel", network.open_channel),
                patch.object(session, "LearnerHost", lambda sites: _Host(sites, self._watch)),
                patch.object(session.Renewer, "wait_while_expired", AsyncMock()),
                patch.object(chunks, "CHUNK_BYTES", self._chunk_bytes),
                patch.object(windows, "_FIRST_WINDOW_BYTES", self._chunk_bytes),
                patch.object(windows, "_MIN_WINDOW_BYTES", 128),
                patch.object(budget, "_MIN_SHARE_BYTES", self._chunk_bytes),
                # An idle aggregator takes the delays of calls for slow links, and a busy one does not.
                patch.object(links, "process_time", self._process_time),
                patch.object(uuid, "uuid4", lambda: uuid.UUID(int=random.getrandbits(128))),
                patch.object(RunMetrics, "show", self._spy(RunMetrics.show, lambda r: r.progress.round)),
                patch.object(
                    RunMetrics, "count_round", self._spy(RunMetrics.count_round, lambda line: line.round)
                ),
                self._disk.installed(),
            ):
                stack.enter_context(replacement)
            logging.disable()
            stack.callback(logging.disable, logging.NOTSET)
            runner = stack.enter_context(asyncio.Runner(loop_factory=lambda: VirtualLoop(self._faults.delay)))
            return runner.run(self._main())

    def _spy(self, method, round_of):
        def spied(metrics, value):
            if not Life.current().dead:
                self._watch.publish(round_of(value), "a metric")
            method(metrics, value)

        return spied

    async def _main(self):
        self._outcome = asyncio.get_running_loop().create_future()
        keepers = [asyncio.create_task(self._keep_running(name)) for name in (AGGREGATOR, *self._sites)]
        keepers.append(asyncio.create_task(self._make_trouble()))
        self._start(OBSERVER_NAME, self._observe())
        try:
            return await asyncio.wait_for(self._outcome, _PATIENCE_SECONDS)
        except TimeoutError:
            raise Broken(
                2, f"the run never ends: {self._watch.status and self._watch.status.message}"
            ) from None
        finally:
            for task in keepers:
                task.cancel()
            for life in self._all_lives:
                life.kill()

    def _fail(self, error):
        if not self._outcome.done():
            self._outcome.set_exception(error)

    def _start(self, name, activity):
        life = self._lives[name] = Life(name, activity)
        self._all_lives.append(life)
        life.task.add_done_callback(self._fail_if_it_raised)
        return life

    def _fail_if_it_raised(self, task):
        if not task.cancelled() and task.exception():
            self._fail(task.exception())

    async def _observe(self):
        link = observer.Observer("", lambda: OBSERVER_NAME)
        while True:
            with suppress(CallFailed):
                async for status in link.watch():
                    if status.phase in FINAL_PHASES and not self._outcome.done():
                        self._outcome.set_result(status)
            await asyncio.sleep(1)

    async def _keep_running(self, name):
        random = self._faults.random
        while True:
            life = self._start(name, self._aggregate() if name == AGGREGATOR else self._collaborate(name))
            life.replaced = asyncio.get_running_loop().create_future()
            await asyncio.wait([life.task, life.replaced], return_when=asyncio.FIRST_COMPLETED)
            if life.replaced.done():
                continue
            life.kill()
            is_long = random.random() < 0.2
            await asyncio.sleep(40 if is_long else self._faults.delay())
            long_ago = asyncio.get_running_loop().time() - 30
            copies = (other for other in self._all_lives if other.machine == name)
            # A message that was held up may arrive well after its sender's death.
            is_silent = name != AGGREGATOR and self._network.last_arrivals.get(name, 0) < long_ago
            if is_silent and all(other.dead and other.died_at < long_ago for other in copies):
                self._watch.has_been_away(name)

    async def _aggregate(self):
        folder = self.folder
        settings = server.Settings(
            store=folder / "store",
            scratch=folder,
            export=folder,
            listen="",
            staging_bytes=self._staging_bytes,
        )
        async with server.serve(self._federation, lambda: AGGREGATOR, settings) as running:
            await running.finished

    async def _collaborate(self, site):
        entrypoint = f"tests.{self._federation.spec.learner.entrypoint}"
        state, cache = self.folder / site / "state", self.folder / site / "cache"
        source = LearnerSource(site=site, entrypoint=entrypoint, code=None, state_dir=state, cache_dir=cache)
        await session.run_sites("", [(lambda: site, source)])

    async def _make_trouble(self):
        """Between system calls too: kill a process, stop it gently, or freeze a site and start its twin."""
        random, loop = self._faults.random, asyncio.get_running_loop()
        for _ in range(0 if self._faults.is_calm else random.choice([0, 2, 6])):
            await asyncio.sleep(random.uniform(0, 8))
            life = self._lives[random.choice([AGGREGATOR, *self._sites])]
            kind = random.choice(["kill", "terminate", "twin"][: 2 if life.machine == AGGREGATOR else 3])
            if life.dead or life.task.done() or life.replaced.done():
                continue
            self._faults.note(kind, life.machine)
            if kind == "kill":
                self._crash(life)
            elif kind == "terminate":
                life.task.cancel()
            else:
                life.frozen_until = loop.time() + random.uniform(0, 30)
                life.replaced.set_result(None)

    def _before_call(self, life, call, path):
        def what():
            name = path.removeprefix(str(self.folder)).lstrip("/") or "."
            return f"{life.machine}, before {call} {re.sub(r'[0-9a-f]{8,}([-.][0-9a-f]{8,})?', '*', name)}"

        if self._faults.strikes("aggregator crash" if life.machine == AGGREGATOR else "site crash", what):
            self._crash(life)
        elif life.machine not in self._disk.full and self._faults.strikes("full disk", what):
            self._disk.full.add(life.machine)
            seconds = self._faults.random.uniform(0, 10)
            asyncio.get_running_loop().call_later(seconds, self._disk.full.discard, life.machine)

    def _crash(self, life):
        life.kill()
        if self._faults.strikes("power cut", life.machine):
            for other in self._all_lives:
                if other.machine == life.machine:
                    other.kill()
            self._disk.cut_power(life.machine)
