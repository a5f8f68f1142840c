"""Turns a round's updates into the next model: a combining rule, then the server optimizer.

Buffers skip the optimizer. Nothing is changed in place, so a round that goes wrong leaves no trace.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedkeel.aggregation import geometric_median, krum
from fedkeel.aggregation.custom import CustomRule
from fedkeel.aggregation.optimizers import Slots, is_plain, optimize
from fedkeel.aggregation.private_mean import PrivateMean
from fedkeel.aggregation.round import Round
from fedkeel.aggregation.trimmed_mean import TrimmedMean
from fedkeel.aggregation.weighted_mean import WeightedMean
from fedkeel.api import Update
from fedkeel.privacy.clipping import is_trained
from fedkeel.spec.aggregation import Aggregation
from fedkeel.spec.privacy import Privacy
from fedkeel.tensors.db import Rule, TensorDB
from fedkeel.tensors.dtypes import Array, Bytes, Model, is_finite, is_float, is_sound
from fedkeel.tensors.key import trained_key
from fedkeel.tensors.layout import Layout, TensorInfo, is_optimizer_state
from fedkeel.tensors.staging import Staging
from fedkeel.tensors.stored import OnDemand


class Unusable(Exception):
    """The round cannot change the model. The message says why."""


def units(spec: Aggregation, layout: Layout) -> Layout:
    """The tensors as which updates are held and combined. Only FedAvg needs no tensor's name or bounds."""
    return layout.fused if spec.method == "WeightedMean" and is_plain(spec.optimizer) else layout


class ServerStep:
    """Models are buffers in the given layout."""

    def __init__(
        self, spec: Aggregation, privacy: Privacy | None, db: TensorDB, staging: Staging, code: Path | None
    ) -> None:
        """`privacy` is only for Central."""
        self._privacy = privacy
        self._private_mean: tuple[int, PrivateMean] | None = None
        self._spec = spec
        self._db = db
        self._staging = staging
        self._custom = CustomRule(spec.entrypoint, code) if spec.entrypoint else None
        self._is_plain = is_plain(spec.optimizer)

    def fold(self, layout: Layout, model: Bytes, round: int, site: str, weight: float) -> None:
        """Only the mean can take updates one at a time. For other rules they wait in staging."""
        if self._privacy:
            parts = units(self._spec, layout)
            self._add_privately(self._privacy, parts, parts.views(model), round, [site])
            return
        mean = partial(WeightedMean, memory=self._staging.memory)
        for info in units(self._spec, layout) if self._spec.method == "WeightedMean" else ():
            if self._is_frozen(info):
                self._db.discard([trained_key(info.name, round).from_site(site)])
            else:
                self._db.fold(trained_key(info.name, round), site, weight, mean)

    def advance(
        self, layout: Layout, model: Bytes, state: Mapping[str, Any], round: Round
    ) -> tuple[Bytes, dict[str, Any]]:
        """Return the next model and the next state, or raise Unusable. The round's updates are dropped."""
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                return self._advance(layout, model, state, round)
        finally:
            self._private_mean = None
            keys = [trained_key(info.name, round.number) for info in units(self._spec, layout)]
            self._db.discard(key.from_site(site) for key in keys for site in round.weights)

    def _advance(
        self, layout: Layout, model: Bytes, state: Mapping[str, Any], round: Round
    ) -> tuple[Bytes, dict[str, Any]]:
        if not round.weights and not self._privacy:
            raise Unusable("no update had a weight above 0")
        if 0 < len(round.weights) < round.min_updates:
            raise Unusable(
                f"minResults is {round.min_updates}, and only {len(round.weights)} of the updates "
                "had a weight above 0"
            )
        parts, moved, slots = units(self._spec, layout), self._staging.memory(layout.nbytes), {}
        befores, afters = parts.views(model), parts.views(moved)
        combine, rule_state = self._combination(parts, befores, state.get("rule", {}), round)
        for info in parts:
            name, before, after = info.name, befores[info.name], afters[info.name]
            kept: Slots = {}
            if self._is_frozen(info):
                after[...] = before
                continue
            if self._is_plain or info.buffer or not is_float(info.dtype):
                combine(info, after)
            else:
                earlier = state.get("optimizer", {}).get(name, {})
                target = combine(info, None)
                after[...], kept = optimize(self._spec.optimizer, round.step, before, target, earlier)
            if not is_sound(after, before if info.buffer else None) or not all(map(is_finite, kept.values())):
                culprit = _first_unsound(layout, info, model, moved)
                raise Unusable(f"tensor {culprit!r} overflowed, or became NaN")
            if kept:
                slots[name] = kept
        return moved, {
            part: content for part, content in (("optimizer", slots), ("rule", rule_state)) if content
        }

    def _combination(
        self, layout: Layout, model: Model, state: dict[str, Any], round: Round
    ) -> tuple[Callable[[TensorInfo, Array | None], Array], dict[str, Any]]:
        """A function, so that only one tensor's wide result exists at a time. It can also fill an array."""
        if self._privacy:
            mean = self._add_privately(self._privacy, layout, model, round.number, round.weights)
            return partial(_fill, lambda name: mean.take(name, round.expected_updates)), state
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
            return partial(_fill, combined.__getitem__), state
        rule: Rule = WeightedMean
        if self._spec.method in ("Median", "TrimmedMean"):
            rule = partial(
                TrimmedMean, fraction=0.5 if self._spec.trim_fraction is None else self._spec.trim_fraction
            )
        return partial(self._aggregate, round.number, self._reweigh(layout, round), rule), state

    def _add_privately(
        self, privacy: Privacy, layout: Layout, model: Model, round: int, sites: Iterable[str]
    ) -> PrivateMean:
        """Add those of the sites' updates that have not been added yet."""
        if not self._private_mean or self._private_mean[0] != round:
            trained = {info.name: model[info.name] for info in layout if is_trained(info)}
            self._private_mean = round, PrivateMean(privacy, trained)
        for site in sites:
            keys = {info.name: trained_key(info.name, round).from_site(site) for info in layout}
            if update := {name: tensor for name, key in keys.items() if (tensor := self._db.get(key))}:
                self._db.discard(keys.values())
                self._private_mean[1].add(update)
        return self._private_mean[1]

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

    def _aggregate(
        self, round: int, weights: Mapping[str, float], rule: Rule, info: TensorInfo, into: Array | None
    ) -> Array:
        key = trained_key(info.name, round)
        result = self._db.aggregate(key, weights, rule, into)
        if result is None:
            raise RuntimeError(f"a counted update has no tensor {info.name!r}")
        self._db.discard([key])
        return result.array()

    def _is_frozen(self, info: TensorInfo) -> bool:
        if self._privacy:
            return not is_trained(info)
        return info.buffer and self._spec.buffers == "Frozen" and not is_optimizer_state(info.name)


def _fill(find: Callable[[str], Array], info: TensorInfo, into: Array | None) -> Array:
    found = find(info.name)
    if into is not None:
        into[...] = found
    return found


def _first_unsound(layout: Layout, unit: TensorInfo, model: Bytes, moved: Bytes) -> str:
    before, after = layout.views(model), layout.views(moved)
    names = (info.name for info in layout.covered_by(unit))
    return next((n for n in names if not is_sound(after[n], before[n] if unit.buffer else None)), unit.name)
