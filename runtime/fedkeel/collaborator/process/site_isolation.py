"""Lets several sites run in one process, one at a time, as if each had its own.

Each site has its own copy of the user's modules, and its own state of the global random generators.
"""

import sys
import sysconfig
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from fedkeel import randomness
from fedkeel.collaborator.process.ipc import LearnerSource

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_Mark = tuple[int, str]


@dataclass(frozen=True)
class _SavedSite:
    """The global state of a site, kept while another site runs."""

    modules: dict[str, ModuleType]
    random_state: randomness.State


class SiteIsolation:
    """Swaps the user's entries of `sys.modules`, and the global random state, when another site is to run."""

    def __init__(self) -> None:
        self._current: LearnerSource | None = None
        self._saved: dict[str, _SavedSite] = {}
        self._shared = set(sys.modules)
        """The names of the modules of which all sites use one copy, such as libraries."""
        self._restored: tuple[_Mark, Collection[str]] | None = None
        """How `sys.modules` stood when the current site's modules were put back, and their names."""

    def switch_to(self, source: LearnerSource) -> None:
        """Put this site's global state in place. Call it before running any of the site's code."""
        previous = self._current
        self._current = source
        if previous is None or previous.site == source.site:
            return
        self._save(previous)
        self._restore(source)

    def _save(self, source: LearnerSource) -> None:
        modules = {name: sys.modules.pop(name) for name in self._own_modules(source)}
        self._saved[source.site] = _SavedSite(modules, randomness.capture())

    def _own_modules(self, source: LearnerSource) -> Collection[str]:
        # Most tasks import nothing, and torch alone has over a thousand modules to look through.
        if self._restored and self._restored[0] == _mark():
            return self._restored[1]
        imported = sys.modules.keys() - self._shared
        own = {name for name in imported if _is_user_module(name, source)}
        self._shared |= imported - own
        return own

    def _restore(self, source: LearnerSource) -> None:
        saved = self._saved.pop(source.site, None)
        if saved:
            sys.modules.update(saved.modules)
            self._restored = _mark(), saved.modules.keys()
            randomness.restore(saved.random_state)
        else:
            self._restored = None
            randomness.start_afresh()


def _mark() -> _Mark:
    """Return the number of modules and the newest one's name. Importing or removing a module changes that."""
    return len(sys.modules), next(reversed(sys.modules))


def _is_user_module(name: str, source: LearnerSource) -> bool:
    """Return whether a module is the user's own code, of which each site gets a copy.

    That is the entrypoint's module, and any Python code under the code's folder that is not an installed
    package or part of the standard library.
    """
    if name == source.entrypoint.partition(":")[0]:
        return True
    attributes = getattr(sys.modules[name], "__dict__", {})
    # A folder with no __init__.py has only a __path__.
    place = attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), None)
    if not (source.code and isinstance(place, str)) or name.partition(".")[0] == "fedkeel":
        return False
    path = Path(place).absolute()
    if not path.is_relative_to(source.code) or not (path.suffix == ".py" or path.is_dir()):
        return False
    is_installed = {"site-packages", "dist-packages"} & set(path.relative_to(source.code).parts)
    return not (is_installed or path.is_relative_to(_STANDARD_LIBRARY))
