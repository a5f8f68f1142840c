import json
import os
import shutil
import subprocess
import sys
import uuid
from contextlib import suppress

import psutil
import pytest
import yaml
from safetensors.numpy import load_file

from tests.builders import ROOT, manifest, wait_until
from tests.local import in_process


class Project:
    """A user's folder, and `fedkeel run` in it as a real process."""

    def __init__(self, folder):
        self.folder, self.output = folder, folder / "out"
        self.command = [sys.executable, "-m", "fedkeel", "run", "federation.yaml", "--output", "out"]
        self._mark = uuid.uuid4().hex
        folder.mkdir()
        shutil.copy(ROOT / "tests/learners.py", folder)

    def write(self, entrypoint="learners:Counter", config=None, learner=None, **options):
        config = {"gate": str(self.folder), **(config or {})} if "holdAt" in (config or {}) else config
        document = manifest(
            learner={"entrypoint": entrypoint, "config": config, **(learner or {})}, **options
        )
        (self.folder / "federation.yaml").write_text(yaml.safe_dump(document))
        return self

    def environment(self):
        """The variables for a process of this project, by which `processes` finds it and its descendants."""
        environment = psutil.Process().environ() | {"FEDKEEL_TEST": self._mark, "TERM": "xterm"}
        environment |= {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        # A launcher that is killed cannot remove its temporary folder.
        environment["TMPDIR"] = str(self.folder.parent)
        return environment

    def start(self, *arguments, **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | streams
        return subprocess.Popen(
            [*self.command, *arguments], cwd=self.folder, env=self.environment(), text=True, **streams
        )

    def run(self, expect=0, *arguments):
        return self.finish(self.start(*arguments), expect)

    def play(self, expect="Succeeded"):
        """A quick stand-in for `run`. It returns what the launcher would say of the last status."""
        status = in_process.play(self.folder, self.output)
        said = "\n".join([*status.tracebacks.values(), *status.warnings, status.message])
        assert status.phase == expect, said
        return said

    def finish(self, process, expect=0):
        output, _ = process.communicate()
        assert process.returncode == expect, output
        assert self.processes() == []
        return output

    def processes(self, word=None):
        """All that this project started, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("FEDKEEL_TEST") == self._mark and word in (None, *process.cmdline()):
                    found.append(process)
        return found

    def kill_all(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()

    def wait_until_held(self, *sites):
        wait_until(lambda: all((self.folder / f"held-{site}").exists() for site in sites))

    def let_go(self):
        (self.folder / "go").touch()

    def model(self, name="last"):
        return load_file(self.output / f"{name}.safetensors")

    def history(self):
        return [json.loads(line) for line in (self.output / "history.jsonl").read_text().splitlines()]


@pytest.fixture
def new_project(tmp_path):
    projects = []

    def create():
        projects.append(Project(tmp_path / f"my project é {len(projects)}"))
        return projects[-1]

    yield create
    for project in projects:
        project.kill_all()


@pytest.fixture
def project(new_project):
    return new_project()
