"""Aggregator and collaborator processes, started one by one, with nothing that restarts them."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from datetime import UTC, datetime

from safetensors.numpy import load_file

from fedkeel.launcher.ports import reserve_port
from fedkeel.pki.authority import LIFETIME, Authority
from fedkeel.pki.credentials import OBSERVER_NAME
from fedkeel.transport.channels import CallFailed
from fedkeel.transport.observer import Observer
from tests.builders import ROOT, STATEFUL, assert_identical, manifest
from tests.faults.proxy import Proxy
from tests.simulation.schedules import undisturbed

_RESERVED = ExitStack()


def free_port():
    return reserve_port("0.0.0.0", 0, _RESERVED)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


class Rig:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.port = folder, stack, free_port()
        self.sources = {}
        """By the name of a process's log, the folder of another fedkeel for it to run."""
        self._authority, self._now = Authority.create(datetime.now(UTC)), datetime.now(UTC)
        self._authority.issue_server(["127.0.0.1"], self._now).write(folder / "keys/aggregator")
        self._authority.write(folder / "ca")

    def write(self, config=None, learner=None, **options):
        self._options = STATEFUL | {"rounds": 3, **options}
        self._learner, self._config = STATEFUL["learner"] | (learner or {}), config or {}
        gated = self._learner | {"config": self._config | {"gate": str(self.folder)}}
        (self.folder / "f.json").write_text(json.dumps(manifest(**self._options | {"learner": gated})))
        return self

    def keys(self, name):
        return self._authority.issue_client(name, self._now)

    def reissue(self, lifetime=LIFETIME):
        now = datetime.now(UTC)
        self._authority.issue_server(["127.0.0.1"], now, lifetime).write(self.folder / "keys/aggregator")
        for site in "ab":
            self._authority.issue_client(site, now, lifetime).write(self.folder / "keys" / site)
        return now + lifetime

    def aggregator(self, port=None, log="aggregator", store=None):
        arguments = [
            "f.json",
            "--credentials",
            "keys/aggregator",
            "--listen",
            f"127.0.0.1:{port or self.port}",
        ]
        return self._start(
            log,
            "aggregator",
            *arguments,
            *(("--store-url", store) if store else ("--store", "store", "--export", ".")),
            *(("--authority", "ca") if "aggregator" in self._options else ()),
            "--scratch",
            ".",
        )

    def site(self, name, port=None, log=None):
        if not (self.folder / "keys" / name).exists():
            self.keys(name).write(self.folder / "keys" / name)
        return self._start(
            log or name,
            *("collaborator", "--site", name, "--aggregator", f"127.0.0.1:{port or self.port}"),
            *("--credentials", f"keys/{name}", "--entrypoint", self._learner["entrypoint"]),
            *("--code", ROOT / "tests", "--state-dir", f"{name}/state", "--cache-dir", f"{name}/cache"),
        )

    async def proxy(self, **options):
        return await self.stack.enter_async_context(Proxy(self.port, **options))

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    async def held(self, *sites):
        await until(lambda: all((self.folder / f"held-{site}").exists() for site in sites))

    def let_go(self):
        (self.folder / "go").touch()

    async def status_when(self, condition, port=None):
        observer = Observer(f"127.0.0.1:{port or self.port}", lambda: self.keys(OBSERVER_NAME))
        while True:
            with contextlib.suppress(CallFailed):
                async with contextlib.aclosing(observer.watch()) as statuses:
                    async for status in statuses:
                        if condition(status):
                            return status
                        assert status.phase != "Failed", status.message

    def history(self):
        return [json.loads(line) for line in (self.folder / "history.jsonl").read_text().splitlines()]

    async def assert_ends_as_if_undisturbed(self, port=None):
        """The undisturbed run is a simulated one, which also holds the simulation to the real thing."""
        await self.status_when(lambda status: status.phase == "Succeeded", port)
        config = {name: value for name, value in self._config.items() if name != "holdAt"}
        options = self._options | {"learner": self._learner | {"config": config | {"verbose": False}}}
        options.pop("aggregator", None)
        expected = await asyncio.to_thread(undisturbed, json.dumps(options))
        (self.folder / "expected").write_bytes(expected.files["last.safetensors"])
        assert_identical(load_file(self.folder / "last.safetensors"), load_file(self.folder / "expected"))
        assert [(line["round"], line["sites"]) for line in self.history()] == [
            (line["round"], line["sites"]) for line in expected.history
        ]

    def _start(self, log, *arguments):
        with (self.folder / f"{log}.log").open("ab") as file:
            process = subprocess.Popen(
                [sys.executable, "-m", "fedkeel", *arguments],
                cwd=self.folder,
                env=os.environ | ({"PYTHONPATH": str(self.sources[log])} if log in self.sources else {}),
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.stack.callback(_end, process)
        return process


def _end(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
