"""The receiver's half of a transfer. It outlasts a call, so that the next can go on where one broke off."""

import asyncio
import copy
import threading

from fedkeel.codec import differences
from fedkeel.codec.pipeline import Damaged
from fedkeel.tensors.layout import ALIGNMENT
from fedkeel.transport import chunks
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.chunks import Chunk
from fedkeel.transport.content import Content, Hasher
from fedkeel.transport.messages import ProtocolError
from fedkeel.transport.unpacker import Unpacker


class Garbled(Exception):
    """What has arrived is not what was sent, so the transfer has to start again."""


class Incoming:
    """A bundle that has arrived in part.

    `start` is what the sender said in its first chunk. It is empty if the transfer is not paced, and then the
    chunks have neither offsets nor a digest. `base` is the content that the sender may send differences from.
    """

    def __init__(self, unpacker: Unpacker, start: pb.Start, base: Content | None = None) -> None:
        self.unpacker = unpacker
        self.transfer_id = start.transfer_id
        self.total_bytes = start.data_bytes
        self.base = base
        self.offset = 0
        """How many bytes of the data have arrived."""
        self._hasher = Hasher()
        self._failure: Exception | None = None
        """Why a chunk could not be taken. Its call may have broken before it heard of that."""
        # A thread may still be decoding the last chunk of a broken call when the next call begins.
        self._lock = threading.Lock()

    def can_resume(self, transfer_id: str) -> bool:
        return bool(self.offset and transfer_id) and transfer_id == self.transfer_id and not self._failure

    async def unfolded(self, chunk: Chunk) -> Chunk:
        """Return the chunk with its data as it was before packing. It unfolds to at most one chunk's size."""
        if not chunk.fields.HasField("difference"):
            return chunk
        offset = chunk.fields.offset
        nbytes = chunk.fields.difference.data_bytes
        if not 0 < nbytes <= chunks.CHUNK_BYTES or nbytes % ALIGNMENT or offset % ALIGNMENT:
            raise ProtocolError(
                f"a difference has {nbytes} bytes from byte {offset}; "
                f"it may have up to {chunks.CHUNK_BYTES}, and both must be multiples of {ALIGNMENT}"
            )
        if self.base is None or offset + nbytes > self.base.nbytes:
            raise Garbled("a chunk is a difference from bytes that the receiver does not hold")
        base = self.base.read(offset, nbytes)
        if not len(chunk.data):
            return Chunk(chunk.fields, base)
        try:
            data = await asyncio.to_thread(
                differences.unpack, chunk.data, base, chunk.fields.difference.width
            )
        except Damaged as error:
            raise ProtocolError(f"a packed difference is not valid: {error}") from None
        return Chunk(chunk.fields, data)

    def feed(self, chunk: Chunk) -> None:
        """Take a chunk that has been unfolded. Bytes that have arrived before are passed over."""
        with self._lock:
            if self._failure:
                raise self._failure
            try:
                if self.transfer_id and len(chunk.data):
                    self._feed_paced(chunk)
                else:
                    self.unpacker.feed(chunk)
            except Exception as error:
                # A copy has no traceback, which would keep the upload's region from being freed.
                self._failure = copy.copy(error)
                raise

    def checked(self) -> Unpacker:
        """Return the unpacker once it is complete, or raise what any `feed` has raised."""
        with self._lock:
            if self._failure:
                raise self._failure
            return self.unpacker

    def _feed_paced(self, chunk: Chunk) -> None:
        known_bytes = self.offset - chunk.fields.offset
        if known_bytes < 0:
            raise Garbled(
                f"a chunk starts at byte {chunk.fields.offset}, and the one before ended at {self.offset}"
            )
        data = chunk.data[known_bytes:]
        if not len(data):
            return
        self._hasher.update(data.data)
        self.unpacker.feed(Chunk(chunk.fields, data))
        self.offset += len(data)
        if self.unpacker.complete and chunk.fields.digest != self._hasher.digest():
            raise Garbled("the digest of what has arrived is not the sender's")
