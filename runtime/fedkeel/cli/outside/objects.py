"""The objects that run an external site in its own cluster, where there is no operator."""

import json
from typing import Any

import yaml

from fedkeel.pki.invites import Invite
from fedkeel.process import Exit
from fedkeel.spec.site_file import SiteFile

_FILES, _STATE, _HOME = "/etc/fedkeel/site", "/var/lib/fedkeel/state", "/home/fedkeel"
_USER_ID = 65532


def manifest(file: SiteFile, invite: Invite, image: str) -> str:
    name = f"fedkeel-{file.name}"[:52].rstrip("-")
    meta = {"name": name, "labels": {"app.kubernetes.io/name": "fedkeel-site", "fedkeel.io/site": file.name}}
    files = {"invite": invite.to_text(), "site.yaml": file.model_dump_json(by_alias=True, exclude_unset=True)}
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "10Gi"}}}
    job = {
        "backoffLimit": 1_000_000,
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [int(Exit.TERMINATED)]}},
                {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1, 2, int(Exit.RETRY)]}},
            ]
        },
        "template": {"metadata": {"labels": meta["labels"]}, "spec": _pod(name, image)},
    }
    objects = [
        {"apiVersion": "v1", "kind": "Secret", "metadata": meta, "stringData": files},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": meta, "spec": claim},
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": meta, "spec": job},
    ]
    # Through JSON, or values that appear twice would be written as YAML anchors.
    return yaml.safe_dump_all(json.loads(json.dumps(objects)), sort_keys=False)


def _pod(name: str, image: str) -> dict[str, Any]:
    """It passes the `restricted` Pod Security level."""
    mounts: dict[str, tuple[str, dict[str, Any]]] = {
        "site": (_FILES, {"secret": {"secretName": name}}),
        "state": (_STATE, {"persistentVolumeClaim": {"claimName": name}}),
        "home": (_HOME, {"emptyDir": {}}),
        "tmp": ("/tmp", {"emptyDir": {}}),
        "shm": ("/dev/shm", {"emptyDir": {"medium": "Memory"}}),
    }
    container = {
        "name": "site",
        "image": image,
        "command": ["fedkeel", "join", f"{_FILES}/invite"],
        "args": ["--site", f"{_FILES}/site.yaml", "--state-dir", _STATE, "--code", "."],
        "env": [{"name": "HOME", "value": _HOME}, {"name": "USER", "value": "fedkeel"}],
        "resources": {"requests": {"cpu": "250m", "memory": "512Mi"}},
        "volumeMounts": [{"name": volume, "mountPath": path} for volume, (path, _) in mounts.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    return {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "securityContext": {
            "runAsNonRoot": True,
            **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), _USER_ID),
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": [{"name": volume, **source} for volume, (_, source) in mounts.items()],
    }
