"""Builds a run's Services, and the NetworkPolicies that block other traffic to a run's pods."""

from fedkeel.consortium import names as consortium_names
from fedkeel.spec.parties import Service
from fedkeel.spec.schema import GROUP, Federation
from fedkeel_operator.manifests import names
from fedkeel_operator.manifests.defaults import Isolation
from fedkeel_operator.manifests.names import Object

GRPC_PORT = 7443
METRICS_PORT = 9090
MESH_PORT = 15008
"""An ambient mesh tunnels all of a pod's traffic through this port."""
_DNS_PORTS = (53, 5353)
"""OpenShift's DNS pods listen on 5353."""
_NODE_PORTS = range(30000, 32768)
_KEYS_ANNOTATION = f"{GROUP}/annotations"
OPERATORS = {
    "namespaceSelector": {},
    "podSelector": {"matchLabels": {names.APP_LABEL: names.APP, names.COMPONENT_LABEL: "operator"}},
}
"""A NetworkPolicy's peer that stands for the operator's pod, in whichever namespace that is."""


def aggregator_host(federation: Federation) -> str:
    return f"{names.aggregator_name(federation)}.{federation.metadata.namespace}.svc"


def aggregator_address(federation: Federation) -> str:
    return f"{aggregator_host(federation)}:{GRPC_PORT}"


def service(federation: Federation) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": names.metadata(federation, names.aggregator_name(federation)),
        "spec": {
            "selector": names.labels(federation.metadata.name, names.AGGREGATOR),
            "ports": [
                # Declare the port as TLS, so that a mesh passes it through and does not read it as gRPC.
                {"name": "tls", "port": GRPC_PORT, "targetPort": GRPC_PORT, "appProtocol": "tls"},
                {"name": "metrics", "port": METRICS_PORT, "targetPort": METRICS_PORT, "appProtocol": "http"},
            ],
        },
    }


def external_service_name(federation: Federation) -> str:
    return names.plain_name(federation, "external")


def external_service(federation: Federation) -> Object | None:
    """Build the Service for external sites, if the spec asks for one."""
    aggregator = federation.spec.aggregator
    if not aggregator.service:
        return None
    meta = names.metadata(federation, external_service_name(federation))
    selector = names.labels(federation.metadata.name, names.AGGREGATOR)
    return exposing_service(meta, selector, GRPC_PORT, aggregator.service, aggregator.external_address)


def run_service(federation: Federation, origin: str) -> Object | None:
    """Build the Service by which a consortium's gateway reaches the aggregator, if there is a consortium."""
    if not federation.spec.consortium:
        return None
    name = consortium_names.run_service(federation.spec.consortium, consortium_names.run_id(origin))
    selector = names.labels(federation.metadata.name, names.AGGREGATOR)
    return internal_service(names.metadata(federation, name), selector, consortium_names.RUN_PORT, GRPC_PORT)


def internal_service(meta: Object, selector: dict[str, str], number: int, target: int) -> Object:
    """Build a Service with one port, for TLS."""
    port = {"name": "tls", "port": number, "targetPort": target, "appProtocol": "tls"}
    spec = {"selector": selector, "ports": [port]}
    return {"apiVersion": "v1", "kind": "Service", "metadata": meta, "spec": spec}


def exposing_service(
    meta: Object, selector: dict[str, str], target: int, wanted: Service, address: str | None
) -> Object:
    """Build a Service for external sites. Its port is that of the `address` which they dial."""
    number = target
    if address:
        number = int(address.rpartition(":")[2])
    port = {"name": "tls", "port": number, "targetPort": target}
    if wanted.type == "NodePort" and number in _NODE_PORTS:
        port["nodePort"] = number
    # Add a digest of the annotations' keys, so that removing one from the spec updates the Service.
    # The controller would not notice otherwise, because it ignores a Service's extra annotations.
    annotations = wanted.annotations | {_KEYS_ANNOTATION: names.digest(sorted(wanted.annotations))}
    spec: Object = {"type": wanted.type, "selector": selector, "ports": [port]}
    if address and address.startswith("["):
        # A Service gets only the cluster's first family unless it asks for both, and that is usually IPv4.
        spec["ipFamilyPolicy"] = "PreferDualStack"
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": meta | {"annotations": annotations},
        "spec": spec,
    }


def network_policies(federation: Federation, isolation: Isolation) -> list[Object]:
    """Build the sites' policy and the aggregator's."""
    aggregator = {"matchLabels": names.labels(federation.metadata.name, names.AGGREGATOR)}
    sites = {"matchLabels": names.labels(federation.metadata.name, names.COLLABORATOR)}

    sites_spec: Object = {"podSelector": sites, "policyTypes": ["Ingress"]}
    if isolation == "egress":
        sites_spec["policyTypes"].append("Egress")
        sites_spec["egress"] = [
            {"ports": ports(GRPC_PORT, MESH_PORT), "to": [{"podSelector": aggregator}]},
            # DNS is allowed to any address: it may be a pod, a cache on the node, or the cloud's own.
            {"ports": [*ports(*_DNS_PORTS), *ports(*_DNS_PORTS, protocol="UDP")]},
        ]

    open_to_all = [METRICS_PORT, MESH_PORT]
    callers = [{"podSelector": sites}, OPERATORS]
    if consortium := federation.spec.consortium:
        callers.append({"podSelector": {"matchLabels": names.gateway_labels(consortium)}})
    elif any(entry.external for entry in federation.spec.collaborators):
        open_to_all.append(GRPC_PORT)
    ingress = [{"ports": ports(GRPC_PORT), "from": callers}, {"ports": ports(*open_to_all)}]
    aggregator_spec = {"podSelector": aggregator, "policyTypes": ["Ingress"], "ingress": ingress}
    return [
        _policy(federation, names.plain_name(federation, "sites"), sites_spec),
        _policy(federation, names.aggregator_name(federation), aggregator_spec),
    ]


def first_pod_host(federation: Federation, site: str) -> str:
    return f"{names.other_pods_name(federation, site)}.{federation.metadata.namespace}.svc"


def first_pod_service(federation: Federation, site: str) -> Object:
    """Build the headless Service through which a site's other pods find its first."""
    own = names.labels(federation.metadata.name, names.COLLABORATOR, site)
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": names.metadata(federation, names.other_pods_name(federation, site), site),
        "spec": {
            "clusterIP": "None",
            "selector": own | {names.POD_LABEL: names.FIRST},
            # A readiness probe of the user's may not pass until the group has formed.
            "publishNotReadyAddresses": True,
        },
    }


def site_policy(federation: Federation, site: str, isolation: Isolation) -> Object:
    """Build the policy that lets a site's pods reach each other. It adds to the policy of all sites.

    It names no ports, because gloo and NCCL listen on random ones.
    """
    own = {"matchLabels": names.labels(federation.metadata.name, names.COLLABORATOR, site)}
    peers = [{"podSelector": own}]
    spec: Object = {"podSelector": own, "policyTypes": ["Ingress"], "ingress": [{"from": peers}]}
    if isolation == "egress":
        spec["policyTypes"].append("Egress")
        spec["egress"] = [{"to": peers}]
    return _policy(federation, names.other_pods_name(federation, site), spec, site)


def _policy(federation: Federation, name: str, spec: Object, site: str | None = None) -> Object:
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": names.metadata(federation, name, site),
        "spec": spec,
    }


def ports(*numbers: int, protocol: str = "TCP") -> list[Object]:
    """List ports by number, because some network plugins drop a rule that gives a port's name."""
    return [{"port": number, "protocol": protocol} for number in numbers]
