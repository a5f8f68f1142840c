"""`fedkeel run`: runs a federation as local processes."""

import re
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedkeel.cli.inputs import host_and_port, load_or_exit, refuse, require_packages, set_option, warn

if TYPE_CHECKING:
    from fedkeel.spec.overrides import Override
    from fedkeel.spec.schema import FederationSpec

_MAX_SEEDS = 1000


def _seeds(_: click.Context, __: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    seeds: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"([0-9]{1,10})(?:-([0-9]{1,10}))?", part.strip())
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span or span[-1] >= 2**32:
            raise click.BadParameter(
                "write a range such as 0-4, or a list such as 1,3,7, of seeds below 2^32"
            )
        seeds.update(span[: _MAX_SEEDS + 1])
        if len(seeds) > _MAX_SEEDS:
            raise click.BadParameter(f"each seed is a whole run, so give at most {_MAX_SEEDS:,}")
    return sorted(seeds)


def _require_local_site(site: str, spec: "FederationSpec") -> None:
    from fedkeel.spec.members import members
    from fedkeel.text import some

    local = [name for name, member in members(spec).items() if not member.entry.external]
    if site not in local:
        choices = f"name one of {some(local, 10)}" if local else "all of them are external"
        refuse(f"--debug: no site called {site!r} runs on this machine; {choices}")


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
@click.option(
    "--seeds",
    metavar="LIST",
    callback=_seeds,
    help="Repeat the run with each of these seeds, such as 0-4 or 1,3,7, in folders below DIR.",
)
@click.option("--baselines", is_flag=True, help="Also train each site alone, and score it on all sites.")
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
    callback=host_and_port,
    help="Where the aggregator listens.  [default: loopback; with external sites, externalAddress's port]",
)
@click.option("--logs", is_flag=True, help="Show what the learners print, with their sites' names.")
@click.option(
    "--debug",
    metavar="SITE",
    help="Give this site's learner the terminal, for breakpoint() and a debugger after an exception.",
)
def run(
    file: Path,
    output: Path | None,
    overrides: "list[Override]",
    fresh: bool,
    seeds: list[int] | None,
    baselines: bool,
    tensorboard: bool,
    metrics_port: int | None,
    workers: int | None,
    listen: tuple[str, int] | None,
    logs: bool,
    debug: str | None,
) -> None:
    """Run a federation as local processes.

    Leaves history.jsonl in DIR, and after training last.safetensors and best.safetensors. The same command
    resumes an interrupted run. Exits 0 if the run succeeded, 1 if it failed, and 2 if the manifest is bad.

    \b
    Examples:
      fedkeel run federation.yaml
      fedkeel run federation.yaml --set learner.learningRate=0.01 --fresh
      fedkeel run federation.yaml --seeds 0-4 --baselines
      fedkeel run federation.yaml --debug site-0
    """
    if seeds and any(override.path == "seed" for override in overrides):
        raise click.UsageError("--seeds and --set seed both choose the seed; remove one")
    try:
        from fedkeel.process import importing_for_good

        with importing_for_good():
            from fedkeel.launcher.display import Display
            from fedkeel.launcher.plan import Plan
            from fedkeel.launcher.run import launch
            from fedkeel.launcher.series import NoSeries, launch_series, warn_of_runs_left
            from fedkeel.spec.membership import why_not_local
            from fedkeel.spec.overrides import folder_name

        federation = load_or_exit(file, overrides)
        if reason := why_not_local(federation.spec):
            refuse(f"{click.format_filename(file)}: {reason}")
        if tensorboard:
            require_packages("--tensorboard", "tensorboard", "tensorboard")
        if debug is not None:
            _require_local_site(debug, federation.spec)
        plan = Plan(
            federation=federation,
            code=file.absolute().parent,
            output=output or Path("runs", folder_name(federation.metadata.name, overrides)),
            fresh=fresh,
            tensorboard=tensorboard,
            metrics_port=metrics_port,
            workers=workers,
            listen=listen,
            logs=logs,
            debug=debug,
        )
        if not (seeds or baselines):
            if fresh:
                warn_of_runs_left(plan.output, {plan.output}, warn)
            sys.exit(launch(plan, Display(federation, plan.output)))
        try:
            sys.exit(launch_series(plan, seeds, with_baselines=baselines))
        except NoSeries as error:
            refuse(error)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
