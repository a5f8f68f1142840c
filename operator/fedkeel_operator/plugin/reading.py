"""Runs a fedkeel command on a run's store, in a reader pod that is made for the purpose."""

import contextlib
import json
import time
from typing import IO

import click

from fedkeel_operator.manifests.claims import STORE_PATH
from fedkeel_operator.manifests.reader import READER, reader_pod
from fedkeel_operator.plugin.kubectl import Kubectl
from fedkeel_operator.plugin.stored import StoredRun

_START_TIMEOUT_SECONDS = 300
_HOPELESS = ("CreateContainerConfigError", "ErrImagePull", "ImagePullBackOff", "InvalidImageName")


def on_store(
    kubectl: Kubectl, run: StoredRun, verb: str, output: IO[bytes] | None = None, image: str | None = None
) -> None:
    """Run `fedkeel VERB STORE` in a new reader pod, and delete the pod afterwards."""
    node = None if run.url else _node_with(kubectl, run)
    wanted = reader_pod(run.record, node, image)
    created = kubectl.run("create", "--filename=-", "--output=json", given=wanted)
    pod = json.loads(created)["metadata"]["name"]
    try:
        _wait_until_running(kubectl, pod)
        kubectl.run(
            "exec", pod, f"--container={READER}", "--", "fedkeel", verb, run.url or STORE_PATH, output=output
        )
    finally:
        kubectl.run("delete", "pod", pod, "--ignore-not-found")


def _node_with(kubectl: Kubectl, run: StoredRun) -> str | None:
    """Return the node on which the claim is in use, if any.

    The reader must run on that node, because a claim attaches to one node at a time.
    """
    for pod in kubectl.find("pods", run.labels):
        claims = [
            volume.get("persistentVolumeClaim", {}).get("claimName") for volume in pod["spec"]["volumes"]
        ]
        if run.name in claims and pod["status"]["phase"] == "Running":
            return str(pod["spec"]["nodeName"])
    return None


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
            parts = [*waits, status, *status.get("conditions", ())]
            messages = [part["message"] for part in parts if "message" in part]
            why = messages[0] if messages else status["phase"]
            raise click.ClickException(f"the pod that reads the results does not start: {why}")
