"""Waits until a run has either succeeded or failed, which `kubectl wait` cannot do."""

import time

import click

from fedkeel.status.live import FINAL_PHASES
from fedkeel.text import printable
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import UNSEEN, is_stalled_in_first_release
from fedkeel_operator.plugin.kubectl import FEDERATIONS, Kubectl

_POLL_SECONDS = 2


def progress_line(federation: Object) -> str:
    status = federation.get("status", UNSEEN)
    return printable(f"{status['phase']}: {status['message']}")


def _is_stalled(status: Object) -> bool:
    """Say whether the run cannot end until someone acts."""
    conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
    if "Stalled" in conditions:
        return bool(conditions["Stalled"]["status"] == "True")
    return is_stalled_in_first_release(conditions.get("Ready", {}).get("reason"), status["message"])


def wait_until_ended(kubectl: Kubectl, federation: Object) -> Object:
    """Print each change of progress, and return the Federation once its run has ended.

    A failed read is tried again, because a long run may outlast many outages of the API server.
    """
    name = federation["metadata"]["name"]
    line = progress_line(federation)
    last_printed = None
    while True:
        status = federation.get("status", {})
        is_current = status.get("observedGeneration") == federation["metadata"]["generation"]
        if status.get("observedGeneration") and not is_current:
            line = "The operator has not yet seen the last edit"
        if line != last_printed:
            click.echo(line, err=True)
            last_printed = line
        if is_current and status["phase"] in FINAL_PHASES:
            return federation
        if is_current and _is_stalled(status):
            raise click.ClickException(
                f"Federation {name} cannot end until that is fixed; nothing was fetched"
            )
        time.sleep(_POLL_SECONDS)
        try:
            found = kubectl.get(FEDERATIONS, name)
        except click.ClickException as error:
            line = f"Cannot read Federation {name}, and will try again: {error.message.splitlines()[-1]}"
            continue
        if found is None:
            raise click.ClickException(f"Federation {name} has been deleted; fetch again for what it left")
        federation = found
        line = progress_line(found)
