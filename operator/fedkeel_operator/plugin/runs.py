"""`runs` and `delete-run`."""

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
    if not (found := stored_runs(kubectl, federation)):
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
@with_kubectl
def delete_run(kubectl: Kubectl, federation: str, run: str, yes: bool) -> None:
    """Delete an earlier run's results, and its sites' claims, for good.

    RUN is a runId, or a name that `runs` lists.

    \b
    Example:
      kubectl fedkeel delete-run digits first-try
    """
    found = pick_run(kubectl, federation, run)
    if found.is_current_run_of(kubectl.get(FEDERATIONS, federation)):
        raise click.ClickException(
            f"{run} is the current run of Federation {federation}; change its runId, or delete it, first"
        )
    states = [
        claim["metadata"]["name"]
        for claim in kubectl.find(CLAIMS, names.labels(federation, names.COLLABORATOR))
        if StoredRun(claim).note(claims.ORIGIN_ANNOTATION) == found.note(claims.ORIGIN_ANNOTATION)
    ]
    doomed = f"the results in {found.place}" + (f", and {len(states)} of the sites' claims" if states else "")
    if not yes:
        click.confirm(f"Delete {doomed}?", abort=True, err=True)
    if found.url:
        try:
            on_store(kubectl, found, "erase")
        except click.ClickException as error:
            raise click.ClickException(
                f"{error.message}\nThe run is still listed. If this lasts, empty {found.url} yourself, "
                f"and then run kubectl delete configmap {found.name}"
            ) from None
    # The record goes last, so that a command that is cut short can be repeated.
    record = f"{'configmaps' if found.url else CLAIMS}/{found.name}"
    kubectl.run("delete", "--wait=false", *(f"{CLAIMS}/{name}" for name in states), record)
    click.echo(f"Deleted {doomed}")


def _state(run: StoredRun, federation: Object | None) -> str:
    if federation and run.is_current_run_of(federation):
        return f"{federation['status']['phase']} (current)"
    return printable(run.note(claims.OUTCOME_ANNOTATION).partition(":")[0]) or "Stopped"
