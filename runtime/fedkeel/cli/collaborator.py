from pathlib import Path

import click

_PATH = click.Path(path_type=Path, resolve_path=True)


@click.command(hidden=True)
@click.option("--site", required=True, help="The name in the manifest and in the certificate.")
@click.option("--aggregator", required=True, metavar="HOST:PORT")
@click.option("--credentials", type=_PATH, required=True, help="A folder with ca.crt, tls.crt and tls.key.")
@click.option("--entrypoint", required=True, metavar="MODULE:CALLABLE")
@click.option("--code", type=_PATH, help="A folder to import from and to work in.")
@click.option("--state-dir", type=_PATH, required=True)
@click.option("--cache-dir", type=_PATH, required=True)
@click.option("--exit-with-stdin", is_flag=True, help="Stop when standard input closes.")
def collaborator(
    site: str,
    aggregator: str,
    credentials: Path,
    entrypoint: str,
    code: Path | None,
    state_dir: Path,
    cache_dir: Path,
    exit_with_stdin: bool,
) -> None:
    """Work as one site. The operator and `fedkeel run` start this."""
    from fedkeel.process import exit_when_terminated

    exit_when_terminated()

    from fedkeel.cli.serving import serve_and_exit
    from fedkeel.collaborator.exchange import LearnerSource
    from fedkeel.collaborator.loop import collaborate

    source = LearnerSource(
        site=site, entrypoint=entrypoint, code=code, state_dir=state_dir, cache_dir=cache_dir
    )
    serve_and_exit(lambda keys: collaborate(aggregator, keys, source), credentials, exit_with_stdin)
