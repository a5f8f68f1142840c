"""Builds the objects of a consortium's gateway: its Deployment, Services, NetworkPolicy and Secret."""

from fedkeel import logs
from fedkeel.consortium.names import CONTROL_PORT, GATEWAY_PORT
from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import Credentials
from fedkeel.spec.consortium import CONSORTIUM, Consortium
from fedkeel.spec.schema import API_VERSION, GROUP
from fedkeel_operator.manifests import names, network, secrets
from fedkeel_operator.manifests.defaults import Defaults
from fedkeel_operator.manifests.names import GATEWAY, Object
from fedkeel_operator.manifests.pods import default_resources, pod_template

_CREDENTIALS_PATH = "/etc/fedkeel/tls"
_TEMPLATE_ANNOTATION = f"{GROUP}/template"
"""A digest of the pod template. Without it, the controller would not notice that a field was removed."""
_LEAVE_A_DEAD_NODE = [
    {
        "key": f"node.kubernetes.io/{state}",
        "operator": "Exists",
        "effect": "NoExecute",
        "tolerationSeconds": 15,
    }
    for state in ("not-ready", "unreachable")
]
"""Kubernetes would leave the gateway on a dead node for five minutes, in which no run could go on."""


def gateway_name(consortium: str) -> str:
    """Return the name of the gateway's Deployment, its external Service and its NetworkPolicy."""
    return f"{consortium}-{GATEWAY}"


def control_address(consortium: Consortium) -> str:
    return f"{_control_name(consortium)}.{consortium.metadata.namespace}.svc:{CONTROL_PORT}"


def credentials_name(consortium: str, control: Authority) -> str:
    """Name the Secret of the control port. Another CA gives another name, which restarts the gateway."""
    return f"{gateway_name(consortium)}-tls-{names.digest(control.fingerprint)}"


def credentials_secret(consortium: Consortium, control: Authority, keys: Credentials) -> Object:
    meta = _metadata(consortium, credentials_name(consortium.metadata.name, control))
    return secrets.secret(meta, keys.files())


def deployment(consortium: Consortium, control: Authority, defaults: Defaults) -> Object:
    meta = consortium.metadata
    wanted = consortium.spec.gateway
    image = wanted.image or defaults.images.aggregator
    container = {
        "name": GATEWAY,
        "image": image,
        "command": ["fedkeel", "gateway"],
        "args": [
            *("--consortium", meta.name, "--namespace", meta.namespace),
            *("--credentials", _CREDENTIALS_PATH),
        ],
        "ports": [
            {"name": "tls", "containerPort": GATEWAY_PORT},
            {"name": "control", "containerPort": CONTROL_PORT},
        ],
        "readinessProbe": {"tcpSocket": {"port": GATEWAY_PORT}, "periodSeconds": 2},
        "resources": default_resources(GATEWAY, defaults.resources_of(GATEWAY), [wanted.pod_template]),
        **defaults.pull_policy_of(image),
    }
    mounts = {
        "fedkeel-tls": (_CREDENTIALS_PATH, {"secret": {"secretName": credentials_name(meta.name, control)}})
    }
    own = {
        "restartPolicy": "Always",
        "containers": [
            {"name": GATEWAY, "env": [{"name": logs.FORMAT_VARIABLE, "value": defaults.log_format}]}
        ],
    }
    labels = names.gateway_labels(meta.name)
    template = pod_template(container, mounts, labels, [defaults.overlay, {"spec": own}, wanted.pod_template])
    # These are added afterwards, because a list in the user's template would replace them.
    tolerations = template["spec"].get("tolerations", [])
    given = {toleration.get("key") for toleration in tolerations}
    template["spec"]["tolerations"] = [
        *tolerations,
        *(t for t in _LEAVE_A_DEAD_NODE if t["key"] not in given),
    ]
    annotations = {_TEMPLATE_ANNOTATION: names.digest(template)}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": _metadata(consortium, gateway_name(meta.name)) | {"annotations": annotations},
        "spec": {
            # The operator talks to one gateway, so a second pod would have no directory.
            "replicas": 1,
            "strategy": {"type": "Recreate"},
            "selector": {"matchLabels": labels},
            "template": template,
        },
    }


def external_service(consortium: Consortium) -> Object:
    name = consortium.metadata.name
    spec = consortium.spec
    meta = _metadata(consortium, gateway_name(name))
    selector = names.gateway_labels(name)
    return network.exposing_service(meta, selector, GATEWAY_PORT, spec.service, spec.external_address)


def control_service(consortium: Consortium) -> Object:
    meta = _metadata(consortium, _control_name(consortium))
    selector = names.gateway_labels(consortium.metadata.name)
    return network.internal_service(meta, selector, CONTROL_PORT, CONTROL_PORT)


def network_policy(consortium: Consortium) -> Object:
    """Build the policy that admits everyone to the members' port, and only the operator to the other."""
    name = consortium.metadata.name
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": _metadata(consortium, gateway_name(name)),
        "spec": {
            "podSelector": {"matchLabels": names.gateway_labels(name)},
            "policyTypes": ["Ingress"],
            "ingress": [
                {"ports": network.ports(CONTROL_PORT), "from": [network.OPERATORS]},
                {"ports": network.ports(GATEWAY_PORT, network.MESH_PORT)},
            ],
        },
    }


def _control_name(consortium: Consortium) -> str:
    return f"{consortium.metadata.name}-control"


def _metadata(consortium: Consortium, name: str) -> Object:
    meta = consortium.metadata
    owner = {"apiVersion": API_VERSION, "kind": CONSORTIUM, "name": meta.name, "uid": meta.uid}
    return {
        "name": name,
        "namespace": meta.namespace,
        "labels": names.gateway_labels(meta.name),
        "ownerReferences": [owner | {"controller": True}],
    }
