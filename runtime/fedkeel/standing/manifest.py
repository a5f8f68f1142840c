"""The objects that serve a consortium's member in its own cluster, where there is no operator."""

from fedkeel.external.manifest import FILES, STATE, as_yaml, claim, secret, site_pod
from fedkeel.pki.invites import Invite
from fedkeel.standing.site import Site

METRICS_PORT = 9464
_HEAD = """\
# The claim {name} will hold the site's key, its counts of privacy, its audit log and the runs' models.
# `kubectl delete -f` deletes it too. Add your data's volume to the Deployment.
# To decide on runs: kubectl exec -it deployment/{name} -- fedkeel site list
"""


def manifest(site: Site, invite: Invite, image: str, name: str | None, *, is_for_openshift: bool) -> str:
    """Return YAML for a Secret with the invite and site.yaml, a claim for the state, and a Deployment."""
    file = site.file
    name = name or f"fedkeel-{file.name}"[:52].rstrip("-")
    labels = {
        "app.kubernetes.io/name": "fedkeel-site",
        "app.kubernetes.io/instance": name,
        "fedkeel.io/site": file.name,
    }
    meta = {"name": name, "labels": labels}
    # Without a signingKey of the user's own, the key is made in the claim.
    key = site.signing_key()
    signing_key = key.path.read_bytes() if file.signing_key or key.path.exists() else None
    container = {
        "command": ["fedkeel", "site", "serve", "--metrics-listen", f"0.0.0.0:{METRICS_PORT}"],
        "ports": [{"name": "metrics", "containerPort": METRICS_PORT}],
    }
    pod = site_pod(name, name, image, container, is_for_openshift=is_for_openshift)
    pod["spec"]["restartPolicy"] = "Always"
    [serving] = pod["spec"]["containers"]
    # As variables, these also reach the commands that a person runs with `kubectl exec`.
    places = {"FEDKEEL_SITE": f"{FILES}/site.yaml", "FEDKEEL_STATE_DIR": STATE, "FEDKEEL_CODE": "."}
    serving["env"] += [{"name": variable, "value": value} for variable, value in places.items()]
    enrolling = {field: value for field, value in serving.items() if field != "ports"}
    enrolling |= {"name": "enrol", "command": ["fedkeel", "site", "enrol", f"{FILES}/invite"]}
    pod["spec"]["initContainers"] = [enrolling]
    # A new invite changes the template, so the pod is replaced and enrols with it.
    notes = {"fedkeel.io/invite": invite.fingerprint, "kubectl.kubernetes.io/default-container": "site"}
    deployment = {
        "replicas": 1,
        "strategy": {"type": "Recreate"},
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels, "annotations": notes}, **pod},
    }
    objects = [
        secret(meta, file, invite, signing_key),
        claim(meta),
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": meta, "spec": deployment},
    ]
    return as_yaml(_HEAD.format(name=name), objects, has_signing_key=bool(signing_key))
