import contextlib
import json
import shutil
import tarfile
import tempfile
import time
from pathlib import Path
from typing import IO

import click

from fedkeel.spec.schema import GROUP, PLURAL
from fedkeel.storage.results import BEST, CROSS_SITE, HISTORY, LAST
from fedkeel_operator.manifests import names
from fedkeel_operator.manifests.claims import STORE_PATH
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.reader import READER, reader_pod
from fedkeel_operator.plugin.kubectl import Kubectl

_START_TIMEOUT_SECONDS = 300
_HOPELESS = ("CreateContainerConfigError", "ErrImagePull", "ImagePullBackOff", "InvalidImageName")


@click.command()
@click.argument("federation")
@click.option(
    "--output", "-o", type=click.Path(path_type=Path), metavar="DIR", help="[default: ./FEDERATION]"
)
@click.option("--namespace", "-n", help="As for kubectl.")
@click.option("--context", help="As for kubectl.")
@click.option("--kubeconfig", help="As for kubectl.")
def fetch(
    federation: str, output: Path | None, namespace: str | None, context: str | None, kubeconfig: str | None
) -> None:
    """Copy last.safetensors, best.safetensors and history.jsonl to this machine.

    It works during a run, after it, and after the Federation has been deleted.

    \b
    Example:
      kubectl fedkeel fetch digits --output results
    """
    kubectl, folder = Kubectl(kubeconfig, context, namespace), output or Path(federation)
    wanted = _reader_for(kubectl, federation)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as archive:
            _read_through(kubectl, wanted, archive)
            _unpack(archive, folder)
    except OSError as error:
        raise click.ClickException(
            f"cannot write to {folder} ({error.strerror}); choose another --output"
        ) from None
    for name in (LAST, BEST, HISTORY):
        click.echo(folder / name)


def _reader_for(kubectl: Kubectl, name: str) -> Object:
    labels = names.labels(name, names.AGGREGATOR)
    federation = kubectl.get(f"{PLURAL}.{GROUP}", name)
    claims = [
        claim
        for claim in kubectl.find("persistentvolumeclaims", labels)
        if claim["status"].get("phase") == "Bound" and "deletionTimestamp" not in claim["metadata"]
    ]
    if federation is None:
        if not claims:
            raise click.ClickException(
                f"no Federation {name}, and no results of one, in this namespace; try -n"
            )
        claim = max(claims, key=lambda claim: claim["metadata"]["creationTimestamp"])
        click.echo(
            f"Federation {name} is gone; reading its newest claim, {claim['metadata']['name']}", err=True
        )
        return reader_pod(claim, None)
    claim_name = federation.get("status", {}).get("storage", {}).get("claimName")
    if claim_name is None:
        raise click.ClickException(f"the operator has not set up Federation {name} yet; see kubectl describe")
    if not (current := [claim for claim in claims if claim["metadata"]["name"] == claim_name]):
        raise click.ClickException(f"claim {claim_name} is not bound yet, or is deleted; see kubectl get pvc")
    nodes = [p["spec"]["nodeName"] for p in kubectl.find("pods", labels) if p["status"]["phase"] == "Running"]
    return reader_pod(current[0], next(iter(nodes), None))


def _read_through(kubectl: Kubectl, wanted: Object, archive: IO[bytes]) -> None:
    pod = json.loads(kubectl.run("create", "--filename=-", "--output=json", given=wanted))["metadata"]["name"]
    try:
        _wait_until_running(kubectl, pod)
        kubectl.run(
            "exec", pod, f"--container={READER}", "--", "fedkeel", "export", STORE_PATH, output=archive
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
                for name in (LAST, BEST, HISTORY, *({CROSS_SITE} & set(tar.getnames()))):
                    if (source := tar.extractfile(name)) is None:
                        raise KeyError(name)
                    with Path(drafts, name).open("wb") as target:
                        shutil.copyfileobj(source, target)
        except (tarfile.TarError, KeyError):
            raise click.ClickException(
                "the transfer was cut short and nothing was changed; try again"
            ) from None
        for draft in Path(drafts).iterdir():
            draft.replace(folder / draft.name)
