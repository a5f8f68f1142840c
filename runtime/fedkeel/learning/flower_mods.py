"""Keeps the mods of a Flower ClientApp, which fedkeel does not run, from being dropped in silence."""

import gc
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from fedkeel import notices
from fedkeel.usercode import BadEntrypoint

_PROTECTIVE = re.compile(r"dp(?![a-z])|dpmod|clip|nois|priva|secagg|secure|encrypt|mask", re.IGNORECASE)


def is_client_app(found: object) -> bool:
    """By its name, because a learner may import a Flower that has no such class."""
    return type(found).__name__ == "ClientApp"


def refusal_of(app: Any) -> BadEntrypoint:
    """The error for an entrypoint that is a ClientApp."""
    what = "spec.learner.entrypoint is a ClientApp"
    if mods := _mods(app):
        return BadEntrypoint(f"{what}, and {_without(mods)}")
    if getattr(app, "_registered_funcs", None):
        return BadEntrypoint(f"{what} of the message API, which is not supported; write a fedkeel.Learner")
    return BadEntrypoint(f"{what}; name its client_fn instead")


def check_apps_of(client: object) -> None:
    """Look for a ClientApp that the user's code has made, and that would have run this client with mods."""
    gc.collect()
    apps = list(filter(is_client_app, gc.get_objects()))
    if inspect.isfunction(client):
        # An app may reach the client in a way that cannot be followed, so in doubt all of them count.
        apps = [app for app in apps if _holds(app._call, client, set())] or apps
    mods = sorted({mod for app in apps for mod in _mods(app)})
    if apps and all(any(map(_PROTECTIVE.search, _mods(app))) for app in apps):
        raise BadEntrypoint(f"the code runs this client in a ClientApp, and {_without(mods)}")
    if mods:
        notices.give(f"The client runs without the mods of its ClientApp: {', '.join(mods)}")


def _mods(app: Any) -> list[str]:
    mods = [mod.func if isinstance(mod, partial) else mod for mod in getattr(app, "_mods", ())]
    return [getattr(mod, "__name__", type(mod).__name__) for mod in mods]


def _without(mods: list[str]) -> str:
    return (
        f"fedkeel cannot run its mods ({', '.join(mods)}). The client alone would train without whatever "
        "clipping, noise or masking they add. Before you take a mod out, replace it: spec.privacy clips and "
        "adds noise, with mode Local on the site. There is no secure aggregation"
    )


def _holds(function: Callable[..., Any] | None, client: object, seen: set[int]) -> bool:
    """Flower keeps the client_fn only in the closures that wrap it."""
    if function is client:
        return True
    if not inspect.isfunction(function) or id(function) in seen:
        return False
    seen.add(id(function))
    return any(_holds(held, client, seen) for held in inspect.getclosurevars(function).nonlocals.values())
