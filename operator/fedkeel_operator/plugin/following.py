"""Waits for a run to end either way, which `kubectl wait` cannot do."""

import time

import click

from fedkeel.status.live import FINAL_PHASES
from fedkeel.text import printable
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import UNSEEN, is_stuck
from fedkeel_operator.plugin.kubectl import FEDERATIONS, Kubectl

_LOOK_SECONDS = 2


def progress_line(federation: Object) -> str:
    status = federation.get("status", UNSEEN)
    return printable(f"{status['phase']}: {status['message']}")


def _is_stuck(status: Object) -> bool:
    reason = next((c["reason"] for c in status.get("conditions", ()) if c["type"] == "Ready"), None)
    return is_stuck(reason, status["message"])


def wait_until_ended(kubectl: Kubectl, federation: Object) -> Object:
    """Says whatever changes. A run may outlast many an outage of the API server, so those end nothing."""
    name, said, line = federation["metadata"]["name"], None, progress_line(federation)
    while True:
        status = federation.get("status", {})
        is_current = status.get("observedGeneration") == federation["metadata"]["generation"]
        if status.get("observedGeneration") and not is_current:
            line = "The operator has not yet seen the last edit"
        if line != said:
            click.echo(said := line, err=True)
        if is_current and status["phase"] in FINAL_PHASES:
            return federation
        if is_current and _is_stuck(status):
            raise click.ClickException(
                f"Federation {name} cannot end until that is mended; nothing was fetched"
            )
        time.sleep(_LOOK_SECONDS)
        try:
            found = kubectl.get(FEDERATIONS, name)
        except click.ClickException as error:
            line = f"Cannot read Federation {name}, and will try again: {error.message.splitlines()[-1]}"
            continue
        if found is None:
            raise click.ClickException(f"Federation {name} has been deleted; fetch again for what it left")
        federation, line = found, progress_line(found)
