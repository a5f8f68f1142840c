"""The uploads that have been counted, on their way into the round's reducer."""

from dataclasses import replace
from pathlib import Path

from fedkeel.aggregation.next_model import is_frozen, units
from fedkeel.aggregation.reducer import Context, Contribution, Reduced, Reducer
from fedkeel.aggregation.reduction import Reduction
from fedkeel.aggregation.rules import RULES
from fedkeel.aggregator.models import Models
from fedkeel.protocol.tasks import Kind, Order, Report
from fedkeel.spec.schema import FederationSpec
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.db import TensorDB
from fedkeel.tensors.dtypes import Model
from fedkeel.tensors.key import TensorKey, trained_key
from fedkeel.tensors.layout import Section, TensorInfo
from fedkeel.tensors.staging import Staging
from fedkeel.tensors.stored import StoredBundle, StoredTensor


class HeldUploads:
    """Keeps each counted upload in the TensorDB until it is wanted.

    The event loop calls `put`. The worker calls `peek` and `take`.
    """

    def __init__(self, spec: FederationSpec, db: TensorDB) -> None:
        self._spec = spec
        self._db = db
        self._layouts: dict[tuple[str, Kind], BundleLayout] = {}

    def put(self, site: str, report: Report, upload: StoredBundle) -> None:
        order = report.order
        if order.kind is Kind.TRAIN:
            if not report.weight:
                return
            upload = StoredBundle(units(self._spec, upload.layout), upload.region)
        self._layouts[site, order.kind] = upload.layout
        self._db.cache({_key(site, order, tensor.info): tensor for tensor in upload.tensors()})

    def peek(self, site: str, order: Order) -> StoredBundle:
        """Return an upload and keep it, for a job that may have to be run again."""
        layout = self._layouts[site, order.kind]
        first = self._db.get(_key(site, order, next(iter(layout))))
        if first is None:
            raise RuntimeError(f"the upload of {site} for {order} is no longer held")
        return StoredBundle(layout, first.region)

    def take(self, site: str, order: Order) -> dict[TensorInfo, StoredTensor]:
        layout = self._layouts.pop((site, order.kind))
        tensors = self._db.take(_key(site, order, info) for info in layout)
        return {tensor.info: tensor for tensor in tensors}


class RoundReducer:
    """Makes the reducer of each round from the table of rules, and feeds it. Only the worker calls it.

    After an OSError, a call may be repeated. The round's uploads are kept until `discard`.
    """

    def __init__(self, spec: FederationSpec, models: Models, staging: Staging, code: Path | None) -> None:
        self._spec = spec
        self._models = models
        self._staging = staging
        self._code = code
        self._reducer: Reducer | None = None
        self._reduced: Reduced | None = None
        self.count = 0
        """How many contributions the round has had so far."""
        self.figures: dict[str, Model] = {}
        """By site, the section of its answer that no rule combines."""

    def add(self, reduction: Reduction, contribution: Contribution) -> None:
        self._reducer = self._reducer or self._new_reducer(reduction)
        tensors = contribution.tensors
        if own := [info for info in tensors if info.section is Section.FIGURES]:
            self.figures[contribution.site] = {info.name: tensors[info].array().copy() for info in own}
            sums = {info: tensor for info, tensor in tensors.items() if info not in own}
            contribution = replace(contribution, tensors=sums)
        self._reducer.add(contribution)
        self.count += 1

    def finish(self, reduction: Reduction) -> Reduced:
        self._reducer = self._reducer or self._new_reducer(reduction)
        self._reduced = self._reduced or self._reducer.finish()
        return self._reduced

    def discard(self) -> None:
        self._reducer = None
        self._reduced = None
        self.count = 0
        self.figures = {}

    def _new_reducer(self, reduction: Reduction) -> Reducer:
        model = {}
        if layout := self._models.layout:
            in_units = StoredBundle(units(self._spec, layout), self._models.newest.region)
            model = {tensor.info: tensor for tensor in in_units.tensors()}
        context = Context(
            spec=self._spec,
            reduction=reduction,
            model=model,
            combined=[info for info in model if not is_frozen(self._spec, info)],
            state=self._models.state.rule,
            allocate=self._staging.allocate_own,
            code=self._code,
        )
        return RULES[reduction.rule](context)


def _key(site: str, order: Order, info: TensorInfo) -> TensorKey:
    return trained_key(info.name, order.round, section=info.section).from_site(site)
