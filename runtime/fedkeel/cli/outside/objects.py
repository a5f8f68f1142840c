"""The objects that run an external site in its own cluster, where there is no operator."""

import json

import yaml

from fedkeel.pki.invites import Invite
from fedkeel.process import Exit
from fedkeel.spec.pods import Object, restricted_pod
from fedkeel.spec.site_file import SiteFile

_FILES, _STATE = "/etc/fedkeel/site", "/var/lib/fedkeel/state"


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
        "template": {"metadata": {"labels": meta["labels"]}, **_pod(name, image)},
    }
    objects = [
        {"apiVersion": "v1", "kind": "Secret", "metadata": meta, "stringData": files},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": meta, "spec": claim},
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": meta, "spec": job},
    ]
    # Through JSON, or values that appear twice would be written as YAML anchors.
    return yaml.safe_dump_all(json.loads(json.dumps(objects)), sort_keys=False)


def _pod(name: str, image: str) -> Object:
    container = {
        "name": "site",
        "image": image,
        "command": ["fedkeel", "join", f"{_FILES}/invite"],
        "args": ["--site", f"{_FILES}/site.yaml", "--state-dir", _STATE, "--code", "."],
        "resources": {"requests": {"cpu": "250m", "memory": "512Mi"}},
    }
    mounts = {
        "site": (_FILES, {"secret": {"secretName": name}}),
        "state": (_STATE, {"persistentVolumeClaim": {"claimName": name}}),
    }
    return restricted_pod(container, mounts)
