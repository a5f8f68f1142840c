import re
import signal
import sys
from pathlib import Path

import click

from fedkeel.cli.manifest import load_or_exit


def _host_and_port(_: click.Context, __: click.Parameter, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"([-\w.]+):([0-9]{1,5})", text, re.ASCII)) or int(found[2]) > 65535:
        raise click.BadParameter("write a name or an IPv4 address, and a port, such as 0.0.0.0:7443")
    return found[1], int(found[2])


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Where the run and its results are kept.  [default: runs/NAME]",
)
@click.option(
    "--metrics-port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="Serve Prometheus metrics on this loopback port.",
)
@click.option(
    "--workers",
    type=click.IntRange(1),
    metavar="N",
    help="Host the sites' learners in N processes, where they take turns.  [default: one per site]",
)
@click.option(
    "--listen",
    metavar="HOST:PORT",
    callback=_host_and_port,
    help="Where the aggregator listens.  [default: loopback; with external sites, externalAddress's port]",
)
def run(
    file: Path,
    output: Path | None,
    metrics_port: int | None,
    workers: int | None,
    listen: tuple[str, int] | None,
) -> None:
    """Run a federation as local processes.

    Leaves last.safetensors, best.safetensors and history.jsonl in DIR. The same command resumes an
    interrupted run. Exits 0 if the run succeeded, 1 if it failed, and 2 if the manifest is bad.

    \b
    Example:
      fedkeel run examples/digits/federation.yaml --output runs/digits
    """
    try:
        federation = load_or_exit(file)

        from fedkeel.cli.local.launcher import launch

        folder = output or Path("runs", federation.metadata.name)
        sys.exit(launch(federation, file.absolute().parent, folder, metrics_port, workers, listen))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
