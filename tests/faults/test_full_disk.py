"""A small tmpfs in a mount namespace of the test's own, which the test fills and frees."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.builders import ROOT, STATEFUL, assert_identical

_UNSHARE = ["unshare", "--map-root-user", "--mount"]
pytestmark = pytest.mark.skipif(
    not os.environ.get("FEDKEEL_NO_SKIPS")
    and (not shutil.which("unshare") or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode),
    reason="needs a mount namespace",
)


@pytest.mark.parametrize(
    ("small", "message"),
    [
        ("out/store", "Round 2 of 3: waiting for free space to save the round (No space left on device)"),
        ("out/sites/b", "Round 2 of 3: waiting for free space on the disk of b"),
        ("out", "Round 2 of 3: waiting for free space on the disk of"),
    ],
    ids=["the store's", "a site's", "everyone's"],
)
def test_a_full_disk_is_waited_out_and_changes_nothing(project, small, message):
    learner = STATEFUL["learner"] | {
        "config": {"size": 100_000, "verbose": True, "holdAt": 2, "gate": str(project.folder)}
    }
    project.write(**STATEFUL | {"learner": learner}, rounds=3)
    (project.folder / small).mkdir(parents=True)
    script = f'mount -t tmpfs -o size=20m tmpfs {small} && "$@" && cp -r out kept'
    project.command = [*_UNSHARE, "sh", "-c", script, "sh", *project.command]
    process = project.start()
    project.wait_until_held("a", "b")
    ballast = Path(f"/proc/{process.pid}/root{project.folder}", small, "ballast")
    with contextlib.suppress(OSError):
        ballast.write_bytes(bytes(20 * 2**20))
    project.let_go()
    assert any(message in line for line in process.stdout)
    ballast.unlink()
    project.finish(process)

    project.output = project.folder / "kept"
    found, history = project.model(), project.history()
    project.output = project.folder / "calm"
    project.play()
    assert_identical(found, project.model())
    assert [line["sites"] for line in history] == [line["sites"] for line in project.history()]


LEFTOVERS = """
import contextlib, sys
from pathlib import Path
import numpy as np
from fedkeel.collaborator.state import SiteState
from fedkeel.storage.commits import CommitLog
from fedkeel.storage.folder import Folder
from tests.storage.test_commits import commit

root, model = Path(sys.argv[1]), {"w": np.zeros(2**20, np.uint8)}
if sys.argv[2] == "site":
    for round in (1, 2, 3, 3):
        SiteState(root).save("rounds", round, model, round - 1)
else:
    log = CommitLog(Folder(root))
    for round in (0, 1):
        commit(log, round, model)
    (root / "models/00000002-crashed.safetensors").write_bytes(model["w"])
    with contextlib.suppress(OSError):
        commit(log, 2, model)
        sys.exit("the disk was not full")
    commit(log, 2, model)
"""


@pytest.mark.parametrize("side", ["site", "aggregator"])
def test_what_a_crash_left_does_not_fill_a_disk_that_was_large_enough(tmp_path, side):
    script = 'mount -t tmpfs -o size=3500k tmpfs "$0" && "$@"'
    command = [*_UNSHARE, "sh", "-c", script, tmp_path, sys.executable, "-c", LEFTOVERS, tmp_path, side]
    assert subprocess.run(command, cwd=ROOT).returncode == 0
