"""No network plugin is run, so the policies are read here as the API's reference says to read them."""

import pytest

from fedkeel.spec.loader import parse_federation
from fedkeel_operator.manifests import names
from fedkeel_operator.manifests.network import network_policies
from tests.builders import manifest

PODS = {
    "aggregator": names.labels("test", names.AGGREGATOR),
    "site": names.labels("test", names.COLLABORATOR),
    "operator": {names.APP_LABEL: names.APP, names.COMPONENT_LABEL: "operator"},
    "stranger": names.labels("other", names.COLLABORATOR),
}


def selects(peer, pod):
    return peer["podSelector"]["matchLabels"].items() <= PODS[pod].items()


def is_allowed(source, target, port, isolation="ingress", **options):
    meta = {"name": "test", "namespace": "ns", "uid": "uid"}
    federation = parse_federation(manifest(**options) | {"metadata": meta})
    specs = [policy["spec"] for policy in network_policies(federation, isolation)]

    def passes(pod, direction, key, other):
        own = [spec for spec in specs if selects(spec, pod) and direction in spec["policyTypes"]]
        rules = [rule for spec in own for rule in spec.get(direction.lower(), ())]
        open_rules = [rule for rule in rules if {"port": port, "protocol": "TCP"} in rule["ports"]]
        return not own or any(key not in r or any(selects(p, other) for p in r[key]) for r in open_rules)

    return passes(source, "Egress", "to", target) and passes(target, "Ingress", "from", source)


@pytest.mark.parametrize(
    ("source", "target", "port", "usually", "with_limited_egress"),
    [
        ("site", "aggregator", 7443, True, True),
        ("site", "aggregator", 15008, True, True),
        ("operator", "aggregator", 7443, True, True),
        ("stranger", "aggregator", 9090, True, True),
        ("stranger", "aggregator", 7443, False, False),
        ("aggregator", "site", 7443, False, False),
        ("site", "stranger", 53, True, True),
        ("site", "stranger", 443, True, False),
        ("site", "stranger", 7443, True, False),
        ("aggregator", "stranger", 443, True, True),
    ],
)
def test_who_reaches_whom(source, target, port, usually, with_limited_egress):
    assert is_allowed(source, target, port) == usually
    assert is_allowed(source, target, port, "egress") == with_limited_egress


def test_with_an_external_site_anyone_reaches_the_aggregator():
    assert is_allowed("stranger", "aggregator", 7443, sites=[{"name": "far", "external": True}])
