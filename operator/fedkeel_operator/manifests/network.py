"""The aggregator's Service, and the policy that closes every other way into a federation's pods."""

from fedkeel.spec.schema import Federation
from fedkeel_operator.manifests import names
from fedkeel_operator.manifests.names import Object

GRPC_PORT = 7443
METRICS_PORT = 9090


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


def network_policy(federation: Federation) -> Object:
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
                {"ports": [{"port": "metrics"}]},
            ],
        },
    }
