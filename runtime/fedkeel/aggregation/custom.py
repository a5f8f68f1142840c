"""Calls a user's own rule."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fedkeel.aggregation.reducer import Context, Contribution, Reduced, Sink
from fedkeel.api import Update
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.flat_names import flat_name
from fedkeel.tensors.layout import Layout, TensorInfo
from fedkeel.tensors.returned import require_fit, to_model
from fedkeel.tensors.stored import OnDemand, places
from fedkeel.tensors.trees import UnsavableState, as_restored
from fedkeel.usercode import UserCodeFailed, blamed_on, resolve


class RuleFailed(UserCodeFailed):
    """A custom rule cannot be imported, has raised, or has returned something that does not fit."""


def import_rule(entrypoint: str, code: Path | None) -> Any:
    with blamed_on(entrypoint, RuleFailed):
        return resolve(entrypoint, code, "spec.aggregation.entrypoint")


class CustomRule:
    """Keeps every update, and then calls the function that `aggregation.entrypoint` names.

    The function sees all sections as one model, with the names that the first release gave them.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._updates: list[Update] = []

    def add(self, contribution: Contribution) -> None:
        tensors = {flat_name(info): tensor for info, tensor in contribution.tensors.items()}
        update = Update(
            site=contribution.site,
            weight=contribution.weight,
            metrics=dict(contribution.metrics),
            tensors=OnDemand(tensors),
        )
        self._updates.append(update)

    def finish(self) -> Reduced:
        context = self._context
        entrypoint = context.spec.aggregation.entrypoint or ""
        rule = import_rule(entrypoint, context.code)
        model = {flat_name(info): tensor.array().copy() for info, tensor in context.model.items()}
        layout = Layout(replace(info, name=flat_name(info)) for info in context.model)
        state = as_restored(context.state)
        with blamed_on(entrypoint, RuleFailed, self_explaining=(TensorError, UnsavableState)):
            combined = to_model(rule(model, self._updates, state, context.reduction.round), "its result")
            require_fit(combined, layout)
            # Put the state in its stored form, so that the next round sees the same after a restart.
            state = as_restored(state)

        def write(info: TensorInfo, into: Sink) -> None:
            flat = combined[flat_name(info)].reshape(-1)
            for place in places(info.size):
                into[place] = flat[place]

        return Reduced(context.combined, write, state)
