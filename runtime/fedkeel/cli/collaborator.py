"""`fedkeel collaborator`: the process that hosts one site, or several."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedkeel.cli.inputs import ABSOLUTE_PATH

if TYPE_CHECKING:
    from fedkeel.pki.credentials import CredentialsFolder


@click.command(hidden=True)
@click.option("--site", multiple=True, help="The name in the manifest and in the certificate.")
@click.option("--aggregator", required=True, metavar="HOST:PORT")
@click.option(
    "--credentials",
    type=ABSOLUTE_PATH,
    multiple=True,
    help="A folder with ca.crt, tls.crt and tls.key.",
)
@click.option("--entrypoint", default="", metavar="MODULE:CALLABLE")
@click.option("--command", default="[]", type=json.loads, metavar="JSON", help="A script to run instead.")
@click.option(
    "--pods",
    type=click.IntRange(1),
    help="Give the command torch.distributed's variables, as the first of this many pods.",
)
@click.option("--code", type=ABSOLUTE_PATH, help="A folder to import from and to work in.")
@click.option("--state-dir", type=ABSOLUTE_PATH, multiple=True)
@click.option("--cache-dir", type=ABSOLUTE_PATH, multiple=True)
@click.option(
    "--sites-file",
    type=ABSOLUTE_PATH,
    help="More sites, as a JSON list of [site, credentials, state-dir, cache-dir].",
)
@click.option(
    "--build-seconds", type=float, help="How long the other sites wait for one's learner to be built."
)
@click.option("--exit-with-stdin", is_flag=True, help="Stop when standard input closes.")
def collaborator(
    site: tuple[str, ...],
    aggregator: str,
    credentials: tuple[Path, ...],
    entrypoint: str,
    command: list[str],
    pods: int | None,
    code: Path | None,
    state_dir: tuple[Path, ...],
    cache_dir: tuple[Path, ...],
    sites_file: Path | None,
    build_seconds: float | None,
    exit_with_stdin: bool,
) -> None:
    """Work as one site, or as several. The operator and `fedkeel run` start this."""
    if not len(site) == len(credentials) == len(state_dir) == len(cache_dir):
        raise click.UsageError("give --credentials, --state-dir and --cache-dir once for each --site")
    if bool(entrypoint) == bool(command):
        raise click.UsageError("give either --entrypoint or --command")
    hosted = list(zip(site, credentials, state_dir, cache_dir, strict=True))
    if sites_file:
        hosted += _sites_in(sites_file)
    if not hosted:
        raise click.UsageError("give --site or --sites-file")

    from fedkeel.process import Exit, allow_many_files, exit_when_terminated, importing_for_good

    exit_when_terminated()
    with importing_for_good():
        import asyncio

        from fedkeel import logs
        from fedkeel.cli.serving import serve_and_exit
        from fedkeel.collaborator.process.host import LearnerHost
        from fedkeel.collaborator.process.ipc import LearnerSource
        from fedkeel.collaborator.session import run_sites
        from fedkeel.scripts.pods.first import dismiss_other_pods, wait_for_other_pods
        from fedkeel.transport.chores import expect_connections

    sources = [
        LearnerSource(
            site=name,
            entrypoint=entrypoint,
            command=tuple(command),
            pods=pods,
            code=code,
            state_dir=state,
            cache_dir=cache,
        )
        for name, _, state, cache in hosted
    ]
    allow_many_files()
    expect_connections(len(sources))
    host = LearnerHost([source.site for source in sources], build_seconds=build_seconds, ends_orphans=True)

    async def work(keys: "list[CredentialsFolder]") -> Exit:
        outcome = await run_sites(aggregator, list(zip(keys, sources, strict=True)), host)
        if pods and outcome == Exit.DONE:
            await asyncio.to_thread(dismiss_other_pods, pods)
        return outcome

    if pods and pods > 1:
        logs.configure()
        wait_for_other_pods(pods)
    serve_and_exit(work, [folder for _, folder, _, _ in hosted], exit_with_stdin)


def _sites_in(file: Path) -> list[tuple[str, Path, Path, Path]]:
    try:
        rows = json.loads(file.read_bytes())
        return [(name, Path(keys), Path(state), Path(cache)) for name, keys, state, cache in rows]
    except (OSError, ValueError, TypeError) as error:
        raise click.BadParameter(f"{file} cannot be used: {error}", param_hint="--sites-file") from None
