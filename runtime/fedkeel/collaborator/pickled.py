"""Loads the learner that `fedkeel.run` was given. The launcher has written it to a private folder."""

import functools
import linecache
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle


def load_beside(module_file: str) -> Any:
    """Load the pickles beside this module: the caller's import path and source lines, then the learner."""
    # cloudpickle reuses a class that it has loaded before. Sites that share this process would then share the
    # class and the globals of its methods.
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
    with Path(module_file).with_suffix(".pickle").open("rb") as file:
        import_path, sources = pickle.load(file)
        # A name has to lead to the module that the caller has, even if the manifest's folder has one too.
        sys.path[:] = dict.fromkeys([*import_path, *sys.path])
        for name, lines in sources.items():
            # With no time of modification, an entry is kept although there is no such file.
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        return pickle.load(file)


def with_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    """Rebuild a function that had `functools.lru_cache`. The pickle calls this."""
    return functools.lru_cache(**parameters)(function)
