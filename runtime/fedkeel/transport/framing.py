"""Puts bulk bytes into a protobuf message, and takes them out, without passing them through protobuf.

They are field 15 of each message that has any.
"""

from collections.abc import Sequence

_TAG = 15 << 3 | 2
_MAX_VARINT_BYTES = 5


def frame(pieces: Sequence[bytes | memoryview], other_fields: bytes = b"") -> bytes:
    if not (size := sum(map(len, pieces))):
        return other_fields
    prefix = bytearray([_TAG])
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return b"".join([prefix, *pieces, other_fields])


def unframe(content: bytes | memoryview) -> tuple[memoryview, bytes]:
    """Split off the bulk field if it comes first. If not, it is still among the other fields."""
    view, size = memoryview(content), 0
    for place, byte in enumerate(view[1 : 1 + _MAX_VARINT_BYTES] if view and view[0] == _TAG else b""):
        size |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            if (end := place + 2 + size) <= len(view):
                return view[place + 2 : end], bytes(view[end:])
            break
    return view[:0], bytes(content)
