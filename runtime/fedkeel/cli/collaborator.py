"""`fedkeel collaborator`: the process that hosts one site, or several."""

from pathlib import Path

import click

from fedkeel.cli.inputs import ABSOLUTE_PATH


@click.command(hidden=True)
@click.option("--site", required=True, multiple=True, help="The name in the manifest and in the certificate.")
@click.option("--aggregator", required=True, metavar="HOST:PORT")
@click.option(
    "--credentials",
    type=ABSOLUTE_PATH,
    required=True,
    multiple=True,
    help="A folder with ca.crt, tls.crt and tls.key.",
)
@click.option("--entrypoint", required=True, metavar="MODULE:CALLABLE")
@click.option("--code", type=ABSOLUTE_PATH, help="A folder to import from and to work in.")
@click.option("--state-dir", type=ABSOLUTE_PATH, required=True, multiple=True)
@click.option("--cache-dir", type=ABSOLUTE_PATH, required=True, multiple=True)
@click.option(
    "--build-seconds", type=float, help="How long the other sites wait for one's learner to be built."
)
@click.option("--exit-with-stdin", is_flag=True, help="Stop when standard input closes.")
def collaborator(
    site: tuple[str, ...],
    aggregator: str,
    credentials: tuple[Path, ...],
    entrypoint: str,
    code: Path | None,
    state_dir: tuple[Path, ...],
    cache_dir: tuple[Path, ...],
    build_seconds: float | None,
    exit_with_stdin: bool,
) -> None:
    """Work as one site, or as several. The operator and `fedkeel run` start this."""
    if not len(site) == len(credentials) == len(state_dir) == len(cache_dir):
        raise click.UsageError("give --credentials, --state-dir and --cache-dir once for each --site")

    from fedkeel.process import exit_when_terminated, importing_for_good

    exit_when_terminated()
    with importing_for_good():
        from fedkeel.cli.serving import serve_and_exit
        from fedkeel.collaborator.process.host import LearnerHost
        from fedkeel.collaborator.process.ipc import LearnerSource
        from fedkeel.collaborator.session import run_sites

    sources = [
        LearnerSource(site=name, entrypoint=entrypoint, code=code, state_dir=state, cache_dir=cache)
        for name, state, cache in zip(site, state_dir, cache_dir, strict=True)
    ]
    host = LearnerHost(site, build_seconds=build_seconds, ends_orphans=True)
    serve_and_exit(
        lambda keys: run_sites(aggregator, list(zip(keys, sources, strict=True)), host),
        credentials,
        exit_with_stdin,
    )
