"""Memory, open files, disk and round time over 2,000 rounds, with state on both sides."""

import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parent.parent))

from tests.builders import STATEFUL
from tests.local.conftest import Project

MARKS = (20, 200, 1000, 2000)
WINDOW = 10
"""Rounds on each side of a mark, whose median time stands for it."""
ROLES = ("run", "aggregator", "collaborator", "fedkeel.collaborator.process.worker")


def mib(paths) -> float:
    sizes = {}
    for path in paths:
        with suppress(FileNotFoundError):
            stat = path.stat()
            sizes[stat.st_ino] = stat.st_size * path.is_file()
    return sum(sizes.values()) / 2**20


def sample(project: Project) -> list[str]:
    """The processes are stopped for it, so that files and sizes belong to one moment."""
    processes, output = project.processes(), project.output
    for process in processes:
        process.suspend()
    memory = [max(p.memory_info().rss for p in project.processes(role)) / 2**20 for role in ROLES]
    files = sum(process.num_fds() for process in processes)
    history = mib([*output.glob("store/commits/*"), output / "history.jsonl"])
    logs = mib(output.glob("logs/*"))
    disk = mib(output.rglob("*")) - history - logs
    for process in processes:
        process.resume()
    return [*(f"{m:.0f}" for m in memory), str(files), f"{disk:.1f}", f"{history:.1f}", f"{logs:.1f}"]


def main(folder: Path) -> None:
    learner = STATEFUL["learner"] | {"config": {"size": 100_000}}
    project = Project(folder).write(
        **STATEFUL | {"learner": learner}, sites="abcd", rounds=MARKS[-1] + 2 * WINDOW
    )
    rows = {}
    with (folder / "launcher.log").open("w") as log:
        launcher = project.start(stdout=log)
    for mark in MARKS:
        while launcher.poll() is None and not (project.output / f"store/commits/{mark:08d}.json").exists():
            time.sleep(0.02)
        rows[mark] = sample(project)
    project.finish(launcher)
    seconds = [line["seconds"] for line in project.history()]
    print(
        "| Round | Round, ms | Launcher | Aggregator | Site | Learner | Open files | Disk | History | Logs |"
    )
    for mark, row in rows.items():
        median = statistics.median(seconds[mark - WINDOW : mark + WINDOW + 1])
        print(f"| {mark:,} | {1000 * median:.0f} | {' | '.join(row)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "project"))
