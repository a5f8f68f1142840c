"""The model or the question that a site holds, and how the next one gets there."""

import logging
from dataclasses import dataclass

from fedkeel.codec.tensor_codec import TensorCodec
from fedkeel.collaborator.process.ipc import SharedBuffer
from fedkeel.protocol.references import Reference
from fedkeel.storage.records import model_crc32
from fedkeel.tensors.bundle import Bundle, BundleLayout
from fedkeel.tensors.key import model_key
from fedkeel.tensors.layout import Section
from fedkeel.tensors.stored import MemoryRegion, StoredBundle
from fedkeel.transport.chunks import parse
from fedkeel.transport.site_client import SiteClient
from fedkeel.transport.unpacker import Unpacker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Held:
    """What the buffer holds."""

    reference: Reference
    layout: BundleLayout


class Inbox:
    """Downloads a task's input into the buffer that the learner's process reads."""

    def __init__(self, client: SiteClient, buffer: SharedBuffer) -> None:
        self._client = client
        self._buffer = buffer
        self._held: _Held | None = None
        self._last_layout: BundleLayout | None = None
        self._pushed: dict[Reference, bytes | memoryview] = {}

    def offer(self, reference: Reference, chunk: bytes | memoryview) -> None:
        """Keep an input that came with an assignment, until the buffer is free for it."""
        self._pushed = {reference: chunk}

    def forget(self) -> None:
        """Forget which input the buffer holds. Call this before the buffer is overwritten."""
        self._held = None

    async def fetch(self, reference: Reference, codec: TensorCodec) -> BundleLayout:
        """Bring in the input, unless it is still there from the task before."""
        held = self._held
        if held and held.reference == reference:
            return held.layout
        # Forget the held model first. Deltas are added in place, so a download that breaks off destroys it.
        self._held = None
        base = held if held and codec.is_lossy and reference.follows(held.reference) else None
        layout, had_deltas = await self._download(reference, codec, base)
        if had_deltas and self._crc32(layout) != reference.crc32:
            log.warning("The model rebuilt from a delta is not the aggregator's, so it is fetched whole")
            layout, _ = await self._download(reference, codec, None)
        self._held = _Held(reference, layout)
        return layout

    async def _download(
        self, reference: Reference, codec: TensorCodec, base: _Held | None
    ) -> tuple[BundleLayout, bool]:
        """Return the layout, and whether any tensor came as a delta."""
        bases = {}
        if base:
            for tensor in StoredBundle(base.layout, self._region(base.layout.nbytes)).tensors():
                bases[model_key(tensor.info.name, base.reference.round, tensor.info.section)] = tensor
        unpacker = Unpacker(
            codec,
            lambda name: model_key(name, reference.round),
            base.layout if base else None,
            self._region,
            bases=bases.get,
            likely_layout=self._last_layout,
            watch_values=False,
        )
        if pushed := self._pushed.pop(reference, None):
            unpacker.feed(parse(pushed))
        else:
            await self._client.download(reference.id, unpacker, base.reference.id if base else "")
        self._last_layout = unpacker.result().layout
        return self._last_layout, unpacker.has_deltas

    def _region(self, nbytes: int) -> MemoryRegion:
        return MemoryRegion(self._buffer.view(nbytes))

    def _crc32(self, layout: BundleLayout) -> int:
        bundle = Bundle(layout, self._buffer.view(layout.nbytes))
        return model_crc32(layout.sections[Section.MODEL], bundle[Section.MODEL])
