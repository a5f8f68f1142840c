"""Lets sites take turns in one process as if each had its own.

Each has its own copy of the user's modules, and its own state of the global random generators.
"""

import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from fedkeel import randomness
from fedkeel.collaborator.process.ipc import LearnerSource

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass(frozen=True)
class _Away:
    modules: dict[str, ModuleType]
    random_state: randomness.State


class Turns:
    def __init__(self) -> None:
        self._current: LearnerSource | None = None
        self._away: dict[str, _Away] = {}
        self._shared = set(sys.modules)

    def give_to(self, source: LearnerSource) -> None:
        leaving, self._current = self._current, source
        if leaving is None or leaving.site == source.site:
            return
        names = sys.modules.keys() - self._shared
        own = {name for name in names if _is_the_users(name, leaving)}
        self._shared |= names - own
        self._away[leaving.site] = _Away({name: sys.modules.pop(name) for name in own}, randomness.capture())
        if back := self._away.pop(source.site, None):
            sys.modules.update(back.modules)
            randomness.restore(back.random_state)
        else:
            randomness.start_afresh()


def _is_the_users(name: str, source: LearnerSource) -> bool:
    """The entrypoint's module, and Python code under the code's folder that is not installed there."""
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
