"""The model that a site holds, and how the next one gets there."""

import logging

from fedkeel.codec.tensor_codec import TensorCodec
from fedkeel.collaborator.process.ipc import SharedBuffer
from fedkeel.protocol.tasks import Kind, Order
from fedkeel.storage.records import content_id, model_crc32
from fedkeel.tensors.key import model_key
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.stored import MemoryRegion, stored_tensors
from fedkeel.transport.chunks import parse
from fedkeel.transport.site_client import SiteClient
from fedkeel.transport.unpacker import Unpacker

log = logging.getLogger(__name__)


class Inbox:
    def __init__(self, client: SiteClient, buffer: SharedBuffer) -> None:
        self._client = client
        self._buffer = buffer
        self._held: tuple[Order, Layout] | None = None
        self._last_layout: Layout | None = None
        self._pushed: dict[str, bytes | memoryview] = {}

    def offer(self, model_id: str, chunk: bytes | memoryview) -> None:
        """Keep a model that came with an assignment, until the buffer is free for it."""
        self._pushed = {model_id: chunk}

    def forget(self) -> None:
        """The buffer is about to be written over."""
        self._held = None

    async def fetch(self, order: Order, codec: TensorCodec) -> Layout:
        """Bring in the order's model, unless it is there from the task before."""
        if self._held and self._held[0].model_id == order.model_id:
            return self._held[1]
        # Deltas are added in place, so a download that breaks off leaves no model at all.
        base, self._held = self._held if codec.is_lossy else None, None
        if base and (base[0].model_round != order.model_round - 1 or order.kind in (Kind.CROSS, Kind.KEEP)):
            base = None
        layout, had_deltas = await self._download(order, codec, base)
        if had_deltas and self._content_id(order.model_round, layout) != order.model_id:
            log.warning("The model rebuilt from a delta is not the aggregator's, so it is fetched whole")
            layout, _ = await self._download(order, codec, None)
        # What is offered for model 0 may have other types and another order than model 0 will.
        self._held = None if order.kind is Kind.INITIALIZE else (order, layout)
        return layout

    async def _download(
        self, order: Order, codec: TensorCodec, base: tuple[Order, Layout] | None
    ) -> tuple[Layout, bool]:
        held_id, bases = "", {}
        if base:
            held_id, tensors = base[0].model_id, stored_tensors(base[1], self._region(base[1].nbytes))
            bases = {model_key(tensor.info.name, base[0].model_round): tensor for tensor in tensors}
        unpacker = Unpacker(
            codec,
            lambda name: model_key(name, order.model_round),
            base[1] if base else None,
            self._region,
            bases=bases.get,
            likely_layout=self._last_layout,
            watch_values=False,
        )
        if pushed := self._pushed.pop(order.model_id, None):
            unpacker.feed(parse(pushed))
        else:
            await self._client.download(order.model_id, unpacker, held_id)
        self._last_layout = unpacker.result()[0]
        return self._last_layout, unpacker.has_deltas

    def _region(self, nbytes: int) -> MemoryRegion:
        return MemoryRegion(self._buffer.view(nbytes))

    def _content_id(self, round: int, layout: Layout) -> str:
        return content_id(
            round,
            model_crc32(layout.without_optimizer_state(), layout.views(self._buffer.view(layout.nbytes))),
        )
