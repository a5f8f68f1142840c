"""Whatever the bytes, a decoder refuses them with its own error or gives tensors of the right shapes.

The first byte of an input picks the codec, and the second what the rest is.
"""

import contextlib
import zlib

import numpy as np

from fedkeel.codec.deltas import send_delta
from fedkeel.codec.tensor_codec import TensorCodec
from fedkeel.protocol.screening import screen
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.dtypes import TensorError, dtype_named, is_finite
from fedkeel.tensors.key import model_key, trained_key
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.stored import MemoryRegion, StoredTensor
from fedkeel.transport import chunks, messages
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.unpacker import Unpacker
from tests.codec import samples

_MODEL = {
    "matrix": samples.gaussian(9, 13),
    "wide": samples.gaussian(3, 5, 3, 3).astype(np.float64),
    "narrow": samples.gaussian(2, 61).astype(dtype_named("bfloat16")),
    "counter": np.array(3),
    "flags": np.array([True, False]),
    "empty": np.zeros((0, 2), np.float32),
}
_LAYOUT = BundleLayout.of(Layout.of(_MODEL))
_BASES = {model_key(info.name, 0): StoredTensor.wrap(info, _MODEL[info.name]) for info in _LAYOUT}
_CODECS = [TensorCodec(), *map(samples.codec, samples.LOSSY)]
_REPORT = Report(Order(Kind.TRAIN, 1), Outcome.OK, 1, {"loss": 1})
_SEPARATOR = b"\xffNEXT\xff"
_FLOATS = 3
_UPDATE, _FIRST_MODEL = _FLOATS, _FLOATS + 1


def decode(data):
    """Return whether the input was accepted."""
    if len(data) < 2:
        return False
    codec, kind, rest = _CODECS[data[0] % len(_CODECS)], data[1] % (_FLOATS + 2), data[2:]
    with contextlib.suppress(TensorError, messages.ProtocolError):
        if kind < _FLOATS:
            _unpack(codec, _LAYOUT, _with_payload(codec, kind, _deflated(rest)))
        else:
            _unpack(codec, _LAYOUT if kind == _UPDATE else None, rest.split(_SEPARATOR))
        return True
    return False


def seeds():
    """A valid input of each kind for each codec."""
    for number, codec in enumerate(_CODECS):
        update = _encoded(codec)
        for kind in range(_FLOATS):
            payload = update[kind].payload.tobytes()
            yield from (bytes([number, kind]) + form for form in (payload, *_inflated(payload)))
        yield bytes([number, _UPDATE]) + _SEPARATOR.join(chunks.Parcel.of(update).chunks(_REPORT))
    yield bytes([0, _FIRST_MODEL]) + _SEPARATOR.join(chunks.Parcel.of(_encoded(_CODECS[0])).chunks(_REPORT))


def _deflated(content):
    """What follows a separator is compressed here, because mutations never get past zlib's checksum."""
    head, separator, tail = content.partition(_SEPARATOR)
    return head + zlib.compress(tail) if separator else content


def _inflated(payload):
    for start in range(len(payload)):
        with contextlib.suppress(zlib.error):
            yield payload[:start] + _SEPARATOR + zlib.decompress(payload[start:])


def _encoded(codec):
    found = []
    for info in _LAYOUT:
        key, tensor = trained_key(info.name, 1), _MODEL[info.name]
        sent = send_delta(codec, key, info, tensor + tensor, tensor, None)
        found.append(sent.encoded if sent else TensorCodec().compress(key, info, tensor))
    return found


def _with_payload(codec, place, payload):
    """A well-formed upload in which one tensor has this payload, and the others travel whole."""
    tensors = list(_MODEL.values())
    payloads = [payload if n == place else tensor.tobytes() for n, tensor in enumerate(tensors)]
    sizes = [len(payload) * (n == place and codec.is_lossy_for(info)) for n, info in enumerate(_LAYOUT)]
    data = b"".join(content + bytes(-len(content) % 8) for content in payloads)
    fields = {"report": messages.write_report(_REPORT), "tensor_count": len(tensors), "delta_bytes": sizes}
    return [pb.Chunk(**fields, data=data).SerializeToString()]


def _unpack(codec, layout, contents):
    unpacker = Unpacker(
        codec,
        lambda name: trained_key(name, 1),
        layout,
        lambda nbytes: MemoryRegion(np.zeros(nbytes, np.uint8)),
        bases=_BASES.get if layout else None,
        max_bytes=2**24,
        watch_values=True,
    )
    screen(messages.read_report(chunks.parse(contents[0]).fields.report))
    for content in contents:
        unpacker.feed(chunks.parse(content))
    for tensor in unpacker.result().tensors():
        name, values = tensor.info.name, tensor.array()
        assert layout is None or (values.dtype, values.shape) == (_MODEL[name].dtype, _MODEL[name].shape)
        assert is_finite(values) or tensor.info in unpacker.non_finite
