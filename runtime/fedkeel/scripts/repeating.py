"""Makes a script's task give the same result after a restart, and says so where it would not.

A script lives through many tasks, so its random generators and its optimizer carry over from one to the next.
A script that has been started again would have lost both.
"""

import hashlib
import random
import sys
import weakref
from typing import Any

import numpy as np

from fedkeel import randomness
from fedkeel.scripts import state

_UNKEPT_OPTIMIZER = (
    "The script's optimizer or its scheduler carries state from one task to the next, which a restart would "
    "lose. Write site.tasks(keep=[optimizer, scheduler]), or make them anew for each task"
)
_TRAINS_TO_EVALUATE = (
    "The script's optimizer takes steps in a task that evaluates, so the scores are not those of the "
    'federation\'s model. Train only if task.kind == "train"'
)


class Seeds:
    """Seeds the global generators for each task, from the task and from how they stood before the first.

    So a generator that the script has seeded is repeatable, and one that it has not stays unknown to the
    coordinator. Ranks that the script has seeded differently stay different.
    """

    def __init__(self) -> None:
        self._origins = {name: state.digest(start) for name, start in randomness.capture().items()}

    def follow(self, *task: object) -> None:
        # The coordinator chooses the tasks, and by repeating one could have DP-SGD repeat its noise.
        if "opacus" in sys.modules:
            return

        def seed_of(name: str) -> int:
            return int.from_bytes(hashlib.sha256(repr((self._origins[name], task)).encode()).digest()[:8])

        random.seed(seed_of("python"))
        np.random.seed(divmod(seed_of("numpy"), 2**32))
        if "torch" in self._origins:
            sys.modules["torch"].manual_seed(seed_of("torch"))


class OptimizerWatch:
    """Looks at the first step that each torch optimizer takes in a task."""

    def __init__(self) -> None:
        self._kind = ""
        self._notices: list[str] = []
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._groups: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        """By optimizer, the `param_groups` that it had in its last task. load_state_dict makes new ones."""
        if "torch" in sys.modules:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            register_optimizer_step_pre_hook(self._before_step)

    def begin(self, kind: str, notices: list[str]) -> None:
        self._kind = kind
        self._notices = notices
        self._stepped.clear()

    def _before_step(self, optimizer: Any, *_: object) -> None:
        if optimizer in self._stepped:
            return
        self._stepped.add(optimizer)
        if self._kind == "evaluate":
            self._notices.append(_TRAINS_TO_EVALUATE)
        elif self._kind == "train":
            is_scheduled = any("initial_lr" in group for group in optimizer.param_groups)
            has_state = is_scheduled or any(optimizer.state.values())
            if has_state and self._groups.get(optimizer) is optimizer.param_groups:
                self._notices.append(_UNKEPT_OPTIMIZER)
            self._groups[optimizer] = optimizer.param_groups
