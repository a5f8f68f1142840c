"""`fedkeel pod`: the process in each pod that a site has besides its first."""

import json
from pathlib import Path

import click

from fedkeel.cli.inputs import ABSOLUTE_PATH


@click.command(hidden=True)
@click.option("--site", required=True, help="The name in the manifest.")
@click.option("--first-pod", required=True, metavar="HOST")
@click.option("--index", required=True, type=click.IntRange(0), help="Counts the other pods from 0.")
@click.option("--command", required=True, type=json.loads, metavar="JSON")
@click.option("--code", type=ABSOLUTE_PATH, help="The folder to work in.")
def pod(site: str, first_pod: str, index: int, command: list[str], code: Path | None) -> None:
    """Run a site's command whenever its first pod does. The operator starts this."""
    from fedkeel.process import allow_many_files, exit_when_terminated

    exit_when_terminated()
    from fedkeel import logs
    from fedkeel.collaborator.other_pod import OtherPod
    from fedkeel.spec.pods import GATHERING_PORT

    logs.configure()
    logs.context["site"] = site
    allow_many_files()
    address = (first_pod, GATHERING_PORT)
    OtherPod(site=site, number=index + 1, first_pod=address, words=command, code=code).serve()
