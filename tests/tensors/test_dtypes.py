import numpy as np
import pytest

from fedkeel.tensors.dtypes import as_type, dtype_named, is_finite

BFLOAT16 = dtype_named("bfloat16")
EVERY_PATTERN = np.arange(2**16, dtype=np.uint16)


@pytest.mark.parametrize("nudge", [0, 2**-50, -(2**-50), 2**-24, -(2**-24), 2**-10])
def test_rounding_to_bfloat16_gives_the_librarys_bits_around_every_tie(nudge):
    ties = ((EVERY_PATTERN.astype(np.uint32) << 16) | 0x8000).view(np.float32)
    values = ties[np.isfinite(ties)].astype(np.float64) * (1 + nudge)
    values = np.append(values, [0, -0.0, 1e300, -1e300, 1e-300, np.inf])
    with np.errstate(over="ignore"):
        assert as_type(values, BFLOAT16).tobytes() == values.astype(BFLOAT16).tobytes()


@pytest.mark.parametrize("dtype", [BFLOAT16, np.dtype("<f2"), np.dtype(">f2")], ids=str)
def test_a_16_bit_float_is_finite_exactly_when_numpy_says_so(dtype):
    values = EVERY_PATTERN.view(dtype)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values)
    assert is_finite(values[finite])
    assert not any(is_finite(values[index : index + 1]) for index in np.flatnonzero(~finite))
