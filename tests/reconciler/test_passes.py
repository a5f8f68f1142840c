"""A pass that loses a race."""

import pytest

from fedkeel_operator.controller.api import Refused
from fedkeel_operator.controller.publishing import publish
from fedkeel_operator.manifests.status import FederationStatus


def pass_over(world, after_reading):
    world.federate()
    get = world.api.get

    async def get_and_interfere(*path):
        world.api.get, body = get, await get(*path)
        after_reading(body)
        return body

    world.api.get = get_and_interfere
    return world.step()


@pytest.mark.parametrize("is_replaced", [False, True], ids=["deleted", "replaced"])
def test_a_pass_over_a_federation_that_has_just_gone_ends_its_worker_without_an_error(world, is_replaced):
    def remove(_):
        world.client.delete("federations/test")
        if is_replaced:
            world.federate()

    assert pass_over(world, remove) is None


def test_an_undisturbed_pass_asks_for_another(world):
    assert pass_over(world, lambda _: None) is not None


def test_a_status_reaches_an_edited_federation_but_not_a_new_one_of_its_name(world):
    world.federate()
    body, marked = world.get("federations/test"), FederationStatus(round=7)
    world.edit(rounds=5)
    world.run(publish(world.api, body, FederationStatus(), marked))
    assert world.status()["round"] == 7

    world.client.delete("federations/test")
    world.federate()
    with pytest.raises(Refused, match="has been modified"):
        world.run(publish(world.api, body, FederationStatus(), marked))
    assert "round" not in world.status()


def test_a_refused_write_to_a_federation_that_stays_is_an_error(world):
    with pytest.raises(Refused):
        pass_over(world, lambda body: body["metadata"].update(name="another"))
