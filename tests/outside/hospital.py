"""An external site's folder, and `fedkeel join` in it as a real process."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import yaml
from safetensors.numpy import load_file

from tests.builders import ROOT, wait_until


class Hospital:
    def __init__(self, folder, stack, prefix=()):
        self.folder, self.state, self._stack, self._prefix = folder, folder / "state", stack, prefix
        folder.mkdir()
        shutil.copy(ROOT / "tests/learners.py", folder)

    def write(self, **fields):
        site = {"name": "zurich", "entrypoint": "learners:Counter", "proxy": ""} | fields
        (self.folder / "site.yaml").write_text(yaml.safe_dump(site))
        return self

    def start(self, *arguments, **variables):
        command = [*self._prefix, sys.executable, "-m", "fedkeel", "join", *map(str, arguments)]
        environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        with (self.folder / "log").open("w") as log:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=environment | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._stack.callback(lambda: process.poll() is None and self.kill(process))
        return process

    def kill(self, process):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def finish(self, process, expect=0):
        assert process.wait() == expect, self.log()
        return self.log()

    def join(self, *arguments, expect=0, **variables):
        return self.finish(self.start(*arguments, **variables), expect)

    def check(self, invite):
        """Run `--check` until the aggregator answers. Return the site's settingsDigest and fingerprint."""
        wait_until(lambda: self.start(invite, "--check").wait() == 0)
        digest, fingerprint = re.findall(r"^[-\w]+: (sha256:\w+)$", self.log(), re.M)
        return digest, fingerprint

    def uploads(self, round):
        """The entries of sent.jsonl for this round's masked uploads."""
        sent = self.sent() if (self.state / "sent.jsonl").exists() else []
        return [line for line in sent if "masked" in line and line["round"] == round]

    def log(self):
        return (self.folder / "log").read_text()

    def model(self, name="last"):
        return load_file(self.state / f"{name}.safetensors")

    def sent(self):
        return [json.loads(line) for line in (self.state / "sent.jsonl").read_text().splitlines()]
