"""What each pipeline's paper says of it."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest

from fedkeel.codec import symbols
from fedkeel.codec.deltas import send_delta
from fedkeel.codec.eden import normal_levels
from fedkeel.codec.pipeline import Damaged
from fedkeel.codec.stc import kept_count
from fedkeel.codec.tensor_codec import Envelope
from fedkeel.tensors.key import LOSSY_COMPRESSED, trained_key
from fedkeel.tensors.layout import TensorInfo
from tests.codec.samples import KEY, LOSSY, codec, gaussian, info, through


@pytest.mark.parametrize(
    ("size", "keep", "count"),
    [(5, 0.5, 3), (7, 0.5, 3), (15, 0.9, 13), (5, 1 - 0.9, 1), (4, 0.01, 1), (9, 1, 9)],
)
def test_stc_rounds_what_it_drops_half_to_even_and_keeps_at_least_one(size, keep, count):
    assert kept_count(size, keep) == count
    assert np.count_nonzero(through(codec("STC", keep=keep), np.ones(size))) == count


def test_stc_averages_over_what_it_keeps():
    assert through(codec("STC", keep=0.5), np.array([1.0, -6, 0, 2])).tolist() == [0, -4, 0, 4]


def test_kc_is_exact_with_no_more_values_than_clusters():
    values = np.float32([1, 2, 3, 4, 5, np.nextafter(np.float32(5), np.float32(6))] * 50) / 7
    assert np.array_equal(through(codec("KC"), values), values)


def test_each_level_of_kc_is_the_mean_of_its_cluster():
    values = np.exp(gaussian(5000))
    found = through(codec("KC"), values)
    levels = np.unique(found)
    assert len(levels) == 6
    np.testing.assert_allclose([values[found == level].mean() for level in levels], levels, rtol=1e-5)


def test_skc_leaves_what_it_drops_at_zero():
    values = gaussian(1000) + 1
    found = through(codec("SKC", keep=0.1, clusters=6), values)
    assert set(np.flatnonzero(found)) == set(np.argsort(np.abs(values))[-100:])
    assert len(np.unique(found)) == 6


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_float16_keeps_its_precision_at_any_scale(scale):
    values = np.linspace(1, 100, 50, dtype=np.float32) * np.float32(scale)
    np.testing.assert_allclose(through(codec("Float16"), values), values, rtol=2**-11)


def test_edens_levels_are_lloyd_and_maxs():
    np.testing.assert_allclose(normal_levels(3)[4:], [0.2451, 0.7560, 1.344, 2.152], atol=1e-3)


def test_eden_is_unbiased_even_for_skewed_values():
    values = np.exp(gaussian(300))
    draws = [through(codec("EDEN", bits=1), values, trained_key("w", 1, f"s{i}")) for i in range(400)]
    errors = [
        np.linalg.norm(found - values) / np.linalg.norm(values) for found in (draws[0], np.mean(draws, 0))
    ]
    assert errors[0] > 0.5
    assert errors[1] < 0.06


def test_eden_is_unbiased_on_a_short_tail():
    values = np.float32([0] * 128 + [1, 0.3])
    draws = [through(codec("EDEN", bits=1), values, trained_key("w", 1, f"s{i}"))[-2:] for i in range(400)]
    np.testing.assert_allclose(np.mean(draws, 0), [1, 0.3], atol=0.05)


@pytest.mark.parametrize("name", LOSSY)
def test_a_learners_numpy_settings_do_not_reach_the_codec(name):
    values = gaussian(20, 20) ** 21
    with np.errstate(all="raise"):
        assert send_delta(codec(name), KEY, info(values), values, np.zeros_like(values), None)


def test_eden_sends_up_to_100_values_as_they_are():
    assert [codec("EDEN").is_lossy_for(info(gaussian(n))) for n in (100, 101)] == [False, True]


@pytest.mark.parametrize(
    ("name", "parameters", "ratio", "error"),
    [
        ("KC", {}, 8.5, 0.241),
        ("STC", {"keep": 0.1}, 30.5, 0.959),
        ("SKC", {"keep": 0.1, "clusters": 6}, 26.8, 0.751),
        ("EDEN", {"bits": 4}, 7.6, 0.096),
    ],
)
def test_ratio_and_error_are_no_worse_than_openfls(name, parameters, ratio, error):
    values, chosen = gaussian(10**6), codec(name, **parameters)
    assert values.nbytes / len(chosen.compress(KEY, info(values), values).payload) >= ratio
    assert round(float(np.linalg.norm(through(chosen, values) - values) / np.linalg.norm(values)), 3) <= error


@pytest.mark.parametrize(
    ("content", "message"),
    [(bytes(10**7), "more values than"), (b"\xf3" * 2, "a level that it does not have")],
)
def test_indices_that_do_not_fit_are_refused(content, message):
    with pytest.raises(Damaged, match=message):
        symbols.unpack(np.frombuffer(zlib.compress(content), np.uint8), np.zeros(3), 10)


@pytest.mark.parametrize("name", LOSSY)
def test_a_released_payload_decodes_to_the_same_bits(name):
    """payloads.json is never made again: sites and aggregators of different releases have to agree."""
    case = json.loads(Path(__file__).with_name("payloads.json").read_text())[name]
    payload = np.frombuffer(bytes.fromhex(case["payload"]), np.uint8)
    envelope = Envelope(
        KEY.with_tag(LOSSY_COMPRESSED), TensorInfo("w", "float32", (14, 10)), name, len(payload)
    )
    assert zlib.crc32(codec(name).decompress(envelope)[1](payload).tobytes()) == case["crc32"]


def test_edens_levels_never_change():
    assert zlib.crc32(b"".join(normal_levels(bits).tobytes() for bits in range(1, 9))) == 1093766132
