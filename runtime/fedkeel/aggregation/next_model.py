"""Makes the next model from a rule's result, with the server optimizer, a block at a time.

Buffers skip the optimizer. Nothing is changed in place, so a round that goes wrong leaves no trace, and one
that meets a full disk can be made again.
"""

from collections.abc import Mapping

import numpy as np

from fedkeel.aggregation.optimizers import Slots, first_values, is_plain, optimize
from fedkeel.aggregation.reducer import Reduced, Unusable
from fedkeel.privacy.clipping import is_trained
from fedkeel.spec.aggregation import Optimizer
from fedkeel.spec.schema import FederationSpec
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.dtypes import Array, as_type, is_finite, is_sound
from fedkeel.tensors.layout import Section, TensorInfo
from fedkeel.tensors.stored import Allocate, StoredBundle, StoredTensor, allocate_tensors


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


def slot_infos(spec: FederationSpec, layout: BundleLayout) -> list[tuple[str, TensorInfo]]:
    """Return each slot of the server optimizer, with the name of the tensor that it belongs to."""
    names = first_values(spec.aggregation.optimizer)
    if not names:
        return []
    slots = []
    for info in filter(is_trained, layout):
        dtype_name = "float64" if info.dtype_name == "float64" else "float32"
        slots += [(info.name, TensorInfo(name, dtype_name, (info.size,))) for name in names]
    return slots


def make_next_model(
    spec: FederationSpec,
    reduced: Reduced,
    old: StoredBundle,
    slots: Mapping[str, Slots],
    step: int,
    allocate: Allocate,
) -> tuple[StoredBundle, dict[str, Slots]]:
    """Return the next model, and the optimizer's next slots by tensor. Raise Unusable if anything overflows.

    `step` is the number of earlier rounds that changed the model.
    """
    new = StoredBundle(old.layout, allocate(old.layout.nbytes))
    next_slots = _allocate_slots(spec, old.layout, allocate)
    optimizer = spec.aggregation.optimizer
    for before in StoredBundle(units(spec, old.layout), old.region).tensors():
        info = before.info
        after = StoredTensor(info, new.region, before.offset)
        if is_frozen(spec, info):
            after.fill(before)
            continue
        into = _Copied(before, after)
        if is_trained(info) and not is_plain(optimizer):
            name = info.name
            into = _Optimized(before, after, optimizer, step, slots.get(name, {}), next_slots.get(name, {}))
        reduced.write(info, into)
        if not into.is_usable:
            raise Unusable(f"tensor {_first_unsound(info, old, new)!r} overflowed, or became NaN")
    return new, next_slots


class _Copied:
    """A Sink that checks the rule's result for one tensor, and stores it as that tensor's next value."""

    def __init__(self, before: StoredTensor, after: StoredTensor) -> None:
        self._before = before
        self._after = after
        self.is_usable = True

    def __setitem__(self, place: slice, values: Array) -> None:
        block = as_type(values, self._after.dtype)
        if not is_sound(block, self._before[place] if self._before.info.buffer else None):
            self.is_usable = False
        self._after[place] = block


class _Optimized(_Copied):
    """A Sink that makes the server optimizer's step towards the rule's result for one tensor."""

    def __init__(
        self,
        before: StoredTensor,
        after: StoredTensor,
        optimizer: Optimizer,
        step: int,
        slots: Slots,
        next_slots: Slots,
    ) -> None:
        super().__init__(before, after)
        self._optimizer = optimizer
        self._step = step
        self._slots = slots
        self._next_slots = next_slots

    def __setitem__(self, place: slice, values: Array) -> None:
        # The target is float64, so that a change too small for a narrow type still reaches the optimizer.
        target = np.asarray(values, np.float64)
        state = {name: slot[place] for name, slot in self._slots.items()}
        moved, state = optimize(self._optimizer, self._step, self._before[place], target, state)
        super().__setitem__(place, moved)
        for name, slot in self._next_slots.items():
            block = np.asarray(state[name], slot.dtype)
            if not is_finite(block):
                self.is_usable = False
            slot[place] = block


def _allocate_slots(spec: FederationSpec, layout: BundleLayout, allocate: Allocate) -> dict[str, Slots]:
    wanted = slot_infos(spec, layout)
    tensors = allocate_tensors((info for _, info in wanted), allocate)
    slots: dict[str, Slots] = {}
    for (owner, info), tensor in zip(wanted, tensors, strict=True):
        slots.setdefault(owner, {})[info.name] = tensor
    return slots


def _first_unsound(unit: TensorInfo, old: StoredBundle, new: StoredBundle) -> str:
    """Name the tensor at fault within one that may be fused."""
    befores = old.section(unit.section)
    afters = new.section(unit.section)
    for info in old.layout.covered_by(unit):
        if not afters[info.name].is_sound(befores[info.name] if unit.buffer else None):
            return info.name
    return unit.name
