import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import IO

import click

from fedkeel.storage.results import BEST, CROSS_SITE, HISTORY, LAST, RESULT_FILES, SPEC, STORE, note_failure
from fedkeel_operator.manifests import names
from fedkeel_operator.manifests.claims import STORE_PATH
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.reader import READER, reader_pod
from fedkeel_operator.plugin.following import progress_line, wait_until_ended
from fedkeel_operator.plugin.kubectl import FEDERATIONS, Kubectl, federation_argument, with_kubectl

_START_TIMEOUT_SECONDS = 300
_HOPELESS = ("CreateContainerConfigError", "ErrImagePull", "ImagePullBackOff", "InvalidImageName")


@click.command()
@federation_argument
@click.option(
    "--output", "-o", type=click.Path(path_type=Path), metavar="DIR", help="[default: ./FEDERATION]"
)
@click.option("--wait", is_flag=True, help="First follow the run to its end. Exits 1 if it failed.")
@with_kubectl
def fetch(kubectl: Kubectl, federation: str, output: Path | None, wait: bool) -> None:
    """Copy last.safetensors, best.safetensors and history.jsonl to this machine.

    It works during a run, after it, and after the Federation has been deleted.

    \b
    Example:
      kubectl fedkeel fetch digits --wait --output results
    """
    folder, found = output or Path(federation), kubectl.get(FEDERATIONS, federation)
    if found and wait:
        found = wait_until_ended(kubectl, found)
    elif found:
        click.echo(progress_line(found), err=True)
    status = (found or {}).get("status", {})
    failure = status["message"] if status.get("phase") == "Failed" else None
    try:
        results, node = _find_results(kubectl, federation, found)
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / STORE).exists():
            warning = f"{folder} holds a local run; its result files are replaced until that is run again"
            click.echo(f"Warning: {warning}", err=True)
        with tempfile.TemporaryFile(dir=folder) as archive:
            _read_through(kubectl, reader_pod(results, node), results.get("data", {}).get("url"), archive)
            _unpack(archive, folder)
        note_failure(folder, failure)
    except click.ClickException as error:
        if (folder / HISTORY).exists():
            raise click.ClickException(f"{error.message}\nWhat {folder} holds is from before") from None
        raise
    except OSError as error:
        raise click.ClickException(
            f"cannot write to {folder} ({error.strerror}); choose another --output"
        ) from None
    for name in (LAST, BEST, HISTORY):
        click.echo(folder / name)
    _warn_of_absences(folder / HISTORY)
    if wait and failure is not None:
        sys.exit(1)


def _warn_of_absences(history: Path) -> None:
    """They are taken from the history, because the Federation may be gone."""
    from fedkeel.reports.runs import BadRun, read_history
    from fedkeel.status.absences import Absences

    try:
        warnings = list(map(str, Absences(read_history(history)).worst()))
    except BadRun as error:
        warnings = [f"cannot tell whether a site missed rounds: {error}"]
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)


def _find_results(kubectl: Kubectl, name: str, federation: Object | None) -> tuple[Object, str | None]:
    """The claim, or the ConfigMap that names the URL, and the node on which the claim is in use."""
    labels = names.labels(name, names.AGGREGATOR)
    if federation is None:
        found = [r for r in kubectl.find("persistentvolumeclaims", labels) if _is_usable(r)]
        with contextlib.suppress(click.ClickException):
            found += [r for r in kubectl.find("configmaps", labels) if "url" in r.get("data", {})]
        if not found:
            raise click.ClickException(
                f"no Federation {name}, and no results of one, in this namespace; try -n"
            )
        newest = max(found, key=lambda results: results["metadata"]["creationTimestamp"])
        place = newest["data"]["url"] if "data" in newest else f"claim, {newest['metadata']['name']}"
        click.echo(f"Federation {name} is gone; reading its newest {place}", err=True)
        return newest, None
    if not (storage := federation.get("status", {}).get("storage")):
        raise click.ClickException(f"the operator has not set up Federation {name} yet; see kubectl describe")
    if url := storage.get("url"):
        for record in kubectl.find("configmaps", labels):
            if record.get("data", {}).get("url") == url:
                return record, None
        raise click.ClickException(
            f"the ConfigMap that says how to read {url} is gone; run fedkeel export {url}"
        )
    claim = kubectl.get("persistentvolumeclaims", storage["claimName"])
    if not (claim and _is_usable(claim)):
        raise click.ClickException(
            f"claim {storage['claimName']} is not bound yet, or is deleted; see kubectl get pvc"
        )
    nodes = [p["spec"]["nodeName"] for p in kubectl.find("pods", labels) if p["status"]["phase"] == "Running"]
    return claim, next(iter(nodes), None)


def _is_usable(claim: Object) -> bool:
    return claim["status"].get("phase") == "Bound" and "deletionTimestamp" not in claim["metadata"]


def _read_through(kubectl: Kubectl, wanted: Object, url: str | None, archive: IO[bytes]) -> None:
    pod = json.loads(kubectl.run("create", "--filename=-", "--output=json", given=wanted))["metadata"]["name"]
    try:
        _wait_until_running(kubectl, pod)
        kubectl.run(
            "exec", pod, f"--container={READER}", "--", "fedkeel", "export", url or STORE_PATH, output=archive
        )
    finally:
        kubectl.run("delete", "pod", pod, "--ignore-not-found")


def _wait_until_running(kubectl: Kubectl, pod: str) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while True:
        with contextlib.suppress(click.ClickException):
            kubectl.run("wait", f"pod/{pod}", "--for=condition=Ready", "--timeout=5s")
            return
        status = json.loads(kubectl.run("get", "pod", pod, "--output=json"))["status"]
        waits = [container["state"].get("waiting", {}) for container in status.get("containerStatuses", ())]
        hopeless = status["phase"] == "Failed" or any(wait.get("reason") in _HOPELESS for wait in waits)
        if hopeless or time.monotonic() > deadline:
            why = next(
                (
                    part["message"]
                    for part in (*waits, status, *status.get("conditions", ()))
                    if "message" in part
                ),
                status["phase"],
            )
            raise click.ClickException(f"the pod that reads the results does not start: {why}")


def _unpack(archive: IO[bytes], folder: Path) -> None:
    """Only the known names are taken, and earlier files are replaced only once all are whole."""
    archive.seek(0)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        try:
            with tarfile.open(fileobj=archive) as tar:
                for name in (LAST, BEST, HISTORY, *({CROSS_SITE, SPEC} & set(tar.getnames()))):
                    if (source := tar.extractfile(name)) is None:
                        raise KeyError(name)
                    with Path(drafts, name).open("wb") as target:
                        shutil.copyfileobj(source, target)
        except (tarfile.TarError, KeyError):
            raise click.ClickException(
                "the transfer was cut short and nothing was changed; try again"
            ) from None
        for name in RESULT_FILES:
            if (draft := Path(drafts, name)).exists():
                draft.replace(folder / name)
            else:
                # It would be taken for this run's.
                (folder / name).unlink(missing_ok=True)
