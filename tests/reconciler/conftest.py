import fcntl
import os
import shutil
import subprocess
import sys

import pytest

from tests.builders import ROOT, wait_until
from tests.reconciler.consortium import Host
from tests.reconciler.control_plane import TOOLS
from tests.reconciler.world import World


@pytest.fixture(scope="session")
def kubeconfig(tmp_path_factory, worker_id):
    """All of xdist's workers share one control plane, which lasts as long as the process that leads them."""
    if not all(map(shutil.which, TOOLS)):
        pytest.skip("needs an API server: run make cluster-tools")
    own, is_alone = tmp_path_factory.getbasetemp(), worker_id == "master"
    (folder := (own if is_alone else own.parent) / "control-plane").mkdir(exist_ok=True)
    with (folder / "log").open("a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        if not (folder / "kubeconfig").exists():
            command = [
                "-m",
                "tests.reconciler.control_plane",
                folder,
                str(os.getpid() if is_alone else os.getppid()),
            ]
            keeper = subprocess.Popen([sys.executable, *command], cwd=ROOT, stdout=log, stderr=log)
            wait_until(lambda: (folder / "kubeconfig").exists() or keeper.poll() is not None)
        fcntl.flock(log, fcntl.LOCK_UN)
    assert (folder / "kubeconfig").exists(), (folder / "log").read_text()
    return folder / "kubeconfig"


@pytest.fixture
def world(kubeconfig):
    world = World(kubeconfig)
    yield world
    # pytest shows this only for a test that failed.
    print(world.describe())
    world.close()


@pytest.fixture
def host(world):
    host = Host(world)
    yield host
    host.close()
