"""`fedkeel site serve`, and the hidden command that it starts for each run."""

import contextlib
from typing import TYPE_CHECKING

import click

from fedkeel.cli.inputs import host_and_port, warn
from fedkeel.cli.site.options import refusing_bad_input, with_paths

if TYPE_CHECKING:
    from fedkeel.standing.site import Paths


@click.command()
@click.option(
    "--metrics-listen",
    metavar="HOST:PORT",
    callback=host_and_port,
    help="Where to serve Prometheus metrics. Without it, the site listens on no port.",
)
@with_paths
def serve(paths: "Paths", metrics_listen: tuple[str, int] | None) -> None:
    """Stay in touch with the consortium, and work on the approved runs.

    It goes on until it is stopped, and takes up changes to site.yaml by itself.

    \b
    Example:
      fedkeel site serve --metrics-listen 127.0.0.1:9464
    """
    from fedkeel.process import Exit, exit_when_terminated, importing_for_good

    exit_when_terminated()
    with importing_for_good():
        from fedkeel.cli.serving import serve_and_exit
        from fedkeel.standing.metrics import serve_metrics
        from fedkeel.standing.serving import Server, sole_server_of
        from fedkeel.standing.site import Site

    async def activity(_: object) -> int:
        await server.serve()
        return Exit.DONE

    with contextlib.ExitStack() as stack:
        with refusing_bad_input():
            site = Site.load(paths, warn)
            server = Server(paths, site)
            stack.enter_context(sole_server_of(site.state_dir))
            if metrics_listen:
                serve_metrics(server, *metrics_listen)
        serve_and_exit(activity, [], exit_with_stdin=False)


@click.command(hidden=True)
def work() -> None:
    """Do the run whose job is on standard input. `fedkeel site serve` starts this."""
    from fedkeel.process import exit_when_terminated, importing_for_good

    exit_when_terminated()
    with importing_for_good():
        from fedkeel.cli.serving import serve_and_exit
        from fedkeel.standing import run

    job = run.read_job()
    serve_and_exit(lambda _: run.work(job), [], exit_with_stdin=True)
