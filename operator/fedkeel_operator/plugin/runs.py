"""The commands `runs` and `delete-run`, which list and delete stored runs."""

import json

import click

from fedkeel.text import printable
from fedkeel_operator.manifests import claims, names
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.plugin.kubectl import FEDERATIONS, Kubectl, federation_argument, with_kubectl
from fedkeel_operator.plugin.reading import on_store
from fedkeel_operator.plugin.stored import CLAIMS, StoredRun, pick_run, stored_runs
from fedkeel_operator.plugin.tables import table


@click.command()
@federation_argument
@with_kubectl
def runs(kubectl: Kubectl, federation: str) -> None:
    """List the runs that are stored under a name, oldest first.

    \b
    Example:
      kubectl fedkeel runs digits
    """
    found = stored_runs(kubectl, federation)
    if not found:
        raise click.ClickException(f"no run of {federation} is stored in this namespace; try -n")
    current = kubectl.get(FEDERATIONS, federation)
    rows = [
        (run.name, run.run_id or "-", run.created_at, _state(run, current), run.url or "claim")
        for run in found
    ]
    click.echo("\n".join(table([("NAME", "RUN ID", "CREATED", "STATE", "STORED IN"), *rows])))


@click.command()
@federation_argument
@click.argument("run")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@click.option("--image", help="For a run in an object store: the image that deletes it.  [default: its own]")
@with_kubectl
def delete_run(kubectl: Kubectl, federation: str, run: str, yes: bool, image: str | None) -> None:
    """Delete an earlier run's results, and its sites' claims, for good.

    RUN is a runId, or a name that `runs` lists.

    \b
    Example:
      kubectl fedkeel delete-run digits first-try
    """
    found = pick_run(kubectl, federation, run)
    _refuse_if_needed(kubectl, found, run)
    origin = found.annotation(claims.ORIGIN_ANNOTATION)
    site_claims = [
        f"{CLAIMS}/{claim['metadata']['name']}"
        for claim in kubectl.find(CLAIMS, names.labels(federation, names.COLLABORATOR))
        if StoredRun(claim).annotation(claims.ORIGIN_ANNOTATION) == origin
    ]
    what = f"the results in {found.place}"
    if site_claims:
        what += f", and {len(site_claims)} of the sites' claims"
    if not yes:
        click.confirm(f"Delete {what}?", abort=True, err=True)
    if found.url:
        _erase(kubectl, found, image)
    # Delete the run's own claim or ConfigMap last, so that a command that is cut short can be repeated.
    resource = "configmaps" if found.url else CLAIMS
    kubectl.run("delete", "--wait=false", *site_claims, f"{resource}/{found.name}")
    click.echo(f"Deleted {what}")


def _refuse_if_needed(kubectl: Kubectl, run: StoredRun, called: str) -> None:
    """Raise an error if a Federation still uses the run, or if its claim is the user's own."""
    for federation in json.loads(kubectl.run("get", FEDERATIONS, "--output=json"))["items"]:
        name = federation["metadata"]["name"]
        if run.is_current_run_of(federation):
            raise click.ClickException(
                f"{called} is the current run of Federation {name}; change its runId, or delete it, first"
            )
    if claims.is_the_users_own(run.record):
        raise click.ClickException(
            f"fedkeel did not make the claim {run.name}, which may hold other files too; "
            f"if it does not, run kubectl delete pvc {run.name}"
        )


def _erase(kubectl: Kubectl, run: StoredRun, image: str | None) -> None:
    """Delete a run's files from its object store."""
    try:
        on_store(kubectl, run, "erase", image=image)
    except click.ClickException as error:
        # This error of click's is the only sign that the image has the first release, which lacks `erase`.
        if "No such command" in error.message:
            raise click.ClickException(
                "the run's image has fedkeel 0.1.0, which cannot delete a run; name a newer one with --image"
            ) from None
        raise click.ClickException(
            f"{error.message}\nThe run is still listed. If this lasts, empty {run.url} yourself, "
            f"and then run kubectl delete configmap {run.name}"
        ) from None


def _state(run: StoredRun, federation: Object | None) -> str:
    if federation and run.is_current_run_of(federation):
        return f"{federation['status'].get('phase', 'Pending')} (current)"
    return printable(run.outcome.phase) or "Stopped"
