"""What the pods of a site with several need to find each other, and to show the operator that they have not.

The first pod listens on its port only while it waits for the others. A readiness probe turns that into the
pod's status. So the operator learns of the wait without reaching the pod, even before the site has joined.
"""

from fedkeel.spec.pods import GATHERING_PORT, GROUP_VARIABLE
from fedkeel.spec.schema import GROUP, Federation
from fedkeel_operator.manifests import names
from fedkeel_operator.manifests.names import COLLABORATOR, Object
from fedkeel_operator.manifests.pods import container_named

PODS_ANNOTATION = f"{GROUP}/pods"
"""The site's number of pods. Only a first pod that has our probe has this annotation."""


def group_overlay(federation: Federation, site: str, pods: int, place: str) -> Object:
    """Return the overlay for the site's first pod or its others. `place` is FIRST or OTHER."""
    group = names.digest(federation.metadata.uid, federation.spec.run_id, site, pods)
    container = {"name": COLLABORATOR, "env": [{"name": GROUP_VARIABLE, "value": group}]}
    return {"metadata": {"labels": {names.POD_LABEL: place}}, "spec": {"containers": [container]}}


def add_probe(template: Object, pods: int) -> None:
    """Make a first pod unready while it waits for the others, unless the user has given it a probe."""
    container = container_named(COLLABORATOR, template)
    annotations = template["metadata"].get("annotations", {})
    # A malformed template is left for the API server to reject.
    if "readinessProbe" in container or not isinstance(annotations, dict):
        return
    probe = {"exec": {"command": is_not_listening(GATHERING_PORT)}, "periodSeconds": 5, "timeoutSeconds": 5}
    container["readinessProbe"] = probe
    template["metadata"]["annotations"] = annotations | {PODS_ANNOTATION: str(pods)}


def is_not_listening(port: int) -> list[str]:
    """Return a command that fails while a socket listens on the port. 0A is the kernel's code for that."""
    return ["sh", "-c", f"! grep -qs ':{port:04X} 0*:0000 0A' /proc/net/tcp6 /proc/net/tcp"]
