"""A ClientApp's mods are never dropped in silence, and no advice drops them."""

from functools import partial

import pytest
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import LocalDpMod, fixedclipping_mod, message_size_mod, secaggplus_mod
from flwr.common import Context

from fedkeel import Site
from fedkeel.learning.flower import adapt
from fedkeel.usercode import BadEntrypoint

SITE = Site(name="a")


def new_client_fn():
    def client_fn(context: Context):
        return NumPyClient().to_client()

    return client_fn


@pytest.mark.parametrize(
    ("mod", "name"),
    [
        (LocalDpMod(1, 1, 1, 1e-5), "LocalDpMod"),
        (fixedclipping_mod, "fixedclipping"),
        (secaggplus_mod, "secagg"),
    ],
)
def test_a_protective_mod_is_refused_by_name_whichever_is_the_entrypoint(mod, name):
    client_fn = new_client_fn()
    app = ClientApp(client_fn, mods=[message_size_mod, mod])
    for entrypoint in (app, client_fn):
        with pytest.raises(BadEntrypoint, match=f"{name}.*spec.privacy") as refusal:
            adapt(entrypoint, SITE)
        assert "client_fn" not in str(refusal.value)


def test_so_is_one_around_a_function_that_calls_the_client_fn():
    client_fn = new_client_fn()
    hidden = [client_fn]
    _app = ClientApp(lambda context: hidden[0](context), mods=[partial(fixedclipping_mod)])
    with pytest.raises(BadEntrypoint, match="fixedclipping_mod"):
        adapt(client_fn, SITE)


def test_another_mod_is_pointed_out():
    client_fn = new_client_fn()
    app = ClientApp(client_fn, mods=[message_size_mod])
    with pytest.warns(UserWarning, match="without the mods of its ClientApp: message_size_mod"):
        adapt(client_fn, SITE)
    with pytest.raises(BadEntrypoint, match="cannot run its mods"):
        adapt(app, SITE)


def test_an_app_of_the_message_api_is_not_sent_to_a_client_fn():
    app = ClientApp()
    app.train(mods=[fixedclipping_mod])(lambda message, context: message)
    with pytest.raises(BadEntrypoint, match="message API"):
        adapt(app, SITE)
