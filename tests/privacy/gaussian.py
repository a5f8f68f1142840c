import math

import numpy as np


def assert_standard_normal(values):
    """The noise cannot be seeded, so true noise fails each bound less than once in a billion runs."""
    count = len(values)
    assert np.count_nonzero(values) > count - 5
    assert abs(values.mean()) < 6.5 / math.sqrt(count)
    assert abs(values.std() - 1) < 6.5 / math.sqrt(2 * count)
    cumulative = 0.5 + 0.5 * np.vectorize(math.erf)(np.sort(values) / math.sqrt(2))
    assert np.abs(cumulative - np.arange(count) / count).max() < 3.4 / math.sqrt(count)


def assert_unrelated(one, other):
    assert abs(np.corrcoef(one, other)[0, 1]) < 6.5 / math.sqrt(len(one))
