"""Works out the disk space that a run with a model takes. docs/operations.md gives the formula."""

from dataclasses import dataclass

from fedkeel.aggregation.next_model import is_frozen, slot_infos
from fedkeel.aggregation.weighted_mean import running_sum_bytes
from fedkeel.codec.pipeline import working_dtype
from fedkeel.masking.vectors import vector_info
from fedkeel.privacy.clipping import is_trained
from fedkeel.spec.members import members
from fedkeel.spec.participation import share
from fedkeel.spec.schema import FederationSpec
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.layout import Section

_STORED_MODELS = 5
"""The model that is being written, the two before it, and two that are or may become the best."""
_STORED_STATES = 3
"""The server's state is stored with the model that is being written, and with the two before it."""
_MODELS_IN_USE = 3
"""The model that is being made, the newest, and the one before it, which is the base of deltas."""


@dataclass(frozen=True)
class DiskNeeds:
    """The bytes that a run's tensors take in each of its two places."""

    store: int
    scratch: int
    commit: int
    """The size of one model with the server's state."""


def disk_needs(
    spec: FederationSpec, layout: BundleLayout, *, is_in_bucket: bool, at_least: bool = False
) -> DiskNeeds:
    """Return the most that the run can take, or with `at_least` what it cannot finish without.

    At the least, the last model is the best, no link is slow, and the updates arrive one after another.
    """
    model = layout.sections[Section.MODEL].nbytes
    rounds = spec.planned_rounds or 0
    slots = 0
    state = layout.nbytes - model
    models_in_use = _MODELS_IN_USE - 1 if at_least else _MODELS_IN_USE
    stored_models = _STORED_MODELS - 2 if at_least else _STORED_MODELS
    scratch = min(models_in_use, rounds + 1) * layout.nbytes
    if rounds:
        slots = sum(info.nbytes for _, info in slot_infos(spec, layout))
        state += slots + _residual_bytes(spec, layout)
        sum_bytes = _sum_bytes(spec, layout)
        updates = _updates_in_a_round(spec)
        if at_least and (sum_bytes or spec.participation.may_close_early):
            updates = 1
        update_bytes = sum_bytes if spec.secure_aggregation else layout.nbytes
        scratch += updates * update_bytes + sum_bytes + slots
    if is_in_bucket:
        # The last slots cannot be read from the store, and each file passes through the scratch folder.
        return DiskNeeds(store=0, scratch=scratch + slots + max(model, state), commit=model + state)
    store = min(stored_models, rounds + 1) * model + min(_STORED_STATES, max(rounds, 1)) * state
    return DiskNeeds(store, scratch, commit=model + state)


def _updates_in_a_round(spec: FederationSpec) -> int:
    """Count the sites that train in a round. Under any rule, all their updates may wait for the first."""
    trainers = sum("Train" in member.entry.tasks for member in members(spec).values())
    return share(spec.participation.sample_fraction, trainers)


def _sum_bytes(spec: FederationSpec, layout: BundleLayout) -> int:
    if spec.secure_aggregation:
        return vector_info(layout, ()).nbytes
    combined = [info for info in layout if not is_frozen(spec, info)]
    if spec.central_privacy:
        return sum(8 * info.size for info in combined)
    if spec.aggregation.method == "WeightedMean":
        return running_sum_bytes(combined, spec.site_count)
    return 0


def _residual_bytes(spec: FederationSpec, layout: BundleLayout) -> int:
    if not spec.compression.feeds_back(spec.compression.download):
        return 0
    return sum(info.size * working_dtype(info).itemsize for info in filter(is_trained, layout))
