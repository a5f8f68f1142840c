"""The sender's half of a paced transfer. It is the same for downloads and for uploads."""

import asyncio
from collections.abc import Awaitable, Callable

import numpy as np

from fedkeel.codec import differences
from fedkeel.tensors.layout import ALIGNMENT
from fedkeel.transport import chunks
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.budget import Share
from fedkeel.transport.content import Content, joined
from fedkeel.transport.framing import frame
from fedkeel.transport.messages import ProtocolError

_CHUNKS_PER_WINDOW = 2
_MIN_CHUNK_BYTES = 2**11
_GLANCE_BYTES = 256


class Sender:
    """Cuts content into chunks within one call, from the offset that the call's first credit names.

    `base` is the content that the receiver holds too, if there is any.
    """

    def __init__(self, content: Content, base: Content | None, credit: pb.Credit, share: Share) -> None:
        if credit.offset > content.nbytes or credit.offset % ALIGNMENT:
            raise ProtocolError(
                f"a transfer of {content.nbytes} bytes cannot go on from byte {credit.offset}"
            )
        self.credit = credit
        """The receiver's latest credit. The caller replaces it before each call of `send`."""
        self.offset = credit.offset
        self._content = content
        self._base = base or Content()
        self._share = share
        self._sent_bytes = 0

    def confirmed(self) -> tuple[int, int]:
        """Return the latest credit's offset and received bytes. Neither exceeds what has been sent."""
        return min(self.credit.offset, self.offset), min(self.credit.received_bytes, self._sent_bytes)

    def counted(self, message: bytes) -> bytes:
        """Count a message against the window, and return it."""
        self._sent_bytes += len(message)
        return message

    async def send(self, write: Callable[[bytes], Awaitable[bool]]) -> bool:
        """Write chunks until the credit is used up or all are sent. Stop if `write` returns False."""
        is_open = True
        while is_open and self._has_credit() and not self._is_done():
            is_open = await write(await self._next_chunk())
        # gRPC holds no chunk now, and the next credit may be long in coming.
        self._share.release()
        return is_open

    def _is_done(self) -> bool:
        return self.offset == self._content.nbytes

    def _has_credit(self) -> bool:
        return self._sent_bytes - self.credit.received_bytes < self.credit.window_bytes

    async def _next_chunk(self) -> bytes:
        """Return the next chunk: as a note that nothing has changed, as a packed difference, or as it is."""
        fields = pb.Chunk(offset=self.offset, is_link_slow=self.credit.is_link_slow)
        if nbytes := self._unchanged_bytes():
            fields.difference.data_bytes = nbytes
            return await self._finish(fields, nbytes, [])
        # On a fast link nothing is packed, and longer chunks save time.
        max_bytes = chunks.CHUNK_BYTES if self.credit.is_link_slow else 2 * chunks.CHUNK_BYTES
        wanted_bytes = max(self.credit.window_bytes // _CHUNKS_PER_WINDOW, _MIN_CHUNK_BYTES)
        nbytes = self._cut(self._share.resize(min(wanted_bytes, max_bytes)))
        pieces = self._content.pieces(self.offset, nbytes)
        self._content.note_read(self.offset, pieces)
        if self.credit.is_link_slow and self.offset + nbytes <= self._base.nbytes:
            width = self._content.width_at(self.offset + nbytes // 2)
            base = self._base.read(self.offset, nbytes)
            packed = await asyncio.to_thread(differences.pack, joined(pieces), base, width)
            if len(packed) < nbytes:
                fields.difference.data_bytes = nbytes
                fields.difference.width = width
                pieces = [memoryview(packed)]
        return await self._finish(fields, nbytes, pieces)

    def _cut(self, nbytes: int) -> int:
        """Return the length of a chunk that starts here and has at most this many bytes."""
        return min(nbytes - nbytes % ALIGNMENT, self._content.nbytes - self.offset)

    def _unchanged_bytes(self) -> int:
        """Return the length of a whole chunk if the receiver holds all of it already, and otherwise 0."""
        nbytes = self._cut(chunks.CHUNK_BYTES)
        if self.offset + nbytes > self._base.nbytes:
            return 0
        # Trained weights differ at once, so a glance at the start spares reading the rest.
        for size in (min(nbytes, _GLANCE_BYTES), nbytes):
            new = self._content.read(self.offset, size)
            if not np.array_equal(new, self._base.read(self.offset, size)):
                return 0
        self._content.note_read(self.offset, [new.data])
        return nbytes

    async def _finish(self, fields: pb.Chunk, nbytes: int, pieces: list[memoryview]) -> bytes:
        self.offset += nbytes
        if self._is_done():
            # Only a restarted aggregator has not read the whole content by now, and it may have much to read.
            if not self._content.is_hashed:
                await asyncio.to_thread(self._content.digest)
            fields.digest = self._content.digest()
        return self.counted(frame(pieces, fields.SerializeToString()))
