"""Full fine-tuning of all-MiniLM-L6-v2 by two sites on 100 Mbit/s links, on fedkeel and on tuned Flower.

The training is done once and recorded. Both systems then replay it, so their rounds hold no training time.
"""

import argparse
import sys
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import outside
import replay
import systems
from fedkeel.pki.authority import Authority
from links import Meter, RoundCost, Shape, open_links, steady_round

HEADER = [
    "Type",
    "System",
    "Model, MB",
    "Up, MB a site",
    "Model / up",
    "Down, MB a site",
    "Model / down",
    "Round, s",
    "Flower's time / this",
]


def on_fedkeel(recording: Path, rounds: int, shape: Shape, source: Path) -> RoundCost:
    with systems.new_folder() as folder:
        outcome = outside.run(
            folder,
            source=source,
            entrypoint="fedkeel_replay:Replaying",
            config={"recording": str(recording), "rounds": rounds},
            sites=replay.SITES,
            rounds=rounds + 1,
            shape=shape,
        )
        for file in outcome.last_models:
            replay.check(replay.load(file), replay.global_file(recording, rounds))
        return steady_round(outcome.meters)


def on_flower(recording: Path, rounds: int, shape: Shape) -> RoundCost:
    """A client that is given a wrong last model fails, so that success is the check."""
    with systems.new_folder() as folder, ExitStack() as stack:
        now = datetime.now(UTC)
        Authority.create(now).issue_server([systems.LOOPBACK], now).write(folder)
        address = systems.free_address(systems.LOOPBACK)
        sites = outside.site_folders(folder, replay.SITES)
        proxies = stack.enter_context(open_links(sites, address, shape))
        command = [sys.executable, systems.HERE / "flower_replay.py", address, folder, recording, str(rounds)]
        environment = systems.FLOWER_ENVIRONMENT | {"FLWR_HOME": str(folder), "no_grpc_proxy": ""}
        server = systems.start(stack, command, environment, folder / "server.log")
        systems.wait_until_listening(server)
        processes = {folder / "server.log": server}
        for index, (site, proxy) in enumerate(zip(sites, proxies, strict=True)):
            log = site / "client.log"
            processes[log] = systems.start(
                stack, [*command, str(index)], environment | {"grpc_proxy": proxy}, log
            )
        meters = [Meter(site) for site in sites]
        outside.wait_for_all(processes, meters)
        return steady_round(meters)


def compare(recording: Path, rounds: int, shape: Shape, source: Path, with_flower: bool) -> list[list[str]]:
    """Return the table's rows for one recording, without their first cell."""
    model_bytes = sum(tensor.nbytes for tensor in replay.load(replay.global_file(recording, 0)).values())
    costs = {"fedkeel": on_fedkeel(recording, rounds, shape, source)}
    if with_flower:
        costs["Flower"] = on_flower(recording, rounds, shape)
    rows = []
    for system, cost in costs.items():
        row = [system, f"{model_bytes / 1e6:.1f}"]
        for count in (cost.bytes_up, cost.bytes_down):
            row += [f"{count / 1e6:.1f}", f"{model_bytes / count:.2f}"]
        speed_up = f"{costs['Flower'].seconds / cost.seconds:.2f}" if with_flower else ""
        rows.append([*row, f"{cost.seconds:.2f}", speed_up])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", help="default: this checkout")
    parser.add_argument("--dtypes", nargs="+", choices=replay.DTYPES, default=list(replay.DTYPES))
    parser.add_argument("--rounds", type=int, default=3, help="how many to measure")
    parser.add_argument("--steps", type=int, default=30, help="of AdamW, in a round")
    parser.add_argument("--mbits", type=float, default=100, help="a link's rate each way, in Mbit/s")
    parser.add_argument("--without-flower", action="store_true")
    parser.add_argument(
        "--recordings",
        type=Path,
        default="build/fine-tuning",
        help="where the training is kept for next time",
    )
    options = parser.parse_args()
    shape = Shape(bytes_per_second=options.mbits * 1e6 / 8)
    rows = []
    with systems.source_of(options.commit) as source:
        for dtype in options.dtypes:
            recording = options.recordings.absolute() / f"{dtype}-{options.steps}-steps"
            if not replay.global_file(recording, options.rounds).exists():
                # Importing torch takes seconds, which a run with a recording need not wait for.
                import minilm

                minilm.record(recording, dtype, options.rounds, options.steps)
            found = compare(recording, options.rounds, shape, source, not options.without_flower)
            rows += [[dtype, *row] for row in found]
    systems.print_table(HEADER, rows)
    print(
        f"Figures are medians over the steady rounds ({options.rounds}). They leave out the first download."
    )


if __name__ == "__main__":
    main()
