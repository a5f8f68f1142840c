"""Puts bulk bytes into a protobuf message, and takes them out, without passing them through protobuf.

The bulk bytes are field 15 of every message that has any.
"""

from collections.abc import Sequence

_TAG = 15 << 3 | 2
"""This byte starts field 15. Wire type 2 says that a length follows, as a varint, and then the bytes."""
_MAX_VARINT_BYTES = 5


def frame(pieces: Sequence[bytes | memoryview], other_fields: bytes = b"") -> bytes:
    """Return a message with the pieces as its bulk field, followed by the serialised `other_fields`."""
    size = sum(map(len, pieces))
    if not size:
        return other_fields
    prefix = bytearray([_TAG])
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return b"".join([prefix, *pieces, other_fields])


def unframe(content: bytes | memoryview) -> tuple[memoryview, bytes]:
    """Split a message into its bulk bytes and its other fields.

    The bulk field is split off only if it comes first. If not, it is still among the other fields.
    """
    view = memoryview(content)
    if view and view[0] == _TAG:
        size = 0
        for place, byte in enumerate(view[1 : 1 + _MAX_VARINT_BYTES]):
            size |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                start = place + 2
                end = start + size
                if end <= len(view):
                    return view[start:end], bytes(view[end:])
                break
    return view[:0], bytes(content)
