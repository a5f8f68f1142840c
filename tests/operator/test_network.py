"""No network plugin is run, so the policies are read here as the API's reference says to read them."""

import pytest

from fedkeel.spec.loader import parse_federation
from fedkeel_operator.manifests import gateway, names
from fedkeel_operator.manifests.network import network_policies, site_policy
from tests.builders import manifest
from tests.operator.test_consortia import CONSORTIUM

PODS = {
    "aggregator": names.labels("test", names.AGGREGATOR),
    "site": names.labels("test", names.COLLABORATOR),
    "pod of a": names.labels("test", names.COLLABORATOR, "a"),
    "pod of b": names.labels("test", names.COLLABORATOR, "b"),
    "operator": {names.APP_LABEL: names.APP, names.COMPONENT_LABEL: "operator"},
    "gateway": names.gateway_labels("c"),
    "other gateway": names.gateway_labels("other"),
    "stranger": names.labels("other", names.COLLABORATOR),
}


def selects(peer, pod):
    return peer["podSelector"]["matchLabels"].items() <= PODS[pod].items()


def is_allowed(source, target, port, isolation="ingress", **options):
    meta = {"name": "test", "namespace": "ns", "uid": "uid"}
    federation = parse_federation(manifest(**options) | {"metadata": meta})
    policies = [*network_policies(federation, isolation), site_policy(federation, "a", isolation)]
    policies.append(gateway.network_policy(CONSORTIUM))
    specs = [policy["spec"] for policy in policies]

    wanted = {"port": port, "protocol": "TCP"}

    def passes(pod, direction, key, other):
        own = [spec for spec in specs if selects(spec, pod) and direction in spec["policyTypes"]]
        rules = [rule for spec in own for rule in spec.get(direction.lower(), ())]
        open_rules = [rule for rule in rules if "ports" not in rule or wanted in rule["ports"]]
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
        ("pod of a", "pod of a", 40000, True, True),
        ("pod of b", "pod of a", 40000, False, False),
        ("pod of a", "pod of b", 40000, False, False),
        ("aggregator", "pod of a", 40000, False, False),
        ("stranger", "pod of a", 40000, False, False),
    ],
)
def test_who_reaches_whom(source, target, port, usually, with_limited_egress):
    assert is_allowed(source, target, port) == usually
    assert is_allowed(source, target, port, "egress") == with_limited_egress


def test_with_an_external_site_anyone_reaches_the_aggregator():
    assert is_allowed("stranger", "aggregator", 7443, sites=[{"name": "far", "external": True}])


@pytest.mark.parametrize(
    ("source", "target", "port", "allowed"),
    [
        ("gateway", "aggregator", 7443, True),
        ("other gateway", "aggregator", 7443, False),
        ("stranger", "aggregator", 7443, False),
        ("stranger", "gateway", 7443, True),
        ("operator", "gateway", 7445, True),
        ("aggregator", "gateway", 7445, False),
    ],
)
def test_who_reaches_whom_in_a_consortium(source, target, port, allowed):
    sites = [{"name": "far", "external": True}]
    assert is_allowed(source, target, port, sites=sites, consortium="c", learner={"name": "n"}) == allowed
