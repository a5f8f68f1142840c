"""Finds the user's callables, and reports their exceptions."""

import contextlib
import importlib
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_OUR_FILES = (
    f"{Path(__file__).parent}{os.sep}",
    "<frozen importlib",
    importlib.__file__,
    contextlib.__file__,
)


class BadEntrypoint(Exception):
    """An entrypoint does not lead to what it has to."""


class ScriptFailed(Exception):
    """The user's script has failed in a process of its own, so this exception's frames say nothing."""

    def __init__(self, message: str, exception_type: str = "", traceback: str = "") -> None:
        super().__init__(message)
        self.exception_type = exception_type
        self.traceback = traceback


class UserCodeFailed(Exception):
    """The user's code in the aggregator has failed, which fails the run."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback


@contextlib.contextmanager
def blamed_on(
    entrypoint: str, failure: type[UserCodeFailed], self_explaining: tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    """Raise `failure` for any exception. One that is `self_explaining` is given without a traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, (BadEntrypoint, *self_explaining)):
            raise failure(f"{entrypoint}: {error}") from None
        raise failure(f"{entrypoint}: {describe_exception(error)}", users_traceback(error)) from None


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
        places = "among the installed packages"
        if code:
            places = f"in {code} or {places}"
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
    # A SyntaxError names its own place, and needs no frame.
    if start is None and not isinstance(error, SyntaxError):
        start = error.__traceback__
    return "".join(traceback.format_exception(type(error), error, start))


def describe_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")
