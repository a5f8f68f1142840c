"""Turns a round's updates into the next model: a combining rule, then the server optimizer.

Buffers skip the optimizer. Nothing is changed in place, so a round that goes wrong leaves no trace.
"""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedkeel.aggregation import geometric_median, krum
from fedkeel.aggregation.custom import CustomRule, OnDemand
from fedkeel.aggregation.optimizers import Slots, optimize
from fedkeel.aggregation.round import Round
from fedkeel.aggregation.trimmed_mean import TrimmedMean
from fedkeel.aggregation.weighted_mean import WeightedMean
from fedkeel.api import Update
from fedkeel.spec.aggregation import Aggregation
from fedkeel.tensors.db import Rule, TensorDB
from fedkeel.tensors.dtypes import Array, Model, is_finite, is_float, is_sound
from fedkeel.tensors.key import trained_key
from fedkeel.tensors.layout import Layout, TensorInfo, is_optimizer_state


class Unusable(Exception):
    """The round cannot change the model. The message says why."""


class ServerStep:
    def __init__(self, spec: Aggregation, db: TensorDB, code: Path | None) -> None:
        self._spec = spec
        self._db = db
        self._custom = CustomRule(spec.entrypoint, code) if spec.entrypoint else None

    def fold(self, layout: Layout, round: int, site: str, weight: float) -> None:
        """Only the mean can take updates one at a time. For other rules they wait in staging."""
        for info in layout if self._spec.method == "WeightedMean" else ():
            if self._is_frozen(info):
                self._db.discard([trained_key(info.name, round).from_site(site)])
            else:
                self._db.fold(trained_key(info.name, round), site, weight, WeightedMean)

    def advance(
        self, layout: Layout, model: Model, state: Mapping[str, Any], round: Round
    ) -> tuple[Model, dict[str, Any]]:
        """Return the next model and the next state, or raise Unusable. The round's updates are dropped."""
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                return self._advance(layout, model, state, round)
        finally:
            self._db.discard(
                trained_key(i.name, round.number).from_site(s) for i in layout for s in round.weights
            )

    def _advance(
        self, layout: Layout, model: Model, state: Mapping[str, Any], round: Round
    ) -> tuple[Model, dict[str, Any]]:
        if not round.weights:
            raise Unusable("no update had a weight above 0")
        combine, rule_state = self._combination(layout, model, state.get("rule", {}), round)
        moved, slots = dict(model), {}
        for info in layout:
            if self._is_frozen(info):
                continue
            name, before = info.name, model[info.name]
            kept: Slots
            if info.buffer or not is_float(info.dtype):
                moved[name], kept = combine(info).astype(info.dtype), {}
            else:
                earlier = state.get("optimizer", {}).get(name, {})
                moved[name], kept = optimize(self._spec.optimizer, round.step, before, combine(info), earlier)
            if not is_sound(moved[name], before if info.buffer else None) or not all(
                map(is_finite, kept.values())
            ):
                raise Unusable(f"tensor {name!r} overflowed, or became NaN")
            if kept:
                slots[name] = kept
        return moved, {
            part: content for part, content in (("optimizer", slots), ("rule", rule_state)) if content
        }

    def _combination(
        self, layout: Layout, model: Model, state: dict[str, Any], round: Round
    ) -> tuple[Callable[[TensorInfo], Array], dict[str, Any]]:
        """A function, so that only one tensor's wide result exists at a time."""
        if self._custom:
            updates = [
                Update(
                    site=site,
                    weight=weight,
                    metrics=dict(round.metrics[site]),
                    tensors=OnDemand(
                        {i.name: self._db[trained_key(i.name, round.number).from_site(site)] for i in layout}
                    ),
                )
                for site, weight in round.weights.items()
            ]
            combined, state = self._custom(layout, model, updates, state, round.number)
            return lambda info: combined[info.name], state
        rule: Rule = WeightedMean
        if self._spec.method in ("Median", "TrimmedMean"):
            rule = partial(
                TrimmedMean, fraction=0.5 if self._spec.trim_fraction is None else self._spec.trim_fraction
            )
        return partial(self._aggregate, round.number, self._reweigh(layout, round), rule), state

    def _reweigh(self, layout: Layout, round: Round) -> Mapping[str, float]:
        """Krum and the geometric median are weighted means, with weights that depend on the updates."""
        if self._spec.method not in ("Krum", "GeometricMedian"):
            return round.weights
        sites = list(round.weights)
        models = [
            [self._db[trained_key(info.name, round.number).from_site(site)] for site in sites]
            for info in layout
            if is_float(info.dtype) and not self._is_frozen(info)
        ]
        if (byzantine := self._spec.byzantine) is None:
            shares = geometric_median.shares(models, list(round.weights.values()))
            return {site: share for site, share in zip(sites, shares, strict=True) if share > 0}
        if len(sites) < (needed := self._spec.updates_to_compare):
            raise Unusable(f"Krum needs {needed} updates to compare, and there were {len(sites)}")
        # With sites missing, taking as many as the spec says could take in the hostile ones.
        selected = min(self._spec.selected or 1, len(sites) - byzantine)
        return {
            sites[i]: round.weights[sites[i]] for i in krum.choose(models, len(sites), byzantine, selected)
        }

    def _aggregate(self, round: int, weights: Mapping[str, float], rule: Rule, info: TensorInfo) -> Array:
        key = trained_key(info.name, round)
        result = self._db.aggregate(key, weights, rule)
        if result is None:
            raise RuntimeError(f"a counted update has no tensor {info.name!r}")
        self._db.discard([key])
        return result.array()

    def _is_frozen(self, info: TensorInfo) -> bool:
        return info.buffer and self._spec.buffers == "Frozen" and not is_optimizer_state(info.name)
