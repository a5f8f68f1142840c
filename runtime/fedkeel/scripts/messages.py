"""What a script and its site pass to each other.

A message is a dict of arrays and JSON values. It lies in its own shared memory, whose descriptor goes over
a Unix socket. The receiver's arrays are views of that memory, and nothing is pickled.
"""

import json
import math
import os
import socket
import threading
from typing import Any

from fedkeel.tensors.dtypes import Array, Bytes, dtype_named
from fedkeel.tensors.shared_buffer import SharedBuffer
from fedkeel.tensors.trees import flatten, rebuild

Message = dict[str, Any]

SOCKET_VARIABLE = "FEDKEEL_SOCKET"
NO_SITE_WAITS = (
    "fedkeel.connect found no site that waits for it. Call it once, in the process that the command "
    "starts. For several processes, begin the command with torchrun or accelerate launch"
)
STAY_IN_LOOP = "stay in the loop over site.tasks() until it ends, and do not catch what ends it"
"""The advice to a script that exits early."""
_ALIGNMENT = 64
"""The header's length takes this many bytes, and each array starts at a multiple of it."""


class Channel:
    """One end of the socket. Any thread may send, and one receives."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        """Send a copy of the message. If the other end has gone, it is `receive` that says so."""
        buffer = _packed(message)
        try:
            with self._sending:
                socket.send_fds(self.socket, [b"m"], [buffer.descriptor])
        except ConnectionError:
            pass
        finally:
            buffer.close()

    def receive(self) -> Bytes | None:
        """Wait for a message, and return its bytes for `unpack`. Return None if the other end has gone."""
        try:
            _, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        except ConnectionError:
            return None
        if not descriptors:
            return None
        buffer = SharedBuffer(descriptors[0])
        try:
            return buffer.view(os.fstat(buffer.descriptor).st_size)
        finally:
            buffer.close()


def _packed(message: Message) -> SharedBuffer:
    arrays: dict[str, Array] = {}
    tree = flatten(message, arrays, "Result")
    # Tied tensors are written once, and so stay tied. `localTensors` finds ties by their shared memory.
    offsets: dict[object, tuple[int, Array]] = {}
    places = {}
    nbytes = 0
    for name, array in arrays.items():
        memory = (array.ctypes.data, array.shape, array.strides, array.dtype)
        if memory not in offsets:
            offsets[memory] = nbytes, array
            nbytes += _aligned(array.nbytes)
        places[name] = (array.dtype.name, array.shape, offsets[memory][0])
    header = json.dumps([tree, places]).encode()
    start = _ALIGNMENT + _aligned(len(header))
    buffer = SharedBuffer.create()
    content = buffer.view(start + nbytes)
    content.data[:_ALIGNMENT] = len(header).to_bytes(_ALIGNMENT)
    content.data[_ALIGNMENT : _ALIGNMENT + len(header)] = header
    for offset, array in offsets.values():
        _array_in(content, array.dtype.name, array.shape, start + offset)[...] = array
    return buffer


def unpack(content: Bytes) -> Message:
    header_bytes = int.from_bytes(content[:_ALIGNMENT].data)
    tree, places = json.loads(content[_ALIGNMENT : _ALIGNMENT + header_bytes].tobytes())
    start = _ALIGNMENT + _aligned(header_bytes)
    arrays = {
        name: _array_in(content, dtype, shape, start + offset)
        for name, (dtype, shape, offset) in places.items()
    }
    message: Message = rebuild(tree, arrays)
    return message


def _array_in(content: Bytes, dtype_name: str, shape: tuple[int, ...], offset: int) -> Array:
    dtype = dtype_named(dtype_name)
    return content[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)


def _aligned(nbytes: int) -> int:
    return math.ceil(nbytes / _ALIGNMENT) * _ALIGNMENT
