"""A pass that loses a race. It runs in this process, against the real API server."""

from datetime import UTC, datetime

import pytest

from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.controller.publishing import publish
from fedkeel_operator.controller.reconcile import Reconciler
from fedkeel_operator.manifests.defaults import Defaults
from fedkeel_operator.manifests.status import FederationStatus
from tests.builders import manifest

SUSPENDED = manifest(suspend=True)


@pytest.fixture
async def api(monkeypatch):
    # Tests that run in a pod must still go by KUBECONFIG.
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    api = await Api.connect()
    yield api
    await api.close()


async def pass_over(api, namespace, after_reading):
    namespace.apply(SUSPENDED)
    get = api.get

    async def get_and_interfere(*path):
        api.get, body = get, await get(*path)
        # With none, the pass has a status to write even if the installed operator came first.
        body.pop("status", None)
        after_reading(body)
        return body

    api.get = get_and_interfere
    reconciler = Reconciler(api, Defaults(None, 5), namespace.name, "test", lambda: None)
    return await reconciler.reconcile(datetime.now(UTC))


@pytest.mark.parametrize("is_replaced", [False, True], ids=["deleted", "replaced"])
async def test_a_pass_over_a_federation_that_has_just_gone_ends_without_an_error(api, namespace, is_replaced):
    def remove(_):
        namespace.kubectl("delete", "federation", "test")
        if is_replaced:
            namespace.apply(SUSPENDED)

    assert await pass_over(api, namespace, remove) is None


async def test_a_status_reaches_an_edited_federation_but_not_a_new_one_of_its_name(api, namespace):
    namespace.apply(SUSPENDED)
    body, marked = namespace.get("federation", "test"), FederationStatus(round=7)
    namespace.kubectl("annotate", "federation", "test", "edited=yes")
    apply, written = api.apply, []

    async def apply_and_note(*arguments):
        # The installed operator may replace the status at once.
        written.append((await apply(*arguments))["status"]["round"])

    api.apply = apply_and_note
    await publish(api, body, FederationStatus(), marked)
    assert written == [7]

    namespace.kubectl("delete", "federation", "test")
    namespace.apply(SUSPENDED)
    with pytest.raises(Refused, match="has been modified"):
        await publish(api, body, FederationStatus(), marked)
    assert written == [7]


async def test_a_refused_write_to_a_federation_that_stays_is_an_error(api, namespace):
    with pytest.raises(Refused):
        await pass_over(api, namespace, lambda body: body["metadata"].update(name="another"))
