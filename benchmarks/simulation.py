"""Workload X, 50 of 1,000 torch sites a round: fedkeel beside Flower's engine, Apple's pfl and a plain loop.

`make bench-simulation` installs the peers and runs this. It needs `unshare` and `ip`, because everything runs
in a network namespace that has only loopback. Each system's last model is checked against the plain loop's.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from safetensors.numpy import load_file

import simulation_task as task
import systems
from simulation_task import Size

X = Size(sites=1000, drawn=50, rounds=15)
_WARM_UP_ROUNDS = 3
"""The first rounds are not timed, because they wait for sites or actors that are still starting."""
_LABELS = {
    "fedkeel": "fedkeel, 2 workers",
    "large": "fedkeel, 2 workers, 10,000 sites",
    "flower": "Flower's engine, 2 actors, tuned",
    "tutorial": "Flower's engine, 2 actors, as in its tutorial",
    "pfl": "pfl, 1 process",
    "plain": "A plain loop, 1 process",
}
_TURNS = ("fedkeel", "flower", "tutorial", "fedkeel", "large", "flower", "fedkeel", "pfl")
"""The two that matter most take several turns, so that a machine whose speed drifts favours neither."""
_PEER_ENVIRONMENT = {
    **systems.FLOWER_ENVIRONMENT,
    "RAY_USAGE_STATS_ENABLED": "0",
    "OMP_NUM_THREADS": "1",
}


@dataclass(frozen=True)
class Outcome:
    """What one system did in one run."""

    draws: Sequence[Sequence[int]]
    """The sites that trained in each round."""
    round_seconds: Sequence[float]
    """The time of each round but the first."""
    model: Mapping[str, Sequence]


def fedkeel(size: Size) -> Outcome:
    spec = {
        "rounds": size.rounds,
        "learner": {"entrypoint": "simulation_fedkeel:build"},
        "collaborators": [{"name": "site", "replicas": size.sites}],
        "participation": {"sampleFraction": size.drawn / size.sites},
    }
    head = {"apiVersion": "fedkeel.io/v1alpha1", "kind": "Federation", "metadata": {"name": "simulation"}}
    with systems.new_folder() as folder:
        manifest = folder / "federation.json"
        manifest.write_text(json.dumps(head | {"spec": spec}))
        command = [sys.executable, "-m", "fedkeel", "run", manifest, "--output", folder, "--workers=2"]
        _run(command, systems.LEARNER_PATH, folder)
        _, *lines = map(json.loads, (folder / "history.jsonl").read_text().splitlines())
        model = load_file(folder / "last.safetensors")
    return Outcome([_trainers_in(line) for line in lines], [line["seconds"] for line in lines[1:]], model)


def _trainers_in(line: dict) -> list[int]:
    trained = [site for site, tasks in line["sites"].items() if tasks.get("train", {}).get("outcome") == "ok"]
    return [int(site.removeprefix("site-")) for site in trained]


def peer(name: str, python: Path, size: Size, **environment: str) -> Outcome:
    with systems.new_folder() as folder:
        result = folder / "result.json"
        command = [python, systems.HERE / f"simulation_{name}.py", json.dumps(asdict(size)), result]
        _run(command, {**_PEER_ENVIRONMENT, **environment, "FLWR_HOME": str(folder)}, folder)
        return Outcome(*json.loads(result.read_text()))


def _run(command: list, environment: Mapping[str, str], folder: Path) -> None:
    with ExitStack() as stack:
        log = folder / "run.log"
        systems.require_success(systems.start(stack, command, environment, log), log)


def compare(python: Path, turns: Sequence[str]) -> None:
    torch.set_num_threads(1)
    runs = {
        "fedkeel": (X, fedkeel),
        "large": (replace(X, sites=10_000, rounds=30), fedkeel),
        "flower": (X, lambda size: peer("flower", python, size, TUNED="1")),
        "tutorial": (X, lambda size: peer("flower", python, size)),
        "pfl": (X, lambda size: peer("pfl", python, size)),
    }
    round_seconds = defaultdict(list)
    other_seconds = defaultdict(list)
    for name in turns:
        size, run = runs[name]
        started_at = time.monotonic()
        outcome = run(size)
        timed = outcome.round_seconds[_WARM_UP_ROUNDS - 1 :]
        round_seconds[name] += timed
        other_seconds[name].append(time.monotonic() - started_at - size.rounds * statistics.mean(timed))
        plain = task.check(size, outcome.draws, outcome.model)
        round_seconds["plain"] += plain
        medians = (
            f"{statistics.median(timed):.3f} s, and then the plain loop {statistics.median(plain):.3f} s"
        )
        print(f"{_LABELS[name]}: {medians}", file=sys.stderr, flush=True)
    _print_table(round_seconds, other_seconds, reference=statistics.median(round_seconds[turns[0]]))


def _print_table(
    round_seconds: Mapping[str, list[float]], other_seconds: Mapping[str, list[float]], reference: float
) -> None:
    print("| | Median round, s | Mean round, s | Ratio of the medians | Starting and ending, s |")
    print("|---|---|---|---|---|")
    for name, label in _LABELS.items():
        if seconds := round_seconds.get(name):
            ratio = statistics.median(seconds) / reference
            others = f"{statistics.median(other_seconds[name]):.0f}" if name in other_seconds else ""
            cells = [
                label,
                systems.spread(seconds),
                f"{statistics.mean(seconds):#.3g}",
                f"{ratio:.2f}",
                others,
            ]
            print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers-python", type=Path, default=Path("build/simulators/bin/python"))
    parser.add_argument("--turns", nargs="+", choices=sorted(set(_TURNS)), default=_TURNS)
    parser.add_argument("--is-isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.is_isolated:
        os.execvp(
            "unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--is-isolated"]
        )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    compare(options.peers_python.absolute(), options.turns)


if __name__ == "__main__":
    main()
