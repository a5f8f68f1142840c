"""What the aggregator accepts as the upload of each kind of task."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

from fedkeel.aggregator.disk_space import capacity_bytes
from fedkeel.aggregator.models import Models
from fedkeel.codec.tensor_codec import TensorCodec
from fedkeel.masking import vectors
from fedkeel.protocol.tasks import Kind, Order
from fedkeel.rounds.machine import RoundMachine
from fedkeel.spec.schema import FederationSpec
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.db import TensorDB
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.flat_names import flat_name
from fedkeel.tensors.key import trained_key
from fedkeel.tensors.layout import Section
from fedkeel.tensors.staging import Staging
from fedkeel.tensors.stored import StoredBundle, StoredTensor
from fedkeel.transport.chunks import Chunk
from fedkeel.transport.incoming import Incoming
from fedkeel.transport.unpacker import Unpacker

_CONCURRENT_DECODINGS = 2
"""How many lossy chunks are decoded at once. Few are, because one small chunk may expand to a whole model."""
_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_FREE_LAYOUTS = {
    Kind.INITIALIZE: ({Section.MODEL}, {Section.MODEL, Section.OPTIMIZER}),
    Kind.ANSWER: ({Section.SUMS},),
    Kind.SURVEY: ({Section.FIGURES},),
    Kind.DESCRIBE: ({Section.SUMS}, {Section.SUMS, Section.FIGURES}),
    Kind.GROW: ({Section.SUMS},),
}
"""The kinds of task whose sites choose the layout, each with the sets of sections that it may have."""


class Receiver:
    """Decodes uploads into staging, and checks their layout and their values."""

    def __init__(
        self, spec: FederationSpec, machine: RoundMachine, models: Models, db: TensorDB, staging: Staging
    ) -> None:
        self._machine = machine
        self._codec = TensorCodec(spec.compression.upload)
        self._models = models
        self._db = db
        self._staging = staging
        self._decoders = ThreadPoolExecutor(_CONCURRENT_DECODINGS, "decoder")

    def expected_layout(self, order: Order) -> BundleLayout | None:
        if order.kind in _FREE_LAYOUTS:
            return None
        if order.kind is Kind.MASK and (reduction := self._machine.reduction):
            return vectors.layout_of(vectors.vector_info(self._models.layout, reduction.sums))
        layout = self._models.newest.layout
        return layout.only(Section.MODEL) if order.kind is Kind.SUBMIT else layout

    def unpacker_for(self, order: Order) -> Unpacker:
        return Unpacker(
            self._codec,
            lambda name: trained_key(name, order.round),
            self.expected_layout(order),
            self._staging.allocate,
            bases=self._db.get,
            max_bytes=self._max_bytes(order),
            spool=self._staging.allocate,
            watch_values=True,
        )

    async def feed(self, incoming: Incoming, chunk: Chunk) -> None:
        if self._codec.is_lossy:
            await asyncio.get_running_loop().run_in_executor(self._decoders, incoming.feed, chunk)
        else:
            incoming.feed(chunk)

    def checked_result(self, unpacker: Unpacker, order: Order) -> StoredBundle:
        """Return the whole upload, or raise TensorError."""
        upload = unpacker.result()
        sections = set(upload.layout.sections)
        if order.kind in _FREE_LAYOUTS and sections not in _FREE_LAYOUTS[order.kind]:
            raise TensorError(f"{order} cannot give the sections {' and '.join(sorted(sections))}")
        suspects = unpacker.non_finite
        if suspects:
            for tensor in upload.tensors():
                if tensor.info in suspects:
                    self._require_sound(tensor, order)
        return upload

    def _max_bytes(self, order: Order) -> int | None:
        """The limit for an upload whose layout is not known beforehand. A larger one could never be used."""
        if order.kind.answers:
            # The workflow gets the totals as arrays.
            return _MEMORY_BYTES
        if order.kind is Kind.INITIALIZE:
            return capacity_bytes(self._staging)
        return None

    def _require_sound(self, tensor: StoredTensor, order: Order) -> None:
        name = flat_name(tensor.info)
        if tensor.info.section is Section.SUMS:
            if not tensor.is_sound(None):
                raise TensorError(
                    f"the sum {name!r} holds NaN or infinity; leave out the values that cause it"
                )
        elif not self._models.is_sound(tensor):
            advice = "try a lower learning rate" if order.round else "only a buffer may hold infinities"
            raise TensorError(f"tensor {name!r} holds NaN or infinity; {advice}")
