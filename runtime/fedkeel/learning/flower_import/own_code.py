"""Finds the app's own server code, none of which runs under fedkeel, so that it can be listed."""

import ast
import inspect
import linecache
import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from fedkeel.learning.flower_import.strategies import is_flowers

_STEPS = {
    "start": "Whatever it does to its arguments or between rounds is left out.",
    "configure_train": "Its choice of sites is left out, and every round has the config of round 1.",
    "configure_evaluate": "Every site scores, and always with the config of round 1.",
    "configure_fit": "Its choice of sites and its config are left out.",
    "aggregate_train": "If it changes the model, write a rule of your own or set privacy.",
    "aggregate_fit": "If it changes the model, write a rule of your own or set privacy.",
    "aggregate_evaluate": "Each metric is the sites' weighted mean.",
    "evaluate": "Only the sites score the model.",
}
"""The methods through which Flower drives a strategy, and what follows from leaving each out."""
_PRIVACY_WORD = re.compile(
    r"dp|clip\w*|nois\w+|priva(cy|te|ti[sz]\w+)|sec_?agg\w*|secure|\w*crypt\w*|gauss\w*|laplac\w+|normal|randn"
)
_WORDS = re.compile(r"Sec_?Agg|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def name_of(thing: object) -> str:
    return str(getattr(thing, "__name__", type(thing).__name__))


def own_methods(strategy: object) -> dict[str, Any]:
    """Return the methods that the app has put in place of Flower's, or has added to them."""
    owners = [owner for owner in reversed(type(strategy).__mro__[:-1]) if not is_flowers(owner)]
    members = {name: value for owner in (*owners, strategy) for name, value in vars(owner).items()}
    return {
        name: value
        for name, value in members.items()
        if inspect.isfunction(value) or (name in _STEPS and callable(value))
    }


def overrides(strategy: object) -> Iterator[str]:
    """Yield a note for each method of Flower's that the strategy replaces."""
    flowers = next(filter(is_flowers, type(strategy).__mro__))
    for name in own_methods(strategy):
        is_inert = name in ("summary", "initialize_parameters") or name.startswith("__")
        if hasattr(flowers, name) and not is_inert:
            yield f"{type(strategy).__name__}.{name} does not run. {_STEPS.get(name, '')}".strip()


def sign_of_privacy(thing: object) -> str | None:
    """Return a name in the app's own class or function that suggests clipping, noise or encryption."""
    if inspect.isfunction(thing):
        names = list(_names_in(thing, set()))
    else:
        names = [owner.__name__ for owner in type(thing).__mro__ if not is_flowers(owner)]
        for name, method in own_methods(thing).items():
            # The other attributes that hold a function are settings, such as evaluate_fn.
            if name in _STEPS or name not in vars(thing):
                names += _names_in(method, set())
    for name in names:
        if any(_PRIVACY_WORD.fullmatch(word.lower()) for word in _WORDS.findall(name)):
            return name
    return None


def _names_in(function: Any, seen: set[object]) -> Iterator[str]:
    """Yield the names that a function uses, and those of the functions of its package that it calls."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function) or is_flowers(function) or function in seen:
        return
    seen.add(function)
    yield function.__name__
    package = function.__module__.partition(".")[0]
    for name in _names_in_code(function.__code__):
        yield name
        called = function.__globals__.get(name)
        if inspect.isfunction(called) and called.__module__.partition(".")[0] == package:
            yield from _names_in(called, seen)


def _names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from code.co_varnames
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in_code(constant)


def code_around_start(folder: Path) -> Iterator[str]:
    """Yield a note for each function of the app that is on the stack, and would go on after the strategy."""
    frame = inspect.currentframe()
    while frame:
        path = Path(frame.f_code.co_filename)
        package = str(frame.f_globals.get("__package__")).partition(".")[0]
        # The app's folder may hold the virtual environment.
        if path.is_relative_to(folder) and package not in ("flwr", "fedkeel"):
            yield from _rest_of(frame, os.path.relpath(path, folder))
        frame = frame.f_back


def _rest_of(frame: FrameType, file_name: str) -> Iterator[str]:
    line = frame.f_lineno
    tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
    around = [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]
    functions = [node for node in around if isinstance(node, ast.FunctionDef)]
    if not functions:
        return
    # The walk is breadth first, so inner statements come later.
    function = functions[-1]
    if any(isinstance(node, ast.For | ast.While) for node in around[around.index(function) :]):
        yield f"{file_name} starts its strategy in a loop, in line {line}. Only its first pass counts."
    later = [node.lineno for node in ast.walk(function) if isinstance(node, ast.stmt) and node.lineno > line]
    if later:
        yield (
            f"The code after the strategy's start does not run: {file_name}, from line {min(later)}. "
            "A run saves its last and its best model by itself."
        )
