"""Makes sure that no Flower mod is dropped in silence.

A ClientApp runs its own mods, but a few of Flower's are one half of a protocol whose other half is in
Flower's server. Those are refused. A client that is named without its app would lose every mod.
"""

import gc
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from fedkeel import notices
from fedkeel.usercode import BadEntrypoint

_MASKING = "Flower's server to exchange its keys. Set spec.secureAggregation"
_CLIPPING = "Flower's server to send its norm and to add the noise. Set spec.privacy, with a fixed clipNorm"
_NEEDS = {
    "secagg_mod": _MASKING,
    "secaggplus_mod": _MASKING,
    "fixedclipping_mod": _CLIPPING,
    "adaptiveclipping_mod": _CLIPPING,
}
"""For each of Flower's mods that cannot run here, what it needs and what replaces it."""
_PRIVACY_MOD_NAME = re.compile(r"dp(?![a-z])|dpmod|clip|nois|priva|secagg|secure|encrypt|mask", re.IGNORECASE)


def is_client_app(found: object) -> bool:
    """Recognise a ClientApp by its class's name, because the learner's Flower may have no such class."""
    return _is_app_class(type(found))


def require_runnable(function: Callable[..., Any]) -> None:
    """Raise BadEntrypoint if this function of an app is wrapped in mods that need Flower's server."""
    if refusals := _refusals(_mods_around(function)):
        raise BadEntrypoint(f"the ClientApp cannot run with all of its mods. {refusals}")


def names_around(function: Callable[..., Any]) -> str:
    """List the mods that wrap this function of an app."""
    return ", ".join(map(_name, _mods_around(function)))


def check_apps_of(client: object) -> None:
    """Look for ClientApps that the user's code has made, and that would have run this client with mods.

    Raise BadEntrypoint if each of them has a privacy mod. Otherwise name their mods in a notice.
    """
    apps = _apps_with_a_client_fn()
    if inspect.isfunction(client):
        wrapping = [app for app in apps if _wraps(app._call, client, set())]
        # An app may reach the client in a way that cannot be followed. If none is seen to, all of them count.
        if wrapping:
            apps = wrapping
    mods = [_unwrapped(mod) for app in apps for mod in app._mods]
    names = ", ".join(sorted(set(map(_name, mods))))
    advice = _refusals(mods) or "Name the app in spec.learner.entrypoint, and they run"
    if apps and all(map(_has_privacy_mod, apps)):
        raise BadEntrypoint(
            f"the code runs this client in a ClientApp with mods ({names}), and the client alone would train "
            f"without their clipping, noise or masking. {advice}"
        )
    if mods:
        notices.give(f"The client runs without the mods of its ClientApp: {names}. {advice}")


def _is_app_class(kind: type) -> bool:
    return any(base.__name__ == "ClientApp" for base in inspect.getmro(kind))


def _apps_with_a_client_fn() -> list[Any]:
    gc.collect()
    alive = gc.get_objects()
    classes = set(filter(_is_app_class, set(map(type, alive))))
    return [found for found in alive if type(found) in classes and getattr(found, "_call", None)]


def _refusals(mods: list[Any]) -> str:
    """Say what replaces each of the mods that cannot run. A user's own mod may have any name."""
    names = {_name(mod) for mod in mods if str(getattr(mod, "__module__", "")).startswith("flwr.")}
    refused = sorted(names & _NEEDS.keys())
    return ". ".join(f"{name} needs {_NEEDS[name]}, and then take the mod out" for name in refused)


def _mods_around(function: Callable[..., Any]) -> list[Any]:
    """Return a function's mods, outermost first. Flower keeps them only in the closures that it builds."""
    mods = []
    while inspect.isfunction(function) and function.__code__.co_freevars == ("_ffn", "_mod"):
        held = inspect.getclosurevars(function).nonlocals
        mods.append(_unwrapped(held["_mod"]))
        function = held["_ffn"]
    return mods


def _has_privacy_mod(app: Any) -> bool:
    return any(_PRIVACY_MOD_NAME.search(_name(_unwrapped(mod))) for mod in app._mods)


def _unwrapped(mod: Any) -> Any:
    return mod.func if isinstance(mod, partial) else mod


def _name(mod: Any) -> str:
    return getattr(mod, "__name__", type(mod).__name__)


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
