"""The aggregator's Services, and the policies that close every other way into a federation's pods."""

from fedkeel.spec.schema import GROUP, Federation
from fedkeel_operator.manifests import names
from fedkeel_operator.manifests.defaults import Isolation
from fedkeel_operator.manifests.names import Object

GRPC_PORT = 7443
METRICS_PORT = 9090
_MESH_PORT = 15008
"""An ambient mesh tunnels all of a pod's traffic through this port."""
_DNS_PORTS = (53, 5353)
"""OpenShift's DNS pods listen on the second."""
_NODE_PORTS = range(30000, 32768)
_KEYS_ANNOTATION = f"{GROUP}/annotations"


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
                # Meshes must pass the TLS through rather than read it as plain gRPC.
                {"name": "tls", "port": GRPC_PORT, "targetPort": GRPC_PORT, "appProtocol": "tls"},
                {"name": "metrics", "port": METRICS_PORT, "targetPort": METRICS_PORT, "appProtocol": "http"},
            ],
        },
    }


def external_service_name(federation: Federation) -> str:
    return names.plain_name(federation, "external")


def external_service(federation: Federation) -> Object | None:
    aggregator = federation.spec.aggregator
    if not (wanted := aggregator.service):
        return None
    port = int(aggregator.external_address.rpartition(":")[2]) if aggregator.external_address else GRPC_PORT
    on_nodes = {"nodePort": port} if wanted.type == "NodePort" and port in _NODE_PORTS else {}
    meta = names.metadata(federation, external_service_name(federation))
    return {
        "apiVersion": "v1",
        "kind": "Service",
        # The digest shows when an annotation has been taken away.
        "metadata": meta
        | {"annotations": wanted.annotations | {_KEYS_ANNOTATION: names.digest(sorted(wanted.annotations))}},
        "spec": {
            "type": wanted.type,
            "selector": names.labels(federation.metadata.name, names.AGGREGATOR),
            "ports": [{"name": "tls", "port": port, "targetPort": GRPC_PORT, **on_nodes}],
        },
    }


def network_policies(federation: Federation, isolation: Isolation) -> list[Object]:
    """Ports are numbers, because some network plugins drop a rule that names one."""
    name = federation.metadata.name
    aggregator, sites = (
        {"matchLabels": names.labels(name, role)} for role in (names.AGGREGATOR, names.COLLABORATOR)
    )
    operators = {"matchLabels": {names.APP_LABEL: names.APP, names.COMPONENT_LABEL: "operator"}}
    has_outsiders = any(entry.external for entry in federation.spec.collaborators)
    ways_in = [
        {
            "ports": _ports(GRPC_PORT),
            "from": [{"podSelector": sites}, {"namespaceSelector": {}, "podSelector": operators}],
        },
        {"ports": _ports(METRICS_PORT, _MESH_PORT, *([GRPC_PORT] if has_outsiders else []))},
    ]
    of_sites: Object = {"podSelector": sites, "policyTypes": ["Ingress"]}
    if isolation == "egress":
        ways_out = [
            {"ports": _ports(GRPC_PORT, _MESH_PORT), "to": [{"podSelector": aggregator}]},
            # A cluster's DNS may be a pod, a cache on the node, or the cloud's own.
            {"ports": [*_ports(*_DNS_PORTS), *_ports(*_DNS_PORTS, protocol="UDP")]},
        ]
        of_sites |= {"policyTypes": ["Ingress", "Egress"], "egress": ways_out}
    specs = {
        names.plain_name(federation, "sites"): of_sites,
        names.aggregator_name(federation): {
            "podSelector": aggregator,
            "policyTypes": ["Ingress"],
            "ingress": ways_in,
        },
    }
    kind = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy"}
    return [
        kind | {"metadata": names.metadata(federation, name), "spec": spec} for name, spec in specs.items()
    ]


def _ports(*numbers: int, protocol: str = "TCP") -> list[Object]:
    return [{"port": number, "protocol": protocol} for number in numbers]
