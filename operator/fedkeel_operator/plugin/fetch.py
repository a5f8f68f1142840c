import json
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import IO

import click

from fedkeel.spec.schema import GROUP, PLURAL
from fedkeel.storage.results import BEST, HISTORY, LAST
from fedkeel_operator.manifests import names
from fedkeel_operator.manifests.claims import IMAGE_ANNOTATION
from fedkeel_operator.manifests.jobs import STORE_PATH
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.reader import READER, reader_pod
from fedkeel_operator.plugin.kubectl import Kubectl

_START_TIMEOUT = "5m"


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
    claims = sorted(
        kubectl.find("persistentvolumeclaims", labels), key=lambda c: c["metadata"]["creationTimestamp"]
    )
    if federation is None:
        if not claims:
            raise click.ClickException(
                f"no Federation {name}, and no results of one, in this namespace; try -n"
            )
        claim = claims[-1]
        click.echo(
            f"Federation {name} is gone; reading its newest claim, {claim['metadata']['name']}", err=True
        )
        return reader_pod(claim, claim["metadata"]["annotations"][IMAGE_ANNOTATION], {}, None)
    status, aggregator = federation.get("status", {}), federation["spec"].get("aggregator", {})
    claim_name = status.get("storage", {}).get("claimName")
    bound = [c for c in claims if c["metadata"]["name"] == claim_name and c["status"].get("phase") == "Bound"]
    if not bound:
        why = status.get("message") or "the operator has not seen it yet"
        raise click.ClickException(
            f"Federation {name} has no bound claim, so there is nothing to fetch: {why}"
        )
    nodes = [p["spec"]["nodeName"] for p in kubectl.find("pods", labels) if p["status"]["phase"] == "Running"]
    image = aggregator.get("image") or status["images"]["aggregator"]
    return reader_pod(
        bound[0], image, aggregator.get("podTemplate", {}).get("spec", {}), next(iter(nodes), None)
    )


def _read_through(kubectl: Kubectl, wanted: Object, archive: IO[bytes]) -> None:
    pod = (
        "pod/"
        + json.loads(kubectl.run("create", "--filename=-", "--output=json", given=wanted))["metadata"]["name"]
    )
    try:
        kubectl.run("wait", pod, "--for=condition=Ready", f"--timeout={_START_TIMEOUT}")
        kubectl.run(
            "exec", pod, f"--container={READER}", "--", "fedkeel", "export", STORE_PATH, output=archive
        )
    finally:
        kubectl.run("delete", pod, "--ignore-not-found")


def _unpack(archive: IO[bytes], folder: Path) -> None:
    """Only the three known names are taken, and earlier files are replaced only once all three are whole."""
    archive.seek(0)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        try:
            with tarfile.open(fileobj=archive) as tar:
                for name in (LAST, BEST, HISTORY):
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
