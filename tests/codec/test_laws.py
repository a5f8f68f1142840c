"""What holds for every pipeline."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedkeel.codec.deltas import send_delta
from fedkeel.codec.tensor_codec import Encoded
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.dtypes import DTYPE_NAMES, TensorError, dtype_named, is_float
from fedkeel.tensors.key import model_key
from fedkeel.tensors.stored import MemoryRegion, StoredTensor
from fedkeel.transport.chunks import CHUNK_BYTES, Parcel, parse
from fedkeel.transport.unpacker import Unpacker
from tests.builders import assert_identical
from tests.codec.samples import KEY, LOSSY, codec, gaussian, info, through

pytestmark = pytest.mark.slow(
    "runtime/fedkeel/codec/**/*.py",
    "runtime/fedkeel/tensors/*.py",
    "runtime/fedkeel/transport/*.py",
    "tests/codec/samples.py",
)
EVERY_CODEC = pytest.mark.parametrize("name", ["Lossless", *LOSSY])
EVERY_LOSSY_CODEC = pytest.mark.parametrize("name", LOSSY)
FLOATS = DTYPE_NAMES[:4]
PARAMETERS = {
    "keep": st.sampled_from([1e-9, 0.1, 0.5, 1]),
    "clusters": st.sampled_from([2, 3, 6, 17, 256]),
    "threshold": st.sampled_from([0, 0.5, 0.9, 1]),
    "bits": st.integers(1, 8),
}
shapes = st.lists(st.integers(0, 4), max_size=5) | st.sampled_from(
    [(100,), (101,), (1, 257), (129, 1), (136,), (33, 31), (5, 3, 3, 3), (2, 7, 11)]
)


@st.composite
def codecs(draw, name):
    names = ["clusters"] if name == "KC" else LOSSY.get(name, ())
    return codec(name, **{parameter: draw(PARAMETERS[parameter]) for parameter in names})


@st.composite
def tensor_pairs(draw, dtypes=DTYPE_NAMES):
    """A base and a trained tensor. Some are transposed, sparse, full of ties, tiny or huge."""
    dtype, shape = dtype_named(draw(st.sampled_from(FLOATS) | st.sampled_from(dtypes))), draw(shapes)
    values = np.random.default_rng(draw(st.integers(0, 9))).standard_normal((2, *shape[::-1]))
    values = draw(st.sampled_from([np.array, np.rint, np.abs, lambda v: v * (v > 1.5), np.ones_like]))(values)
    power = {"float64": 300, "float16": 3}.get(dtype.name, 36)
    values = values * 10.0 ** draw(st.sampled_from([0, -power, power])) if is_float(dtype) else np.abs(values)
    return [np.asarray(tensor).astype(dtype).T for tensor in values]


def receive(codec, encoded, base, key=KEY, allocate=lambda n: MemoryRegion(np.empty(n, np.uint8))):
    held = {model_key("w", 0): StoredTensor.wrap(info(base), base)}
    layout = BundleLayout.of([info(base)])
    unpacker = Unpacker(codec, lambda _: key, layout, allocate, bases=held.get, watch_values=True)
    for content in Parcel.of([encoded]).chunks():
        unpacker.feed(parse(content))
    return unpacker.result().tensors()[0].array()


def with_payload(encoded, content):
    return Encoded(replace(encoded.envelope, payload_bytes=len(content)), np.frombuffer(content, np.uint8))


@EVERY_CODEC
@given(data=st.data(), pair=tensor_pairs(), key=st.sampled_from([KEY, model_key("w", 1)]))
def test_the_receiver_holds_exactly_what_the_sender_says_and_the_residual_is_the_rest(name, data, pair, key):
    (base, new), chosen = pair, data.draw(codecs(name))
    before = {"base": base.copy(), "new": new.copy()}
    sent = send_delta(chosen, key, info(new), new, base, None)
    assert (sent is not None) == chosen.is_lossy_for(info(new))
    encoded = sent.encoded if sent else chosen.compress(key, info(new), new, require_lossless=True)
    assert_identical({"w": receive(chosen, encoded, base, key)}, {"w": sent.received if sent else new})
    assert_identical({"base": base, "new": new}, before)
    if sent:
        peak = max(np.abs(tensor.astype(float)).max() for tensor in pair)
        whole = sent.received.astype(float) + sent.residual
        np.testing.assert_allclose(whole, new.astype(float), rtol=0, atol=1e-6 * peak)
        again = send_delta(chosen, key, info(new), new, base, None)
        assert again.encoded.payload.tobytes() == encoded.payload.tobytes()


@EVERY_LOSSY_CODEC
@given(data=st.data(), pair=tensor_pairs(FLOATS))
def test_no_change_arrives_as_no_change(name, data, pair):
    base = pair[0]
    if sent := send_delta(data.draw(codecs(name)), KEY, info(base), base, base, None):
        assert np.array_equal(sent.received, base)
        assert not sent.residual.any()


@EVERY_LOSSY_CODEC
@given(data=st.data(), pair=tensor_pairs(FLOATS))
def test_the_error_is_never_larger_than_the_change(name, data, pair):
    """Error feedback needs that, or residuals would grow for ever."""
    change = pair[1].astype(np.float64)
    if peak := np.abs(change).max(initial=0):
        error = through(data.draw(codecs(name)), pair[1]).astype(np.float64) - change
        assert np.linalg.norm(error / peak) <= np.linalg.norm(change / peak)


@EVERY_LOSSY_CODEC
def test_with_feedback_a_change_arrives_whole_in_the_end(name):
    change, model, residual = gaussian(20, 30), np.zeros((20, 30), np.float32), None
    for round in range(60):
        key = model_key("w", round + 1)
        sent = send_delta(codec(name), key, info(model), model + (round == 0) * change, model, residual)
        model, residual = sent.received, sent.residual
    assert np.linalg.norm(model - change) < 0.01 * np.linalg.norm(change)


@EVERY_LOSSY_CODEC
def test_fewer_bytes_travel_even_over_many_chunks(name):
    new = gaussian(2048, CHUNK_BYTES // 1024) * np.linspace(0, 1, 2048, dtype=np.float32)[:, None]
    base = np.ones_like(new)
    sent = send_delta(codec(name), KEY, info(new), base + new, base, None)
    assert sum(map(len, Parcel.of([sent.encoded]).chunks())) < 0.51 * new.nbytes
    assert np.array_equal(receive(codec(name), sent.encoded, base), sent.received)


@EVERY_LOSSY_CODEC
@pytest.mark.parametrize("value", [np.nan, np.inf, -3e38])
def test_buffers_and_changes_that_are_not_finite_travel_whole(name, value):
    base, new = np.full((20, 20), 3e38, np.float32), gaussian(20, 20)
    assert send_delta(codec(name), KEY, replace(info(new), buffer=True), new, 0 * new, None) is None
    new[0, 0] = value
    assert send_delta(codec(name), KEY, info(new), new, base, None) is None


@EVERY_CODEC
def test_every_truncation_and_any_extra_byte_is_refused(name):
    tensor = gaussian(12, 11)
    encoded = codec(name).compress(KEY, info(tensor), tensor)
    content = encoded.payload.tobytes()
    for damaged in (*(content[:n] for n in range(len(content))), content + b"\0"):
        bad = with_payload(encoded, damaged)
        with pytest.raises(TensorError, match="tensor 'w'"):
            codec(name).decompress(bad.envelope)[1](bad.payload)


@EVERY_LOSSY_CODEC
@given(place=st.integers(0, 60) | st.integers(0, 999), byte=st.integers(0, 255))
def test_an_altered_payload_is_refused_or_still_fills_its_shape(name, place, byte):
    tensor = gaussian(12, 11)
    encoded = codec(name).compress(KEY, info(tensor), tensor)
    content = bytearray(encoded.payload)
    content[place % len(content)] = byte
    try:
        values = codec(name).decompress(encoded.envelope)[1](np.frombuffer(content, np.uint8))
    except TensorError as error:
        assert f"tensor 'w' is not valid {name}" in str(error)
    else:
        assert (values.shape, values.dtype) == ((132,), np.float32)


@EVERY_LOSSY_CODEC
@pytest.mark.parametrize("damage", ["truncated", "of a smaller tensor"])
def test_a_bad_payload_is_refused_before_the_tensor_is_allocated(name, damage):
    base, new = np.zeros((2048, 1024), np.float32), gaussian(2048, 1024)
    new[2:] = 0
    good = send_delta(codec(name), KEY, info(new), new, base, None).encoded
    other = (
        good.payload[:-1]
        if damage == "truncated"
        else codec(name).compress(KEY, info(new[:2]), new[:2]).payload
    )
    bad = with_payload(good, other.tobytes())
    tracemalloc.start()
    try:
        with pytest.raises(TensorError, match=f"not valid {name}"):
            receive(codec(name), bad, base, allocate=lambda _: pytest.fail("allocated"))
        assert tracemalloc.get_traced_memory()[1] < 3 * len(bad.payload) + base.nbytes / 16
    finally:
        tracemalloc.stop()


@EVERY_CODEC
def test_an_oversized_payload_is_refused_by_its_header(name):
    tensor = gaussian(12, 11)
    envelope = codec(name).compress(KEY, info(tensor), tensor).envelope
    with pytest.raises(TensorError, match="not 1000000"):
        codec(name).decompress(replace(envelope, payload_bytes=10**6))
