"""Finds the user's callables, and reports their exceptions."""

import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any

_OUR_FILES = (f"{Path(__file__).parent}{os.sep}", "<frozen importlib", importlib.__file__)


class BadEntrypoint(Exception):
    """An entrypoint does not lead to what it has to."""


def resolve(entrypoint: str, code: Path | None, field: str) -> Any:
    """Import `module:callable`, with `code` as the working folder and first on the import path."""
    # A script that parses its arguments must not find those of our own process.
    del sys.argv[1:]
    if code:
        os.chdir(code)
        if sys.path[:1] != [str(code)]:
            sys.path.insert(0, str(code))
    module_name, _, attributes = entrypoint.partition(":")
    try:
        found: Any = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        places = f"{f'in {code} or ' if code else ''}among the installed packages"
        raise BadEntrypoint(f"there is no module {module_name!r} {places}; check {field}") from None
    origin = getattr(found, "__file__", None) or module_name
    for attribute in attributes.split("."):
        found = getattr(found, attribute, None)
    if not callable(found):
        raise BadEntrypoint(f"{origin} has no function or class {attributes!r}; check {field}")
    return found


def users_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not ours, or all of it if every frame is."""
    start = error.__traceback__
    while start and start.tb_frame.f_code.co_filename.startswith(_OUR_FILES):
        start = start.tb_next
    frames = start if start or isinstance(error, SyntaxError) else error.__traceback__
    return "".join(traceback.format_exception(type(error), error, frames))


def describe_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
