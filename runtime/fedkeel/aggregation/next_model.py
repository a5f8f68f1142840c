"""Makes the next model from a rule's result, with the server optimizer.

Buffers skip the optimizer. Nothing is changed in place, so a round that goes wrong leaves no trace.
"""

from collections.abc import Mapping

import numpy as np

from fedkeel.aggregation.optimizers import Slots, is_plain, optimize
from fedkeel.aggregation.reducer import Reduced, Unusable
from fedkeel.privacy.clipping import is_trained
from fedkeel.spec.aggregation import Optimizer
from fedkeel.spec.schema import FederationSpec
from fedkeel.tensors.bundle import Bundle, BundleLayout
from fedkeel.tensors.dtypes import is_finite, is_float, is_sound
from fedkeel.tensors.layout import Section, TensorInfo


def units(spec: FederationSpec, layout: BundleLayout) -> BundleLayout:
    """The layout in which updates are held and combined.

    Plain FedAvg treats all elements alike, so it can work on fused tensors, which is quicker.
    """
    if spec.aggregation.method == "WeightedMean" and is_plain(spec.aggregation.optimizer):
        return layout.fused
    return layout


def is_frozen(spec: FederationSpec, info: TensorInfo) -> bool:
    """Whether the tensor stays as it is in model 0."""
    if spec.central_privacy:
        return not is_trained(info)
    return info.buffer and info.section is Section.MODEL and spec.aggregation.buffers == "Frozen"


def write_next_model(
    spec: FederationSpec, reduced: Reduced, old: Bundle, new: Bundle, slots: Mapping[str, Slots], step: int
) -> dict[str, Slots]:
    """Fill `new`, and return the optimizer's next slots by tensor. Raise Unusable if anything overflows.

    `step` is the number of earlier rounds that changed the model.
    """
    layout = units(spec, old.layout)
    afters = Bundle(layout, new.buffer).arrays()
    optimizer = spec.aggregation.optimizer
    next_slots = {}
    for info, before in Bundle(layout, old.buffer).arrays().items():
        after = afters[info]
        if is_frozen(spec, info):
            after[...] = before
            continue
        kept: Slots = {}
        if _skips_optimizer(optimizer, info):
            reduced.write(info, after.reshape(-1))
        else:
            # The target is float64, so that a change too small for a narrow type still reaches the optimizer.
            target = np.empty(info.shape)
            reduced.write(info, target.reshape(-1))
            after[...], kept = optimize(optimizer, step, before, target, slots.get(info.name, {}))
        is_usable = is_sound(after, before if info.buffer else None) and all(map(is_finite, kept.values()))
        if not is_usable:
            raise Unusable(f"tensor {_first_unsound(info, old, new)!r} overflowed, or became NaN")
        if kept:
            next_slots[info.name] = kept
    return next_slots


def _skips_optimizer(optimizer: Optimizer, info: TensorInfo) -> bool:
    return is_plain(optimizer) or info.buffer or not is_float(info.dtype)


def _first_unsound(unit: TensorInfo, old: Bundle, new: Bundle) -> str:
    """Name the tensor at fault within one that may be fused."""
    befores = old[unit.section]
    afters = new[unit.section]
    for info in old.layout.covered_by(unit):
        if not is_sound(afters[info.name], befores[info.name] if unit.buffer else None):
            return info.name
    return unit.name
