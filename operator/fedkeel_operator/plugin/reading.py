"""Runs a command of fedkeel's on a run's store, in a pod that is made for that."""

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
    wanted = reader_pod(run.record, None if run.url else _node_with(kubectl, run), image)
    pod = json.loads(kubectl.run("create", "--filename=-", "--output=json", given=wanted))["metadata"]["name"]
    try:
        _wait_until_running(kubectl, pod)
        kubectl.run(
            "exec", pod, f"--container={READER}", "--", "fedkeel", verb, run.url or STORE_PATH, output=output
        )
    finally:
        kubectl.run("delete", "pod", pod, "--ignore-not-found")


def _node_with(kubectl: Kubectl, run: StoredRun) -> str | None:
    """The node on which the claim is in use, because it can be attached to only one."""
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
            why = next(
                (
                    part["message"]
                    for part in (*waits, status, *status.get("conditions", ()))
                    if "message" in part
                ),
                status["phase"],
            )
            raise click.ClickException(f"the pod that reads the results does not start: {why}")
