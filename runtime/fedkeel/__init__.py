"""Federated learning from one manifest.

The public Python API is the names here, and those in the `__all__` of `fedkeel.metrics`, and of `torch`,
`trainer` and `partition` in `fedkeel.learning`.
Everything else is private and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING

from fedkeel.api import Ask, Finish, Learner, Result, Round, Site, Task, Update

if TYPE_CHECKING:
    from fedkeel.launcher.calling.call import run
    from fedkeel.launcher.calling.results import Run, RunFailed
    from fedkeel.scripts.site import connect

__all__ = [
    "Ask",
    "Finish",
    "Learner",
    "Result",
    "Round",
    "Run",
    "RunFailed",
    "Site",
    "Task",
    "Update",
    "connect",
    "run",
]

_IMPORTED_ON_USE: dict[str, str] = {
    "Run": "fedkeel.launcher.calling.results",
    "RunFailed": "fedkeel.launcher.calling.results",
    "connect": "fedkeel.scripts.site",
    "run": "fedkeel.launcher.calling.call",
}
"""By public name, the module that defines it. Every process imports this package, and few need these."""

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _IMPORTED_ON_USE:
            raise AttributeError(f"module 'fedkeel' has no attribute {name!r}")
        return getattr(importlib.import_module(_IMPORTED_ON_USE[name]), name)
