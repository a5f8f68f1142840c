"""`fedkeel run`: runs a federation as local processes."""

import re
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedkeel.cli.inputs import load_or_exit, require_packages, set_option

if TYPE_CHECKING:
    from fedkeel.spec.overrides import Override


def _host_and_port(_: click.Context, __: click.Parameter, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    found = re.fullmatch(r"(?:([-\w.]+)|\[([0-9a-fA-F.]*:[0-9a-fA-F:.]+)\]):([0-9]{1,5})", text, re.ASCII)
    if not found or int(found[3]) > 65535:
        raise click.BadParameter(
            "write a name or an IP address, and a port, such as 0.0.0.0:7443 or [::]:7443"
        )
    return found[1] or found[2], int(found[3])


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Where the run and its results are kept.  [default: runs/NAME, and what --set changes]",
)
@set_option
@click.option(
    "--fresh", is_flag=True, help="Start again, and delete the run that is in DIR once a round is complete."
)
@click.option("--tensorboard", is_flag=True, help="Write TensorBoard events to DIR/tensorboard.")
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
    help="Host the sites' learners in N processes, where they take turns.  "
    "[default: one per site; with many sites, one per core]",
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
    overrides: "list[Override]",
    fresh: bool,
    tensorboard: bool,
    metrics_port: int | None,
    workers: int | None,
    listen: tuple[str, int] | None,
) -> None:
    """Run a federation as local processes.

    Leaves history.jsonl in DIR, and after training last.safetensors and best.safetensors. The same command
    resumes an interrupted run. Exits 0 if the run succeeded, 1 if it failed, and 2 if the manifest is bad.

    \b
    Examples:
      fedkeel run federation.yaml
      fedkeel run federation.yaml --set learner.learningRate=0.01 --fresh
    """
    try:
        from fedkeel.process import importing_for_good

        with importing_for_good():
            from fedkeel.launcher.commands import Plan
            from fedkeel.launcher.run import launch
            from fedkeel.spec.overrides import folder_name

        federation = load_or_exit(file, overrides)
        if tensorboard:
            require_packages("--tensorboard", "tensorboard", "tensorboard")
        plan = Plan(
            federation=federation,
            code=file.absolute().parent,
            output=output or Path("runs", folder_name(federation.metadata.name, overrides)),
            fresh=fresh,
            tensorboard=tensorboard,
            metrics_port=metrics_port,
            workers=workers,
            listen=listen,
        )
        sys.exit(launch(plan))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
