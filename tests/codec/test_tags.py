"""The algebra of tags, and its refusals."""

from dataclasses import replace

import numpy as np
import pytest

from fedkeel.codec.deltas import receiver, send_delta
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.key import model_key, trained_key
from fedkeel.tensors.stored import StoredTensor
from tests.codec.samples import KEY, codec, gaussian, info

TENSOR = gaussian(20)
INFO = info(TENSOR)


def tagged(*tags, key=KEY):
    return key._replace(tags=frozenset(tags))


@pytest.mark.parametrize(
    ("name", "require_lossless", "sent", "decoded"),
    [
        ("Lossless", False, "compressed", []),
        ("KC", True, "compressed", []),
        ("KC", False, "lossy_compressed", ["lossy_decompressed"]),
    ],
)
def test_compressing_changes_only_tags(name, require_lossless, sent, decoded):
    encoded = codec(name).compress(KEY, INFO, TENSOR, require_lossless=require_lossless)
    key, decode = codec(name).decompress(encoded.envelope, require_lossless=require_lossless)
    assert (encoded.envelope.key, key) == (tagged("trained", sent), tagged("trained", *decoded))
    assert np.array_equal(decode(encoded.payload), TENSOR) == (not decoded)


@pytest.mark.parametrize(
    ("name", "edit", "require_lossless", "message"),
    [
        ("KC", {"pipeline": ""}, False, "encoded as '', not as KC"),
        ("KC", {"key": KEY}, False, "tagged neither compressed nor lossy_compressed"),
        ("KC", {}, True, "has to travel losslessly"),
        ("KC", {"info": replace(INFO, dtype_name="int32")}, False, "has to travel losslessly"),
        ("KC", {"key": tagged("compressed")}, False, "encoded as 'KC', not as Lossless"),
        ("STC", {}, False, "encoded as 'KC', not as STC"),
        ("Lossless", {}, False, "has to travel losslessly"),
    ],
)
def test_decompress_refuses(name, edit, require_lossless, message):
    envelope = replace(codec("KC").compress(KEY, INFO, TENSOR).envelope, **edit)
    with pytest.raises(TensorError, match=message):
        codec(name).decompress(envelope, require_lossless=require_lossless)


@pytest.mark.parametrize(
    ("key", "creates_model", "tag"),
    [(KEY, False, "trained"), (KEY, True, "model"), (trained_key("w", 1, "aggregator"), False, "model")],
)
def test_a_delta_applied_to_its_base_gives_the_tensor(key, creates_model, tag):
    base, new = np.arange(20, dtype=np.float32), np.ones(20, np.float32)
    delta_key, delta = codec("KC").generate_delta(key, INFO, new, base)
    assert (delta_key, delta.tolist()) == (key.with_tag("delta"), (new - base).tolist())
    found_key, found = codec("KC").apply_delta(delta_key, delta, base, creates_model=creates_model)
    assert (found_key, found.tolist()) == (tagged(tag, key=key), new.tolist())


def test_deltas_refuse_a_model_and_unequal_shapes():
    with pytest.raises(TensorError, match="is tagged model"):
        codec("KC").generate_delta(model_key("w", 1), INFO, TENSOR, TENSOR)
    with pytest.raises(TensorError, match=r"but its base has \(1,\)"):
        codec("KC").generate_delta(KEY, INFO, TENSOR, TENSOR[:1])
    with pytest.raises(TensorError, match=r"but its base has \(1,\)"):
        codec("KC").apply_delta(KEY, TENSOR, TENSOR[:1])


def test_only_a_later_model_under_a_lossy_codec_has_dependencies():
    key = model_key("aggregated", 3)
    delta = tagged("aggregated", "delta", "lossy_compressed", key=key)
    assert codec("KC").find_dependencies(key) == [model_key("aggregated", 2), delta]
    for name, other in (("Lossless", key), ("KC", model_key("w", 0)), ("KC", KEY)):
        assert codec(name).find_dependencies(other) == []


@pytest.mark.parametrize(
    ("tags", "expected", "base", "message"),
    [
        (None, KEY, None, "there is no model to add it to"),
        (None, KEY, replace(INFO, buffer=True), "has to travel losslessly"),
        (None, model_key("w", 1), INFO, r"not \['aggregated', 'delta', 'lossy_compressed'\]"),
        (["trained", "lossy_compressed"], KEY, INFO, "has to travel losslessly"),
        (["model", "delta", "lossy_compressed"], KEY, INFO, "is tagged"),
    ],
)
def test_a_receiver_refuses(tags, expected, base, message):
    envelope = send_delta(codec("KC"), KEY, INFO, TENSOR, 0 * TENSOR, None).encoded.envelope
    envelope = replace(envelope, key=tagged(*tags)) if tags else envelope
    with pytest.raises(TensorError, match=message):
        receiver(codec("KC"), envelope, expected, lambda _: base and StoredTensor.wrap(base, TENSOR))
