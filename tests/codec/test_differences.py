import tracemalloc

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from fedkeel.codec.differences import WIDTHS, pack, unpack
from fedkeel.codec.pipeline import Damaged
from fedkeel.tensors.dtypes import as_bytes, dtype_named


def array(content):
    return np.frombuffer(content, np.uint8)


@given(st.binary(min_size=16, max_size=400), st.sampled_from(WIDTHS))
def test_any_bytes_come_back_exactly(content, width):
    nbytes = len(content) // 16 * 8
    new, base = array(content[:nbytes]), array(content[-nbytes:])
    assert unpack(array(pack(new, base, width)), base, width).tobytes() == new.tobytes()


def test_the_format_is_planes_of_zigzagged_differences():
    base = as_bytes(np.uint16([5, 5, 0, 0]))
    new = as_bytes(np.uint16([6, 4, 0xFFFF, 0x100]))
    assert list(zstandard.decompress(pack(new, base, 2))) == [2, 1, 1, 0, 0, 0, 0, 2]


@pytest.mark.parametrize(("dtype", "ratio"), [("float32", 1.6), ("bfloat16", 4)])
def test_a_small_step_packs_well(dtype, ratio):
    random = np.random.default_rng(0)
    before = random.normal(0, 0.05, 2**18)
    after = before + random.normal(0, 1e-4, 2**18)
    base, new = (as_bytes(values.astype(dtype_named(dtype))) for values in (before, after))
    assert len(new) / len(pack(new, base, dtype_named(dtype).itemsize)) > ratio


def _lying_frame():
    """It announces 256 bytes, and holds 65,000."""
    frame = bytearray(zstandard.compress(bytes(65_000)))
    frame[5:7] = bytes(2)
    assert zstandard.frame_content_size(bytes(frame)) == 256
    return bytes(frame)


@pytest.mark.parametrize(
    "frame",
    [
        zstandard.compress(bytes(2**26)),
        zstandard.ZstdCompressor(write_content_size=False).compress(bytes(2**26)),
        _lying_frame(),
        zstandard.compress(bytes(256)) + zstandard.compress(bytes(2**26)),
        zstandard.compress(bytes(256))[:-1],
        b"not zstd",
    ],
    ids=["too large", "no size", "false size", "two frames", "truncated", "garbage"],
)
def test_a_hostile_frame_is_refused_before_it_unfolds(frame):
    tracemalloc.start()
    try:
        with pytest.raises(Damaged):
            unpack(array(frame), np.zeros(256, np.uint8), 4)
        assert tracemalloc.get_traced_memory()[1] < 50_000
    finally:
        tracemalloc.stop()
