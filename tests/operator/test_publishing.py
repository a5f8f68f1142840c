from unittest import mock

import pytest

from fedkeel_operator.controller.api import Refused
from fedkeel_operator.controller.publishing import publish
from fedkeel_operator.manifests.status import FederationStatus
from tests.builders import manifest


async def test_a_conflict_that_no_newer_version_explains_is_not_tried_again():
    body = manifest() | {"metadata": {"name": "test", "namespace": "n", "uid": "u", "resourceVersion": "1"}}
    api = mock.AsyncMock(**{"get.return_value": body, "apply.side_effect": [Refused(409, "conflict"), body]})
    with pytest.raises(Refused, match="conflict"):
        await publish(api, body, FederationStatus(), FederationStatus(round=7))
