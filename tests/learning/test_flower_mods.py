"""A ClientApp's mods run or are refused by name. None is dropped in silence."""

from functools import partial

import numpy as np
import pytest
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client import mod as older_mods
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod, adaptiveclipping_mod, fixedclipping_mod, message_size_mod

from fedkeel import Site, Task
from fedkeel.learning.flower import adapt
from fedkeel.usercode import BadEntrypoint

SITE = Site(name="a")


class Echo(NumPyClient):
    def fit(self, parameters, config):
        return [array + 0.001 for array in parameters], 1, {}


def new_client_fn():
    def client_fn(context: Context):
        return Echo().to_client()

    return client_fn


def echo(message, context):
    arrays = message.content["arrays"]
    shifted = type(arrays)([array + 0.001 for array in arrays.to_numpy_ndarrays()])
    content = RecordDict({"arrays": shifted, "metrics": MetricRecord({"num-examples": 1})})
    return Message(content, reply_to=message)


def app_with_mods(*mods):
    app = ClientApp(mods=list(mods))
    app.train()(echo)
    return app


def app_with_mods_on_train(*mods):
    app = ClientApp()
    app.train(mods=list(mods))(echo)
    return app


def app_of_a_client_fn(*mods):
    return ClientApp(new_client_fn(), mods=list(mods))


@pytest.mark.parametrize("make_app", [app_with_mods, app_with_mods_on_train, app_of_a_client_fn])
@pytest.mark.parametrize(
    ("mod", "expected"),
    [
        (fixedclipping_mod, "fixedclipping_mod .* spec.privacy"),
        (partial(adaptiveclipping_mod), "adaptiveclipping_mod .* spec.privacy"),
        (older_mods.fixedclipping_mod, "fixedclipping_mod .* spec.privacy"),
        (older_mods.secagg_mod, "secagg_mod .* spec.secureAggregation"),
        (older_mods.secaggplus_mod, "secaggplus_mod .* spec.secureAggregation"),
    ],
)
def test_a_mod_that_needs_flowers_server_is_refused_by_name(make_app, mod, expected):
    with pytest.raises(BadEntrypoint, match=expected) as refusal:
        adapt(make_app(message_size_mod, mod), SITE)
    assert "message_size_mod" not in str(refusal.value)


def test_a_users_own_mod_runs_whatever_its_name():
    seen = []

    def fixedclipping_mod(message, context, call_next):
        seen.append(message.metadata.message_type)
        return call_next(message, context)

    adapt(app_with_mods(fixedclipping_mod), SITE).train({"0": np.zeros(1)}, Task())
    assert seen == ["train"]


@pytest.mark.parametrize(
    ("make_app", "mod"), [(app_with_mods_on_train, LocalDpMod), (app_of_a_client_fn, older_mods.LocalDpMod)]
)
def test_local_dp_adds_noise_that_does_not_follow_the_tasks_seed(make_app, mod):
    app = make_app(mod(clipping_norm=1, sensitivity=1, epsilon=1, delta=1e-5))
    first, second = (adapt(app, SITE).train({"0": np.zeros(10_000)}, Task(seed=1)).model["0"] for _ in "12")
    assert first.std() == pytest.approx(np.sqrt(2 * np.log(1.25 / 1e-5)), rel=0.1)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


@pytest.mark.parametrize(
    ("mod", "expected"),
    [
        (older_mods.LocalDpMod(1, 1, 1, 1e-5), "LocalDpMod.* Name the app"),
        (older_mods.secaggplus_mod, "secaggplus_mod .* spec.secureAggregation"),
    ],
)
def test_a_client_fn_is_refused_if_it_would_lose_a_protective_mod(mod, expected):
    client_fn = new_client_fn()
    _app = ClientApp(client_fn, mods=[message_size_mod, mod])
    with pytest.raises(BadEntrypoint, match=expected):
        adapt(client_fn, SITE)


def test_so_is_one_that_the_app_reaches_through_another_function():
    client_fn = new_client_fn()
    hidden = [client_fn]
    _app = ClientApp(lambda context: hidden[0](context), mods=[partial(fixedclipping_mod)])
    with pytest.raises(BadEntrypoint, match="fixedclipping_mod"):
        adapt(client_fn, SITE)


def test_any_other_mod_that_a_client_fn_loses_is_pointed_out():
    client_fn = new_client_fn()
    _app = ClientApp(client_fn, mods=[message_size_mod])
    with pytest.warns(UserWarning, match="without the mods of its ClientApp: message_size_mod. Name the app"):
        adapt(client_fn, SITE)
