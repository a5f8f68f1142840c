"""Recognises an entrypoint that is written for Flower, and wraps it in a Learner.

The learners are imported late, because they need a recent Flower. Code that imports an older one for another
purpose still works.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from flwr.client import Client, NumPyClient

from fedkeel.api import Learner, Site
from fedkeel.learning import flower_mods
from fedkeel.usercode import BadEntrypoint


def adapt(found: Any, site: Site) -> Learner | None:
    """Return a Learner if `found` is a ClientApp, a Flower client, its class, or a client_fn."""
    if flower_mods.is_client_app(found):
        return _app_learner(found, site)
    learner = _adapt_client(found, site)
    if learner:
        flower_mods.check_apps_of(found)
    return learner


def _adapt_client(found: Any, site: Site) -> Learner | None:
    if isinstance(found, type) and issubclass(found, NumPyClient):
        found = _instantiate(found, site)
    if isinstance(found, NumPyClient | Client):
        return _client_learner(lambda _: found, site)
    if inspect.isfunction(found):
        return _adapt_function(found, site)
    return None


def _instantiate(client_class: type[NumPyClient], site: Site) -> NumPyClient:
    """Make a client. Its constructor may ask by name for `site` and for any key of the site's config."""
    offered = site.config | {"site": site}
    wanted = inspect.signature(client_class).parameters
    return client_class(**{name: offered[name] for name in wanted if name in offered})


def _adapt_function(function: Callable[[Any], Any], site: Site) -> Learner | None:
    """Return a Learner if the signature is that of a client_fn, which takes a `cid` or a Context."""
    parameters = list(inspect.signature(function).parameters.values())
    if len(parameters) != 1:
        return None
    name = parameters[0].name
    annotation = str(parameters[0].annotation)
    if name == "cid" and "Site" not in annotation:
        return _client_learner(lambda _: function(str(site.index)), site)
    is_named_like_client_fn = "client" in function.__name__ and name in ("context", "ctx")
    if "Context" in annotation or is_named_like_client_fn:
        return _client_learner(function, site)
    return None


def _app_learner(app: Any, site: Site) -> Learner:
    with _needing_recent_flower():
        from fedkeel.learning.flower_app import AppLearner
    return AppLearner(app, site)


def _client_learner(client_fn: Callable[[Any], Any], site: Site) -> Learner:
    with _needing_recent_flower():
        from fedkeel.learning.flower_client import ClientLearner
    return ClientLearner(client_fn, site)


@contextmanager
def _needing_recent_flower() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise BadEntrypoint(
            f"this flwr is too old for fedkeel's adapter ({error}); install flwr 1.42 or later"
        ) from None
