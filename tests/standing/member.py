"""A member's folder, and the `fedkeel site` commands in it as real processes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

from safetensors.numpy import load_file

from tests.builders import wait_until
from tests.standing.offering import SiteFolder


class Member(SiteFolder):
    def __init__(self, folder, name, stack, prefix=(), variables=None):
        super().__init__(folder, name)
        self._stack = stack
        self._prefix = prefix
        self._environment = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
        self._environment |= variables or {}
        self.process = None

    def _command(self, *arguments):
        return [*self._prefix, sys.executable, "-m", "fedkeel", "site", *map(str, arguments)]

    def run(self, *arguments, expect=0, stdin=""):
        done = subprocess.run(
            self._command(*arguments),
            cwd=self.folder,
            env=self._environment,
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert done.returncode == expect, done.stdout + done.stderr
        return done.stdout + done.stderr

    def enrol(self, invite, expect=0):
        return self.run("enrol", "-", stdin=invite, expect=expect)

    def serve(self, *arguments):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                self._command("serve", *arguments),
                cwd=self.folder,
                env=self._environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._stack.callback(self._end, self.process)

    def _end(self, process):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def kill(self):
        """Kill `serve` and the processes of its runs."""
        self._end(self.process)

    def approve(self, federation):
        wait_until(lambda: self.audit("offered", federation))
        [code] = re.findall(rf"approve {federation} (\w+)", self.run("list", federation))
        return self.run("approve", federation, code)

    def log(self):
        return (self.folder / "log").read_text()

    def wait_for(self, text):
        wait_until(lambda: text in self.log())

    def audit(self, event, federation=None):
        text = "".join(path.read_text() for path in sorted(self.state.glob("audit*.jsonl")))
        # The last line may be under way.
        lines = [json.loads(line) for line in text.split("\n")[:-1]]
        return [
            line for line in lines if line["event"] == event and federation in (None, line.get("federation"))
        ]

    def model(self, federation):
        [folder] = self.state.glob(f"runs/{federation}-*")
        return load_file(folder / "last.safetensors")
