"""The commands `suspend` and `resume`. Both only set `spec.suspend`, so a GitOps tool may set it back."""

import json

import click

from fedkeel_operator.manifests.status import planned_rounds
from fedkeel_operator.plugin.kubectl import FEDERATIONS, Kubectl, federation_argument, with_kubectl

_TIMEOUT = click.option(
    "--timeout", default="5m", show_default=True, help="How long to wait for the pods to end."
)


@click.command()
@federation_argument
@_TIMEOUT
@with_kubectl
def suspend(kubectl: Kubectl, federation: str, timeout: str) -> None:
    """End a run's pods, and keep its place.

    \b
    Example:
      kubectl fedkeel suspend digits
    """
    if kubectl.federation(federation).get("status", {}).get("phase") == "Succeeded":
        raise click.ClickException(f"Federation {federation} has succeeded, so there is nothing to suspend")
    _suspend(kubectl, federation, timeout)
    click.echo(kubectl.federation(federation)["status"]["message"])


@click.command()
@federation_argument
@_TIMEOUT
@with_kubectl
def resume(kubectl: Kubectl, federation: str, timeout: str) -> None:
    """Go on with a suspended run, or try a failed one again from its last round.

    \b
    Example:
      kubectl fedkeel resume digits
    """
    found = kubectl.federation(federation)
    phase = found.get("status", {}).get("phase", "Pending")
    if phase == "Failed":
        _suspend(kubectl, federation, timeout)
    elif not found["spec"].get("suspend"):
        can_go_on = phase == "Succeeded" and planned_rounds(found["spec"])
        advice = "; raise spec.rounds to go on" if can_go_on else ""
        click.echo(f"Federation {federation} is {phase}, not suspended{advice}")
        return
    _set(kubectl, federation, False)
    click.echo(f"Resuming after round {found.get('status', {}).get('round', 0)}")


def _suspend(kubectl: Kubectl, name: str, timeout: str) -> None:
    _set(kubectl, name, True)
    kubectl.run(
        "wait", f"{FEDERATIONS}/{name}", "--for=jsonpath={.status.phase}=Suspended", f"--timeout={timeout}"
    )


def _set(kubectl: Kubectl, name: str, value: bool) -> None:
    kubectl.run(
        "patch",
        f"{FEDERATIONS}/{name}",
        "--type=merge",
        f"--patch={json.dumps({'spec': {'suspend': value}})}",
    )
