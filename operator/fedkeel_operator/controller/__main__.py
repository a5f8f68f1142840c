"""Starts the operator.

kopf only watches. Its timers and change handlers would add a finalizer and annotations, and its
event handlers are never retried, so each event just wakes a worker that reads the truth itself.
"""

import asyncio
import json
import logging
import os
from functools import partial
from typing import Any, get_args

import click
import kopf

from fedkeel import logs
from fedkeel.spec.consortium import CONSORTIUM, CONSORTIUMS, INVITATIONS
from fedkeel.spec.schema import GROUP, KIND, PLURAL, VERSION
from fedkeel_operator.controller.api import Api
from fedkeel_operator.controller.consortia import Attendances
from fedkeel_operator.controller.consortia.offer_changes import OfferChanges
from fedkeel_operator.controller.consortia.reconcile import ConsortiumReconciler, Surroundings
from fedkeel_operator.controller.health import LivenessProbe
from fedkeel_operator.controller.reconcile import Reconciler
from fedkeel_operator.controller.resync import ResyncLoop
from fedkeel_operator.controller.server import start_server
from fedkeel_operator.controller.workers import Workers
from fedkeel_operator.manifests.defaults import Defaults, Isolation
from fedkeel_operator.manifests.names import FEDERATION_LABEL
from fedkeel_operator.manifests.status import Images

_CRD_CHECK_SECONDS = 5


@kopf.on.startup()
async def start(memo: kopf.Memo, **_: Any) -> None:
    memo.api = await Api.connect()
    # Wait for the CRD, because kopf looks for it only once. Otherwise the operator would look healthy and
    # do nothing.
    while not await memo.api.serves_federations():
        logging.getLogger(__name__).warning("Waiting for the Federation CRD; apply crds/, or set crd.install")
        await asyncio.sleep(_CRD_CHECK_SECONDS)
    attendances: Attendances = {}
    memo.workers = Workers(KIND, partial(Reconciler, memo.api, memo.defaults, attendances))
    surroundings = Surroundings(memo.api, memo.defaults, attendances, memo.workers.wake)
    memo.consortia = Workers(CONSORTIUM, partial(ConsortiumReconciler, surroundings))
    memo.offer_changes = OfferChanges(memo.consortia.wake)
    memo.resync = ResyncLoop(memo.api, memo.namespaces, memo.workers.wake, memo.consortia.wake)
    memo.server = None
    if memo.liveness:
        memo.server = await start_server(memo.liveness, LivenessProbe(memo.resync))


@kopf.on.cleanup()
async def stop(memo: kopf.Memo, **_: Any) -> None:
    memo.resync.close()
    if memo.server:
        await memo.server.cleanup()
    await memo.consortia.close()
    await memo.workers.close()
    await memo.api.close()


@kopf.on.event(GROUP, VERSION, PLURAL)
async def federation_changed(event: kopf.RawEvent, meta: kopf.Meta, memo: kopf.Memo, **_: Any) -> None:
    memo.workers.wake(meta["namespace"], meta["name"])
    memo.offer_changes.note(event["object"], is_deleted=event["type"] == "DELETED")


@kopf.on.event(GROUP, VERSION, CONSORTIUMS)
async def consortium_changed(meta: kopf.Meta, memo: kopf.Memo, **_: Any) -> None:
    memo.consortia.wake(meta["namespace"], meta["name"])


@kopf.on.event(GROUP, VERSION, INVITATIONS)
async def invitation_changed(meta: kopf.Meta, spec: kopf.Spec, memo: kopf.Memo, **_: Any) -> None:
    memo.consortia.wake(meta["namespace"], spec["consortium"])


@kopf.on.event("batch", "v1", "jobs", labels={FEDERATION_LABEL: kopf.PRESENT})
async def job_changed(meta: kopf.Meta, memo: kopf.Memo, **_: Any) -> None:
    if name := meta.labels[FEDERATION_LABEL]:
        memo.workers.wake(meta["namespace"], name)


@click.command()
@click.option("--aggregator-image", required=True)
@click.option("--collaborator-image", required=True)
@click.option(
    "--linger-seconds", type=int, required=True, help="How long a finished aggregator serves metrics."
)
@click.option("--liveness", metavar="URL", help="Where to answer probes. Its port serves /metrics too.")
@click.option("--namespace", "namespaces", multiple=True, help="Watch only these.  [default: all]")
@click.option("--pull-secret", "pull_secrets", multiple=True, help="For pods in whose namespace it exists.")
@click.option("--resources", type=json.loads, default="{}", help="JSON: default resources by container name.")
@click.option("--pull-policy", help="For the two images above.")
@click.option("--openshift", is_flag=True, help="Let the cluster assign the pods' user and group IDs.")
@click.option(
    "--isolation",
    type=click.Choice(get_args(Isolation)),
    default="ingress",
    help="What NetworkPolicies limit.",
)
def main(
    aggregator_image: str,
    collaborator_image: str,
    linger_seconds: int,
    liveness: str | None,
    namespaces: tuple[str, ...],
    pull_secrets: tuple[str, ...],
    resources: dict[str, Any],
    pull_policy: str | None,
    openshift: bool,
    isolation: Isolation,
) -> None:
    """Turn Federations into pods."""
    logs.configure("%(asctime)s %(levelname)s %(name)s %(message)s")
    for chatty in ("kopf.objects", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True
    settings.posting.enabled = False
    settings.watching.connect_timeout = 30
    settings.watching.label_selectors["batch", "v1", "jobs"] = FEDERATION_LABEL
    images = Images(aggregator=aggregator_image, collaborator=collaborator_image)
    log_format = os.environ.get(logs.FORMAT_VARIABLE, "text")
    defaults = Defaults(
        images, linger_seconds, pull_secrets, resources, log_format, pull_policy, openshift, isolation
    )
    memo = kopf.Memo(defaults=defaults, namespaces=namespaces, liveness=liveness)
    kopf.run(settings=settings, memo=memo, standalone=True, clusterwide=not namespaces, namespaces=namespaces)


if __name__ == "__main__":
    main()
