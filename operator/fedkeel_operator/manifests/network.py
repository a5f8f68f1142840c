"""The aggregator's Services, and the policy that closes every other way into a federation's pods."""

from fedkeel.spec.schema import GROUP, Federation
from fedkeel_operator.manifests import names
from fedkeel_operator.manifests.names import Object

GRPC_PORT = 7443
METRICS_PORT = 9090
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
            "ports": [{"name": "tls", "port": port, "targetPort": GRPC_PORT}],
        },
    }


def network_policy(federation: Federation) -> Object:
    has_outsiders = any(entry.external for entry in federation.spec.collaborators)
    members = {"matchLabels": {names.FEDERATION_LABEL: federation.metadata.name}}
    operators = {"matchLabels": {names.APP_LABEL: names.APP, names.COMPONENT_LABEL: "operator"}}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": names.metadata(federation, names.aggregator_name(federation)),
        "spec": {
            "podSelector": members,
            "policyTypes": ["Ingress"],
            # Only the aggregator has ports with these names, so nothing reaches a collaborator.
            "ingress": [
                {
                    "ports": [{"port": "tls"}],
                    "from": [{"podSelector": members}, {"namespaceSelector": {}, "podSelector": operators}],
                },
                {"ports": [{"port": "metrics"}, *([{"port": "tls"}] if has_outsiders else [])]},
            ],
        },
    }
