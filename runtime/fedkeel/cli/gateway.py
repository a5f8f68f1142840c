"""`fedkeel gateway`: serves a consortium's address. The operator starts it."""

from pathlib import Path

import click

from fedkeel.cli.inputs import ABSOLUTE_PATH


@click.command(hidden=True)
@click.option("--consortium", required=True, help="The Consortium's name.")
@click.option("--namespace", required=True, help="The namespace of the Consortium and its runs.")
@click.option("--credentials", type=ABSOLUTE_PATH, required=True, help="The control port's TLS files.")
def gateway(consortium: str, namespace: str, credentials: Path) -> None:
    """Pass each site's connection on to its run, or to the consortium's desk."""
    from fedkeel.process import Exit, exit_when_terminated, importing_for_good

    exit_when_terminated()
    with importing_for_good():
        from fedkeel.cli.serving import serve_and_exit
        from fedkeel.consortium import names
        from fedkeel.gateway.server import Gateway
        from fedkeel.pki.credentials import CredentialsFolder

    def locate_run(run: str) -> tuple[str, int]:
        return f"{names.run_service(consortium, run)}.{namespace}.svc", names.RUN_PORT

    async def serve(folders: list[CredentialsFolder]) -> int:
        await Gateway(folders[0], locate_run).serve(
            f"[::]:{names.GATEWAY_PORT}", f"[::]:{names.CONTROL_PORT}"
        )
        return Exit.DONE

    serve_and_exit(serve, [credentials], exit_with_stdin=False)
