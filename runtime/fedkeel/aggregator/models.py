"""The run's newest model, and the making of the next one.

The methods block, and the worker calls them one at a time. The gRPC handlers only read `layout` and call
`is_sound`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedkeel.aggregation.next_model import write_next_model
from fedkeel.aggregation.reducer import Reduced
from fedkeel.aggregator.downloads import Deltas, Download, encode_changes
from fedkeel.aggregator.server_state import ServerState
from fedkeel.protocol.references import Reference
from fedkeel.spec.schema import FederationSpec
from fedkeel.tensors.bundle import Bundle, BundleLayout
from fedkeel.tensors.db import TensorDB
from fedkeel.tensors.dtypes import Array, Model, is_sound
from fedkeel.tensors.key import model_key
from fedkeel.tensors.layout import Layout, Section
from fedkeel.tensors.staging import Staging
from fedkeel.tensors.stored import MemoryRegion, StoredBundle, StoredTensor


class Models:
    """Holds the newest model with the server's state.

    A run has none before model 0, or if it only asks questions.
    """

    def __init__(self, spec: FederationSpec, db: TensorDB, staging: Staging) -> None:
        self._spec = spec
        self._db = db
        self._staging = staging
        self._newest: Bundle | None = None
        self.round = 0
        self.state = ServerState()
        self._published: Reference | None = None
        self._deltas: Deltas = {}
        """The newest model's changes from the published one, under a lossy codec."""

    @property
    def layout(self) -> BundleLayout | None:
        return self._newest.layout if self._newest else None

    @property
    def newest(self) -> Bundle:
        """The newest model. Its memory is never written to again, because downloads are sent from it."""
        if self._newest is None:
            raise RuntimeError("there is no model yet")
        return self._newest

    def restore(self, round: int, layout: Layout, model: Model, state_tree: Mapping[str, Any]) -> None:
        self.state, site_optimizer = ServerState.from_tree(state_tree)
        layouts = {Section.MODEL: layout}
        if site_optimizer:
            layouts[Section.OPTIMIZER] = Layout.of(
                site_optimizer, buffers=site_optimizer, section=Section.OPTIMIZER
            )
        self.install(
            round,
            self.gather(BundleLayout(layouts), {Section.MODEL: model, Section.OPTIMIZER: site_optimizer}),
        )

    def gather(self, layout: BundleLayout, sections: Mapping[Section, Mapping[str, Array]]) -> Bundle:
        """Copy the tensors of each section into a new bundle."""
        bundle = Bundle(layout, self._staging.memory(layout.nbytes))
        for section in layout.sections:
            bundle.fill(section, sections[section])
        return bundle

    def install(self, round: int, bundle: Bundle) -> None:
        """Make this the newest model, and let go of all tensors of earlier rounds."""
        self._newest = bundle
        self.round = round
        tensors = StoredBundle(bundle.layout, MemoryRegion(bundle.buffer)).tensors()
        self._db.cache(
            {model_key(tensor.info.name, round, tensor.info.section): tensor for tensor in tensors}
        )
        self._db.drop_before(round)

    def advance(self, round: int, reduced: Reduced, step: int) -> None:
        """Make this round's model from a rule's result. If that raises Unusable, nothing has changed."""
        old = self.newest
        new = Bundle(old.layout, self._staging.memory(old.layout.nbytes))
        slots = write_next_model(self._spec, reduced, old, new, self.state.optimizer, step)
        state = ServerState(slots, reduced.state)
        compression = self._spec.compression
        if compression.download.is_lossy:
            self._deltas, residuals = encode_changes(compression, round, new, old, self.state.residuals)
            state = replace(state, residuals=residuals)
        self.state = state
        self.install(round, new)

    def publish(self, reference: Reference) -> Download:
        """Return the newest model's download.

        After a restart the download has no deltas, because they are not stored.
        """
        download = Download.of(
            reference,
            StoredBundle(self.newest.layout, MemoryRegion(self.newest.buffer)),
            self._published,
            self._deltas,
        )
        self._published = reference
        self._deltas = {}
        return download

    def is_sound(self, tensor: StoredTensor) -> bool:
        """Whether an uploaded tensor may be used.

        Only a buffer may hold infinities, and only those that it has in the newest model.
        """
        info = tensor.info
        before: StoredTensor | None = tensor
        if self._newest is not None:
            before = self._db.get(model_key(info.name, self.round, info.section))
        if before and before.info.buffer:
            return is_sound(tensor.array(), before.array())
        return is_sound(tensor.array(), None)
