"""The run's newest model, and the making of the next one.

The methods block, and the worker calls them one at a time. The gRPC handlers only read `layout` and call
`is_sound`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedkeel.aggregation.next_model import make_next_model
from fedkeel.aggregation.reducer import Reduced
from fedkeel.aggregator.downloads import Deltas, Download, encode_changes
from fedkeel.aggregator.server_state import ServerState
from fedkeel.protocol.references import Reference
from fedkeel.spec.schema import FederationSpec
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.db import TensorDB
from fedkeel.tensors.key import model_key
from fedkeel.tensors.staging import Staging
from fedkeel.tensors.stored import StoredBundle, StoredTensor


class Models:
    """Holds the newest model with the server's state.

    A run has none before model 0, or if it only asks questions.
    """

    def __init__(self, spec: FederationSpec, db: TensorDB, staging: Staging) -> None:
        self._spec = spec
        self._db = db
        self._staging = staging
        self._newest: StoredBundle | None = None
        self.round = 0
        self.state = ServerState()
        self._published: Reference | None = None
        self._deltas: Deltas = {}
        """The newest model's changes from the published one, under a lossy codec."""

    @property
    def layout(self) -> BundleLayout | None:
        return self._newest.layout if self._newest else None

    @property
    def newest(self) -> StoredBundle:
        """The newest model. Its region is never written to again, because downloads are sent from it."""
        if self._newest is None:
            raise RuntimeError("there is no model yet")
        return self._newest

    def restore(self, round: int, model: Mapping[str, StoredTensor], state_tree: Mapping[str, Any]) -> None:
        """Go on from a commit's files. Nothing is written, so this works on a full disk too."""
        self.state, site_optimizer = ServerState.from_tree(state_tree)
        self.install(round, StoredBundle.joining([*model.values(), *site_optimizer]))

    def move_to_staging(self) -> None:
        """Copy a restored model out of its file, which a user could overwrite as a result file."""
        self.install(self.round, self.newest.copy(self._staging.allocate_own))

    def install(self, round: int, bundle: StoredBundle) -> None:
        """Make this the newest model, and let go of all tensors of earlier rounds."""
        self._newest = bundle
        self.round = round
        tensors = bundle.tensors()
        self._db.cache(
            {model_key(tensor.info.name, round, tensor.info.section): tensor for tensor in tensors}
        )
        self._db.drop_before(round)

    def advance(self, round: int, reduced: Reduced, step: int) -> None:
        """Make this round's model from a rule's result. If that raises, nothing has changed."""
        old = self.newest
        allocate = self._staging.allocate_own
        new, slots = make_next_model(self._spec, reduced, old, self.state.optimizer, step, allocate)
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
        download = Download.of(reference, self.newest, self._published, self._deltas)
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
        return tensor.is_sound(before if before and before.info.buffer else None)
