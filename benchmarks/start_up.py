"""The time from a command to its help, and to the commit of a 4-site federation's first round."""

import compileall
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import fedkeel
import systems
from workload import Workload

COMMAND = Path(sys.executable).with_name("fedkeel")
REPEATS = 7


def help_seconds() -> float:
    started_at = time.monotonic()
    subprocess.run([COMMAND, "--help"], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - started_at


def first_round_seconds() -> float:
    workload = Workload("1 MB", sites=4, rounds=2)
    with systems.new_folder() as folder, ExitStack() as stack:
        command = [COMMAND, "run", systems.write_manifest(folder, workload), "--output", folder]
        started_at = time.monotonic()
        launcher = systems.start(stack, command, systems.LEARNER_PATH, folder / "log")
        systems.wait_for(launcher, (folder / "store/commits/00000001.json").exists)
        seconds = time.monotonic() - started_at
        systems.require_success(launcher, folder / "log")
        systems.checked_round_seconds(folder, workload)
    return seconds


if __name__ == "__main__":
    # pip does this when it installs a wheel, but not for an editable install.
    compileall.compile_dir(Path(fedkeel.__file__).parent, quiet=1)
    print("| Until | Seconds |\n|---|---|")
    for name, measure in (
        ("`fedkeel --help` ends", help_seconds),
        ("Round 1 is committed", first_round_seconds),
    ):
        print(f"| {name} | {systems.spread([measure() for _ in range(REPEATS)], '.2f')} |")
