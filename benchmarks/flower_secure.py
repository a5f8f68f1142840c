"""Runs flower_app.py, which uses SecAgg+, and checks the outcome.

SecAgg+ does not run on `start_server`, which systems.py uses. Flower's simulation engine would do, but its
Ray asks the clouds' metadata services where it is, even with its usage statistics off.
"""

import json
import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import psutil

import systems
from fedkeel.pki.authority import Authority
from workload import Workload

_APP = """
[project]
name = "benchmark"
version = "1.0.0"
description = "A workload of fedkeel's benchmarks"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "fedkeel"

[tool.flwr.app.components]
serverapp = "flower_app:server"
clientapp = "flower_app:client"

[tool.flwr.app.config]
workload = '{workload}'
secagg = '{secagg}'
folder = '{folder}'
"""
_CONNECTION = """
[superlink]
default = "benchmark"

[superlink.benchmark]
address = "{address}"
root-certificates = '{folder}/ca.crt'
"""


@dataclass(frozen=True)
class Outcome:
    """What one run on Flower gave."""

    round_seconds: list[float]
    largest_error: float


def in_one_process(workload: Workload, python: Path, secagg: Mapping[str, float]) -> Outcome:
    """Run Flower's workflow and mod with no engine, so that only their own work is timed.

    `secagg` has the arguments of SecAggPlusWorkflow.
    """
    with systems.new_folder() as folder, ExitStack() as stack:
        config = json.dumps(_run_config(folder, workload, secagg))
        command = [python, systems.HERE / "flower_in_process.py", config]
        environment = systems.FLOWER_ENVIRONMENT | {"FLWR_HOME": str(folder)}
        systems.require_success(systems.start(stack, command, environment, folder / "log"), folder / "log")
        return _checked_outcome(folder, workload)


def deployed(workload: Workload, python: Path, secagg: Mapping[str, float]) -> Outcome:
    """Run Flower's deployment engine with TLS: a SuperLink, and a SuperNode for each site."""
    with systems.new_folder() as folder, ExitStack() as stack:
        now = datetime.now(UTC)
        Authority.create(now).issue_server([systems.LOOPBACK], now).write(folder)
        address = systems.free_address(systems.LOOPBACK)
        _write_app(folder, workload, secagg)
        (folder / "flwr").mkdir()
        (folder / "flwr/config.toml").write_text(_CONNECTION.format(address=address, folder=folder))

        def start(name: str, program: str, *flags: object) -> psutil.Popen:
            environment = systems.FLOWER_ENVIRONMENT | {
                "FLWR_HOME": str(folder / name),
                "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
            }
            process = systems.start(stack, [program, *flags], environment, folder / "log")
            stack.callback(_end_children, process)
            return process

        link = start(
            "link",
            "flower-superlink",
            *_listening_on(address),
            f"--ssl-ca-certfile={folder}/ca.crt",
            f"--ssl-certfile={folder}/tls.crt",
            f"--ssl-keyfile={folder}/tls.key",
            "--disable-runtime-dependency-installation",
        )
        systems.wait_until_listening(link)
        for site in range(workload.sites):
            start(
                f"node-{site}",
                "flower-supernode",
                *_listening_on(systems.free_address(systems.LOOPBACK)),
                f"--superlink={address}",
                f"--root-certificates={folder}/ca.crt",
            )
        systems.require_success(start("flwr", "flwr", "run", folder / "app", "--stream"), folder / "log")
        return _checked_outcome(folder, workload)


def _run_config(folder: Path, workload: Workload, secagg: Mapping[str, float]) -> dict[str, str]:
    return {"workload": json.dumps(asdict(workload)), "secagg": json.dumps(secagg), "folder": str(folder)}


def _checked_outcome(folder: Path, workload: Workload) -> Outcome:
    # `flwr run` succeeds even if the app fails.
    if not (folder / "seconds.json").exists():
        sys.exit((folder / "log").read_text())
    seconds = json.loads((folder / "seconds.json").read_text())
    with np.load(folder / "last.npz") as last:
        workload.check(last)
        return Outcome(seconds, workload.largest_error(last))


def _write_app(folder: Path, workload: Workload, secagg: Mapping[str, float]) -> None:
    app = folder / "app"
    app.mkdir()
    for name in ("flower_app.py", "workload.py"):
        shutil.copy(systems.HERE / name, app)
    (app / "pyproject.toml").write_text(_APP.format(**_run_config(folder, workload, secagg)))


def _listening_on(address: str) -> list[str]:
    host, port = address.split(":")
    return [f"--host={host}", f"--port={port}"]


def _end_children(process: psutil.Popen) -> None:
    """End what a SuperLink or a SuperNode has started, so that it takes no time from the next run."""
    if process.poll() is None:
        for child in process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
