"""Warns of the ways in which a script's optimizer or scheduler would make its results wrong."""

import sys
import weakref
from collections.abc import Sequence
from typing import Any

_UNKEPT_OPTIMIZER = (
    "The script's optimizer or its scheduler carries state from one task to the next, which a restart would "
    "lose. Write site.tasks(keep=[optimizer, scheduler]), or make them anew for each task"
)
_TRAINS_TO_EVALUATE = (
    "The script's optimizer takes steps in a task that evaluates, so the scores are not those of the "
    'federation\'s model. Train only if task.kind == "train"'
)
_TAKES_NO_STEP = (
    "The script's optimizer has taken no step in a task that trains, though it did in an earlier one. "
    "A Lightning Trainer that has reached its max_epochs does that, so make a new one for each task"
)
_UNKEPT_SCHEDULER = (
    "The script keeps its optimizer without the optimizer's scheduler, so a restart would begin the schedule "
    "again. Write site.tasks(keep=[optimizer, scheduler])"
)
_SCHEDULES_TO_EVALUATE = (
    "The script's scheduler steps in a task that evaluates. Only a task that trains saves what is kept, so "
    'that step is lost. Step it if task.kind == "train"'
)


class OptimizerWatch:
    """Looks at the first step that each torch optimizer takes in a task."""

    def __init__(self) -> None:
        self._kind = ""
        self._has_trained = False
        self._has_stepped = False
        """Whether any optimizer has stepped in this task. `_stepped` forgets one that has been freed."""
        self._notices: list[str] = []
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._groups: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        """By optimizer, the `param_groups` that it had in its last task. load_state_dict makes new ones."""

    def watch(self) -> None:
        if "torch" in sys.modules:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            register_optimizer_step_pre_hook(self._before_step)

    def begin(self, kind: str, notices: list[str]) -> None:
        self._kind = kind
        self._notices = notices
        self._stepped.clear()
        self._has_stepped = False

    def end(self) -> None:
        if self._kind == "train" and self._has_trained and not self._has_stepped:
            self._notices.append(_TAKES_NO_STEP)

    def _before_step(self, optimizer: Any, *_: object) -> None:
        if optimizer in self._stepped:
            return
        self._stepped.add(optimizer)
        self._has_stepped = True
        if self._kind == "evaluate":
            self._notices.append(_TRAINS_TO_EVALUATE)
        elif self._kind == "train":
            self._has_trained = True
            is_scheduled = any("initial_lr" in group for group in optimizer.param_groups)
            has_state = is_scheduled or any(optimizer.state.values())
            if has_state and self._groups.get(optimizer) is optimizer.param_groups:
                self._notices.append(_UNKEPT_OPTIMIZER)
            self._groups[optimizer] = optimizer.param_groups


class SchedulerWatch:
    """Looks at the kept schedulers. It knows one by what it has, so that Accelerate's wrapper counts too."""

    def __init__(self, kept: Sequence[Any]) -> None:
        self._schedulers = [
            found
            for found in kept
            if not hasattr(found, "param_groups")
            and (hasattr(found, "optimizer") or hasattr(found, "optimizers"))
        ]
        groups = [group for found in kept for group in getattr(found, "param_groups", ())]
        self._lacks_one = not self._schedulers and any("initial_lr" in group for group in groups)
        self._epochs_before: list[int | None] = []

    def begin(self) -> None:
        self._epochs_before = self._epochs()

    def notices(self, kind: str) -> list[str]:
        if kind == "evaluate" and self._epochs() != self._epochs_before:
            return [_SCHEDULES_TO_EVALUATE]
        return [_UNKEPT_SCHEDULER] if self._lacks_one else []

    def _epochs(self) -> list[int | None]:
        unwrapped = [getattr(found, "scheduler", found) for found in self._schedulers]
        return [getattr(scheduler, "last_epoch", None) for scheduler in unwrapped]
