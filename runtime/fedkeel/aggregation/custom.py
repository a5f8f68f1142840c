"""Calls a user's own rule."""

import copy
from pathlib import Path
from typing import Any

from fedkeel.api import Update
from fedkeel.tensors.dtypes import Model, TensorError
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.returned import require_fit, to_model
from fedkeel.tensors.trees import UnsavableState, as_restored
from fedkeel.usercode import BadEntrypoint, describe_exception, resolve, users_traceback


class RuleFailed(Exception):
    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback


class CustomRule:
    def __init__(self, entrypoint: str, code: Path | None) -> None:
        """Imports the rule now, so that a mistake shows before any training."""
        self._name = entrypoint
        try:
            self._function = resolve(entrypoint, code, "spec.aggregation.entrypoint")
        except (Exception, SystemExit) as error:
            raise self._failure(error) from None

    def __call__(
        self, layout: Layout, model: Model, updates: list[Update], state: dict[str, Any], round: int
    ) -> tuple[Model, dict[str, Any]]:
        """Return the combination and the next state. The arguments are left as they are."""
        state = as_restored(state)
        try:
            combined = to_model(self._function(copy.deepcopy(model), updates, state, round), "its result")
            require_fit(combined, layout)
            # The next round must see the same whether or not the aggregator restarts before it.
            return combined, as_restored(state)
        except (Exception, SystemExit) as error:
            raise self._failure(error) from None

    def _failure(self, error: BaseException) -> RuleFailed:
        if isinstance(error, BadEntrypoint | TensorError | UnsavableState):
            return RuleFailed(f"{self._name}: {error}")
        return RuleFailed(f"{self._name}: {describe_exception(error)}", users_traceback(error))
