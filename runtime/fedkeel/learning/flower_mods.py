"""Tells the user when a Flower client would run without the mods of its ClientApp.

fedkeel does not run mods. Losing one that protects privacy is an error, and losing any other gives a notice.
"""

import gc
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from fedkeel import notices
from fedkeel.usercode import BadEntrypoint

_PRIVACY_MOD_NAME = re.compile(r"dp(?![a-z])|dpmod|clip|nois|priva|secagg|secure|encrypt|mask", re.IGNORECASE)


def is_client_app(found: object) -> bool:
    """Recognise a ClientApp by its class's name, because the learner's Flower may have no such class."""
    return type(found).__name__ == "ClientApp"


def refusal_of(app: Any) -> BadEntrypoint:
    """Return the error to raise for an entrypoint that is a ClientApp."""
    what = "spec.learner.entrypoint is a ClientApp"
    if mods := _mod_names(app):
        return BadEntrypoint(f"{what}, and {_mods_advice(mods)}")
    if getattr(app, "_registered_funcs", None):
        return BadEntrypoint(f"{what} of the message API, which is not supported; write a fedkeel.Learner")
    return BadEntrypoint(f"{what}; name its client_fn instead")


def check_apps_of(client: object) -> None:
    """Look for ClientApps that the user's code has made, and that would have run this client with mods.

    Raise BadEntrypoint if each of them has a privacy mod. Otherwise name their mods in a notice.
    """
    gc.collect()
    apps = list(filter(is_client_app, gc.get_objects()))
    if inspect.isfunction(client):
        wrapping = [app for app in apps if _wraps(app._call, client, set())]
        # An app may reach the client in a way that cannot be followed. If none is seen to, all of them count.
        if wrapping:
            apps = wrapping
    mods = sorted({mod for app in apps for mod in _mod_names(app)})
    if apps and all(map(_has_privacy_mod, apps)):
        raise BadEntrypoint(f"the code runs this client in a ClientApp, and {_mods_advice(mods)}")
    if mods:
        notices.give(f"The client runs without the mods of its ClientApp: {', '.join(mods)}")


def _has_privacy_mod(app: Any) -> bool:
    return any(_PRIVACY_MOD_NAME.search(name) for name in _mod_names(app))


def _mod_names(app: Any) -> list[str]:
    mods = [mod.func if isinstance(mod, partial) else mod for mod in getattr(app, "_mods", ())]
    return [getattr(mod, "__name__", type(mod).__name__) for mod in mods]


def _mods_advice(mods: list[str]) -> str:
    return (
        f"fedkeel cannot run its mods ({', '.join(mods)}). The client alone would train without whatever "
        "clipping, noise or masking they add. Before you take a mod out, replace it: spec.privacy clips and "
        "adds noise, with mode Local on the site. There is no secure aggregation"
    )


def _wraps(function: Callable[..., Any] | None, client: object, seen: set[int]) -> bool:
    """Return whether `function` is the client, or reaches it through closures.

    Flower keeps the client_fn nowhere but in the closures that wrap it.
    """
    if function is client:
        return True
    if not inspect.isfunction(function) or id(function) in seen:
        return False
    seen.add(id(function))
    return any(_wraps(held, client, seen) for held in inspect.getclosurevars(function).nonlocals.values())
