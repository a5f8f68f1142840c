"""Keeps a consortium's gateway running: its Deployment, its Services, its policy and its certificate."""

from dataclasses import dataclass, replace
from datetime import datetime

from fedkeel.pki.authority import Authority, is_due
from fedkeel.spec.consortium import Consortium
from fedkeel.transport import addresses
from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.controller.consortia import Blocked
from fedkeel_operator.controller.consortia.roster import Roster
from fedkeel_operator.controller.consortia.vault import refuse_exposure
from fedkeel_operator.controller.owned import NameTaken, apply_owned, delete_owned
from fedkeel_operator.controller.reporting import CHILD_REFUSED, Finding
from fedkeel_operator.controller.states import condition, holds
from fedkeel_operator.manifests import gateway, secrets
from fedkeel_operator.manifests.defaults import Defaults
from fedkeel_operator.manifests.names import Object


@dataclass(frozen=True)
class GatewayState:
    """What applying a gateway's objects has shown."""

    blocker: Finding | None = None
    load_balancer: str | None = None
    """The HOST:PORT that the cluster has given the external Service."""


async def apply_gateway(
    api: Api, consortium: Consortium, roster: Roster, defaults: Defaults, control_address: str, now: datetime
) -> GatewayState:
    """Bring the gateway's objects in line with the spec.

    The parts that a user's settings can spoil come last, so that they cannot hold up the certificate.
    """
    try:
        await _ensure_certificate(api, consortium, roster.control, control_address, now)
        await _apply_policy(api, consortium, defaults)
        await apply_owned(api, gateway.control_service(consortium))
        refuse_exposure(consortium, roster, consortium.spec.gateway.pod_template, "spec.gateway.podTemplate")
        namespace = consortium.metadata.namespace
        pull_secrets = [name for name in defaults.pull_secrets if await api.get("Secret", namespace, name)]
        defaults = replace(defaults, pull_secrets=tuple(pull_secrets))
        deployment = await apply_owned(api, gateway.deployment(consortium, roster.control, defaults))
        service = await apply_owned(api, gateway.external_service(consortium))
    except Blocked as blocked:
        return GatewayState(Finding(blocked.reason, str(blocked)))
    except (Refused, NameTaken) as error:
        return GatewayState(Finding(CHILD_REFUSED, f"Cannot set up the gateway: {error}"))
    if holds(deployment, "ReplicaFailure"):
        refusal = condition(deployment, "ReplicaFailure")["message"]
        return GatewayState(Finding(CHILD_REFUSED, f"Cannot start the gateway's pod: {refusal}"))
    return GatewayState(load_balancer=_load_balancer_of(service))


async def _ensure_certificate(
    api: Api, consortium: Consortium, control: Authority, control_address: str, now: datetime
) -> None:
    meta = consortium.metadata
    name = gateway.credentials_name(meta.name, control)
    found = await api.get("Secret", meta.namespace, name)
    if found and not is_due(secrets.read_certificate(found), now):
        return
    host, _ = addresses.split(control_address)
    secret = gateway.credentials_secret(consortium, control, control.issue_server([host], now))
    if found:
        await api.patch("Secret", meta.namespace, name, {"data": secret["data"]})
    else:
        await api.create(secret)


async def _apply_policy(api: Api, consortium: Consortium, defaults: Defaults) -> None:
    meta = consortium.metadata
    if defaults.isolation == "none":
        await delete_owned(api, "NetworkPolicy", meta.namespace, gateway.gateway_name(meta.name), meta.uid)
    else:
        await apply_owned(api, gateway.network_policy(consortium))


def _load_balancer_of(service: Object) -> str | None:
    for entry in service.get("status", {}).get("loadBalancer", {}).get("ingress", ()):
        if host := entry.get("hostname") or entry.get("ip"):
            return addresses.join(host, service["spec"]["ports"][0]["port"])
    return None
