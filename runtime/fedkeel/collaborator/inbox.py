"""The model or the question that a site holds, and how the next one gets there."""

import logging
from dataclasses import dataclass

from fedkeel.codec.tensor_codec import TensorCodec
from fedkeel.collaborator.process.ipc import layout_from
from fedkeel.protocol.references import Reference
from fedkeel.storage.records import model_crc32
from fedkeel.tensors.bundle import Bundle, BundleLayout
from fedkeel.tensors.key import model_key
from fedkeel.tensors.layout import Section
from fedkeel.tensors.shared_buffer import SharedBuffer
from fedkeel.tensors.stored import MemoryRegion, StoredBundle
from fedkeel.transport.chunks import parse
from fedkeel.transport.content import Content
from fedkeel.transport.incoming import Garbled
from fedkeel.transport.site_client import SiteClient
from fedkeel.transport.site_transfers import Wanted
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
        self._unfinished: Wanted | None = None
        """The download that has begun to overwrite the buffer. It stays here if its call breaks."""
        self._last_layout: BundleLayout | None = None
        self._pushed: dict[Reference, bytes | memoryview] = {}

    def offer(self, reference: Reference, chunk: bytes | memoryview) -> None:
        """Keep an input that came with an assignment, until the buffer is free for it."""
        self._pushed = {reference: chunk}

    def forget(self) -> None:
        """Forget what the buffer holds. Call this before the buffer is overwritten."""
        self._held = None
        self._unfinished = None

    def content_of(self, reference: Reference | None) -> Content | None:
        """The data of this input, if the buffer still holds it."""
        if self._held is None or self._held.reference != reference:
            return None
        return Content.of_bundle(self._bundle(self._held.layout))

    async def fetch(self, reference: Reference, codec: TensorCodec) -> BundleLayout:
        """Bring in the input, unless it is still there. After CallFailed, the next call goes on with it."""
        if self._held and self._held.reference == reference:
            return self._held.layout
        try:
            layout = await self._receive(reference, codec)
        except Garbled as error:
            log.warning("Model %s is fetched again, whole, because %s", reference.id, error)
            layout = await self._receive(reference, codec)
        self._unfinished = None
        self._held = _Held(reference, layout)
        self._last_layout = layout_from(layout.text)
        return layout

    async def _receive(self, reference: Reference, codec: TensorCodec) -> BundleLayout:
        if pushed := self._pushed.pop(reference, None):
            self.forget()
            unpacker = self._unpacker(reference, codec, None)
            unpacker.feed(parse(pushed))
            return unpacker.result().layout
        if self._unfinished is None or self._unfinished.model_id != reference.id:
            self._unfinished = self._wanted(reference, codec)
        # The download changes the held model in place.
        self._held = None
        try:
            unpacker = await self._client.download(self._unfinished)
            layout = unpacker.result().layout
            if unpacker.has_deltas and self._crc32(layout) != reference.crc32:
                raise Garbled("the model rebuilt from a delta is not the aggregator's")
        except Garbled:
            self.forget()
            raise
        return layout

    def _wanted(self, reference: Reference, codec: TensorCodec) -> Wanted:
        held = self._held
        if held is None:
            return Wanted(reference.id, lambda: self._unpacker(reference, codec, None))
        lossy_base = held if codec.is_lossy and reference.follows(held.reference) else None
        return Wanted(
            reference.id,
            lambda: self._unpacker(reference, codec, lossy_base),
            held.reference.id,
            self.content_of(held.reference),
        )

    def _unpacker(self, reference: Reference, codec: TensorCodec, base: _Held | None) -> Unpacker:
        bases = {}
        if base:
            for tensor in self._bundle(base.layout).tensors():
                bases[model_key(tensor.info.name, base.reference.round, tensor.info.section)] = tensor
        return Unpacker(
            codec,
            lambda name: model_key(name, reference.round),
            base.layout if base else None,
            self._region,
            bases=bases.get,
            likely_layout=self._last_layout,
            watch_values=False,
        )

    def _bundle(self, layout: BundleLayout) -> StoredBundle:
        return StoredBundle(layout, self._region(layout.nbytes))

    def _region(self, nbytes: int) -> MemoryRegion:
        return MemoryRegion(self._buffer.view(nbytes))

    def _crc32(self, layout: BundleLayout) -> int:
        bundle = Bundle(layout, self._buffer.view(layout.nbytes))
        return model_crc32(layout.sections[Section.MODEL], bundle[Section.MODEL])
