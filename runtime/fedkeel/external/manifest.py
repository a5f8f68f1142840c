"""The objects that run an external site in its own cluster, where there is no operator."""

import json

import yaml

from fedkeel.pki.invites import Invite
from fedkeel.process import Exit
from fedkeel.spec.fields import Section
from fedkeel.spec.pods import FIXED_IDS, Object, restricted_pod
from fedkeel.spec.site_file import SiteFile

FILES = "/etc/fedkeel/site"
STATE = "/var/lib/fedkeel/state"
_SIGNING_KEY = "signing-key.pem"
_HEAD = """\
# The claim {name} will hold the run's models and the log of what this site has sent.
# `kubectl delete -f` deletes it too. To take part in another run beside it, print again with --name.
"""
_KEY_WARNING = "# The Secret holds the site's signing key, which serves for every run. Keep it private.\n"


def manifest(
    file: SiteFile,
    invite: Invite,
    image: str,
    name: str | None,
    *,
    is_for_openshift: bool,
    signing_key: bytes | None = None,
) -> str:
    """Return YAML for a Secret with the invite and site.yaml, a claim for the state, and the site's Job.

    The Secret also gets the `signing_key` of a site that pins peers.
    """
    name = name or f"fedkeel-{file.name}"[:52].rstrip("-")
    # A Job's template cannot change. With the invite's fingerprint in it, the API server refuses another
    # invite under the same name, and the annotation's name tells the user what to do.
    notes = {"fedkeel.io/for-another-invite-use-another-name-or-delete-this-job": invite.fingerprint}
    container = {
        "command": ["fedkeel", "join", f"{FILES}/invite"],
        "args": ["--site", f"{FILES}/site.yaml", "--state-dir", STATE, "--code", "."],
    }
    # That refusal comes after the Secret has been applied, so each invite needs a Secret of its own.
    secret_name = f"{name}-{invite.fingerprint}"
    pod = site_pod(secret_name, name, image, container, is_for_openshift=is_for_openshift)
    meta = {"name": name, "labels": {"app.kubernetes.io/name": "fedkeel-site", "fedkeel.io/site": file.name}}
    job = {
        "backoffLimit": 1_000_000,
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [int(Exit.TERMINATED)]}},
                {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1, 2, int(Exit.RETRY)]}},
            ]
        },
        "template": {"metadata": {"labels": meta["labels"], "annotations": notes}, **pod},
    }
    objects = [
        secret(meta | {"name": secret_name}, file, invite, signing_key),
        claim(meta),
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": meta, "spec": job},
    ]
    return as_yaml(_HEAD.format(name=name), objects, has_signing_key=bool(signing_key))


def secret(meta: Object, file: Section, invite: Invite, signing_key: bytes | None) -> Object:
    """Return the Secret with the invite, the site.yaml `file`, and the signing key if there is one."""
    files = {"invite": invite.to_text()}
    if signing_key:
        files[_SIGNING_KEY] = signing_key.decode()
        # A relative path would lead into a folder that the kubelet deletes when the Secret changes.
        file = file.model_copy(update={"signing_key": f"{FILES}/{_SIGNING_KEY}"})
    files["site.yaml"] = file.model_dump_json(by_alias=True, exclude_unset=True)
    return {"apiVersion": "v1", "kind": "Secret", "metadata": meta, "stringData": files}


def claim(meta: Object) -> Object:
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "10Gi"}}}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": meta, "spec": spec}


def site_pod(
    secret_name: str, claim_name: str, image: str, container: Object, *, is_for_openshift: bool
) -> Object:
    """Return a pod that mounts the site's Secret and its claim."""
    requests = {"cpu": "250m", "memory": "512Mi"}
    container = {"name": "site", "image": image, **container, "resources": {"requests": requests}}
    mounts = {
        "site": (FILES, {"secret": {"secretName": secret_name}}),
        "state": (STATE, {"persistentVolumeClaim": {"claimName": claim_name}}),
    }
    pod = restricted_pod(container, mounts)
    if is_for_openshift:
        for field in FIXED_IDS:
            del pod["spec"]["securityContext"][field]
    return pod


def as_yaml(head: str, objects: list[Object], *, has_signing_key: bool) -> str:
    if has_signing_key:
        head += _KEY_WARNING
    # The round trip through JSON copies the values that appear twice, which YAML would write as anchors.
    return head + yaml.safe_dump_all(json.loads(json.dumps(objects)), sort_keys=False)
