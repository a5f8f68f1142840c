"""The command `fetch`, which copies a run's result files to this machine."""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import IO

import click

from fedkeel.status.result_files import HISTORY, SPEC
from fedkeel_operator.manifests.claims import Outcome
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.plugin.following import progress_line, wait_until_ended
from fedkeel_operator.plugin.kubectl import FEDERATIONS, Kubectl, federation_argument, with_kubectl
from fedkeel_operator.plugin.reading import on_store
from fedkeel_operator.plugin.stored import CLAIMS, StoredRun, pick_run, stored_runs


@click.command()
@federation_argument
@click.option(
    "--output", "-o", type=click.Path(path_type=Path), metavar="DIR", help="[default: ./FEDERATION]"
)
@click.option("--wait", is_flag=True, help="First follow the run to its end. Exits 1 if it failed.")
@click.option("--run", metavar="RUN", help="An earlier run: its runId, or a name that `runs` lists.")
@with_kubectl
def fetch(kubectl: Kubectl, federation: str, output: Path | None, wait: bool, run: str | None) -> None:
    """Copy a run's result files, such as last.safetensors and history.jsonl, to this machine.

    It works during a run, after it, and after the Federation has been deleted.

    \b
    Example:
      kubectl fedkeel fetch digits --wait --output results
    """
    from fedkeel.storage.results import STORE, note_failure

    folder = output or Path(federation)
    found = kubectl.get(FEDERATIONS, federation)
    picked = None if run is None else pick_run(kubectl, federation, run)
    if picked and not picked.is_current_run_of(found):
        # Ignore the Federation, because its status describes another run than the one to fetch.
        found = None
    if found and wait:
        found = wait_until_ended(kubectl, found)
    elif found:
        click.echo(progress_line(found), err=True)
    try:
        stored = picked or _latest_run(kubectl, federation, found)
        if not stored.is_readable:
            raise click.ClickException(f"{stored.place} is not bound yet; see kubectl get pvc")
        failure = _failure(stored, found)
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / STORE).exists():
            warning = f"{folder} holds a local run; its result files are replaced until that is run again"
            click.echo(f"Warning: {warning}", err=True)
        with tempfile.TemporaryFile(dir=folder) as archive:
            on_store(kubectl, stored, "export", archive)
            names = _unpack(archive, folder)
        note_failure(folder, failure)
    except click.ClickException as error:
        if (folder / HISTORY).exists():
            raise click.ClickException(f"{error.message}\nWhat {folder} holds is from before") from None
        raise
    except OSError as error:
        raise click.ClickException(
            f"cannot write to {folder} ({error.strerror}); choose another --output"
        ) from None
    for name in names:
        if name != SPEC:
            click.echo(folder / name)
    _warn_of_absences(folder / HISTORY)
    if wait and failure is not None:
        sys.exit(1)


def _warn_of_absences(history: Path) -> None:
    """Warn of sites that missed rounds. This reads the history, because the Federation may be gone."""
    from fedkeel.reports.runs import BadRun, read_history
    from fedkeel.status.absences import Absences

    try:
        warnings = list(map(str, Absences(read_history(history)).worst()))
    except BadRun as error:
        warnings = [f"cannot tell whether a site missed rounds: {error}"]
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)


def _failure(run: StoredRun, federation: Object | None) -> str | None:
    """Return why the run failed, or None if it has not."""
    if federation:
        outcome = Outcome(federation["status"]["phase"], federation["status"]["message"])
    else:
        outcome = run.outcome
    return outcome.message if outcome.phase == "Failed" else None


def _latest_run(kubectl: Kubectl, name: str, federation: Object | None) -> StoredRun:
    """Return the Federation's current run or, if the Federation is gone, its newest readable one."""
    found = stored_runs(kubectl, name)
    if federation is None:
        readable = [run for run in found if run.is_readable]
        if not readable:
            raise click.ClickException(
                f"no Federation {name}, and no results of one, in this namespace; try -n"
            )
        click.echo(f"Federation {name} is gone; reading its newest run, in {readable[-1].place}", err=True)
        return readable[-1]
    status = federation.get("status", {})
    storage = status.get("storage")
    if not storage or status.get("runId") != federation["spec"].get("runId"):
        raise click.ClickException(
            f"the operator has not set up this run of {name} yet; see kubectl fedkeel status {name}"
        )
    if url := storage.get("url"):
        for run in found:
            if run.url == url:
                return run
        raise click.ClickException(
            f"the ConfigMap that says how to read {url} is gone; run fedkeel export {url}"
        )
    # The claim is read by name: if another Federation has taken it over, it has that one's labels.
    claim = kubectl.get(CLAIMS, storage["claimName"])
    if not claim or "deletionTimestamp" in claim["metadata"]:
        raise click.ClickException(f"claim {storage['claimName']} is deleted; see kubectl get pvc")
    return StoredRun(claim)


def _unpack(archive: IO[bytes], folder: Path) -> list[str]:
    """Extract the result files, and return their names.

    Earlier files are replaced only once all are whole.
    """
    from fedkeel.workflows.table import WORKFLOWS

    of_any_workflow = [name for workflow in WORKFLOWS.values() for name in workflow.result_files]
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        names = _extract(archive, {*of_any_workflow, HISTORY, SPEC}, Path(drafts))
        spec = json.loads(Path(drafts, SPEC).read_bytes())
        workflow = WORKFLOWS.get(spec.get("workflow", {}).get("type", "Train"))
        for name in names:
            Path(drafts, name).replace(folder / name)
    for name in of_any_workflow:
        if name in names or not (folder / name).exists():
            continue
        if workflow and name in workflow.result_files:
            # Delete a file that an earlier fetch has left. Otherwise it would be mistaken for this run's.
            (folder / name).unlink()
        else:
            # Keep a file that this workflow never writes. It may be the user's own, or the model that this
            # run has evaluated.
            click.echo(f"Warning: {folder / name} is not of this run, and was left as it is", err=True)
    return names


def _extract(archive: IO[bytes], allowed: set[str], folder: Path) -> list[str]:
    archive.seek(0)
    try:
        with tarfile.open(fileobj=archive) as tar:
            names = [name for name in tar.getnames() if name in allowed]
            # Always ask for HISTORY and SPEC, which every run has. That detects an archive that was cut
            # between two files.
            for name in {*names, HISTORY, SPEC}:
                source = tar.extractfile(name)
                if source is None:
                    raise KeyError(name)
                with (folder / name).open("wb") as target:
                    shutil.copyfileobj(source, target)
    except (tarfile.TarError, KeyError):
        raise click.ClickException("the transfer was cut short and nothing was changed; try again") from None
    return names
