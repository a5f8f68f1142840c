"""The pod that every process of ours runs in, whether the operator makes it or `join` prints it."""

from collections.abc import Mapping
from typing import Any

Object = dict[str, Any]
Mounts = Mapping[str, tuple[str, Object]]
"""Maps a volume's name to its mount path and its source."""

WITHOUT_STORAGE_VARIABLE = "FEDKEEL_WITHOUT_STORAGE"
"""Tells the aggregator which entries of `collaborators` keep their state only in their pods.

It is a variable because an older image would refuse an unknown flag.
"""

IMAGE_FILE_VARIABLE = "FEDKEEL_IMAGE_FILE"
"""Names a file in which a site's image digest appears soon after its pod has started."""

GROUP_VARIABLE = "FEDKEEL_POD_GROUP"
"""Has the same value in the pods that form one site together, and another in every other pod.

It keeps out a pod that has dialled the wrong address. It is no secret, so it authenticates nobody.
"""
GATHERING_PORT = 7444
"""A site's first pod listens here while it waits for the site's other pods, and at no other time."""

FIXED_IDS = dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), 65532)
"""The pod's user and group IDs. OpenShift refuses a pod that sets them, and assigns its own."""

_HOME = "/home/fedkeel"


def restricted_pod(container: Object, mounts: Mounts) -> Object:
    """Return a pod template for this container that passes the `restricted` Pod Security level."""
    mounts = {
        "fedkeel-tmp": ("/tmp", {"emptyDir": {}}),
        "fedkeel-home": (_HOME, {"emptyDir": {}}),
        # The runtime's default of 64 MiB is too small for a DataLoader's workers.
        "fedkeel-shm": ("/dev/shm", {"emptyDir": {"medium": "Memory"}}),
        **mounts,
    }
    defaults = {
        # torch looks up the user's name, and in a user's image this UID may have none.
        "env": [{"name": "HOME", "value": _HOME}, {"name": "USER", "value": "fedkeel"}],
        "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in mounts.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    return {
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": {
                "runAsNonRoot": True,
                **FIXED_IDS,
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [defaults | container],
            "volumes": [{"name": name, **source} for name, (_, source) in mounts.items()],
        }
    }
