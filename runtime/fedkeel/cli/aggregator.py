"""`fedkeel aggregator`: the aggregator's process."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import click

from fedkeel.cli.inputs import ABSOLUTE_PATH, load_or_exit


@click.command(hidden=True)
@click.argument("file", type=ABSOLUTE_PATH)
@click.option("--store", type=ABSOLUTE_PATH, help="The folder of the run's commits.")
@click.option("--store-url", metavar="URL", help="A prefix of an object store, instead.")
@click.option(
    "--credentials", type=ABSOLUTE_PATH, required=True, help="A folder with ca.crt, tls.crt and tls.key."
)
@click.option(
    "--authority", type=ABSOLUTE_PATH, help="A folder with the CA's tls.crt and tls.key, for renewals."
)
@click.option("--listen", required=True, metavar="HOST:PORT")
@click.option(
    "--metrics-listen", type=(str, int), metavar="HOST PORT", help="Where to serve Prometheus metrics."
)
@click.option("--export", type=ABSOLUTE_PATH, help="A folder in which to keep the result files current.")
@click.option(
    "--scratch", type=ABSOLUTE_PATH, default=tempfile.gettempdir, help="A folder for updates that wait."
)
@click.option("--code", type=ABSOLUTE_PATH, help="A folder from which to import a custom rule or workflow.")
@click.option("--linger-seconds", type=float, default=0, help="How long to serve on once released.")
@click.option("--exit-with-stdin", is_flag=True, help="Stop when standard input closes.")
def aggregator(
    file: Path,
    store: Path | None,
    store_url: str | None,
    credentials: Path,
    authority: Path | None,
    listen: str,
    metrics_listen: tuple[str, int] | None,
    export: Path | None,
    scratch: Path,
    code: Path | None,
    linger_seconds: float,
    exit_with_stdin: bool,
) -> None:
    """Serve one federation. The operator and `fedkeel run` start this."""
    location = store or store_url
    if not location or (store_url and (store or export)):
        raise click.UsageError("give either --store, or --store-url without --export")

    from fedkeel.process import Exit, exit_when_terminated, importing_for_good

    exit_when_terminated()
    with importing_for_good():
        from fedkeel import logs
        from fedkeel.aggregator.server import Settings, serve
        from fedkeel.cli.serving import serve_and_exit
        from fedkeel.pki.authority import Authority
        from fedkeel.pki.credentials import CredentialsFolder
        from fedkeel.spec.pods import WITHOUT_STORAGE_VARIABLE
        from fedkeel.transport.addresses import bindable
        from fedkeel.transport.chores import expect_connections

    federation = load_or_exit(file, exit_code=Exit.FATAL)
    logs.context["federation"] = federation.metadata.name
    if metrics_listen:
        host, port = metrics_listen
        metrics_listen = bindable(host), port
    expect_connections(federation.spec.site_count)
    settings = Settings(
        store=location,
        scratch=scratch,
        listen=listen,
        metrics_listen=metrics_listen,
        export=export,
        code=code,
        entries_without_storage=frozenset(os.environ.get(WITHOUT_STORAGE_VARIABLE, "").split()),
        linger_seconds=linger_seconds,
    )

    async def activity(keys: list[CredentialsFolder]) -> Exit:
        issuing = replace(settings, authority=Authority.read(authority) if authority else None)
        async with serve(federation, keys[0], issuing) as server:
            return await server.finished

    serve_and_exit(activity, [credentials], exit_with_stdin)
