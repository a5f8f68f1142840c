"""What a learner's `table()` may return, and how a site blurs its values."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedkeel.tables.blurring import Blurred
from fedkeel.tables.names import BadTable
from fedkeel.tables.table import to_table

DAY = 86_400


def column_of(values):
    return to_table({"x": values}, "table()", lambda key: True).columns["x"]


@pytest.mark.parametrize(
    "values",
    [
        [DAY, None, 0],
        (float(DAY), np.nan, False),
        [Decimal(DAY), pd.NA, 0],
        np.array([DAY, np.nan, 0], np.float32),
        np.ma.array([DAY, 9, 0], mask=[0, 1, 0]),
        pd.Series([DAY, None, 0], dtype="Int64", index=[7, 3, 5]),
        pd.Series(pd.to_datetime(["1970-01-02", None, "1970-01-01"])),
        pd.Series(pd.to_datetime(["1970-01-02 01:00+01:00", None, "1970-01-01 01:00+01:00"])),
        pd.Series(pd.to_timedelta([1, None, 0], unit="D")),
        np.array(["1970-01-02", "NaT", "1970-01-01"], "datetime64[D]"),
        [datetime.date(1970, 1, 2), None, datetime.datetime(1970, 1, 1)],
    ],
)
def test_numbers_and_times_in_any_form(values):
    np.testing.assert_array_equal(column_of(values).values, [DAY, np.nan, 0])


@pytest.mark.parametrize(
    "values",
    [
        ["1", None, "2", "1"],
        ["1", np.nan, 2.0, 1],
        np.ma.array(["1", "x", "2", "1"], mask=[0, 1, 0, 0]),
        pd.Series(["1", None, "2", "1"], dtype="string"),
        pd.Series([1.0, None, 2.0, 1.0], dtype="category"),
    ],
)
def test_text_in_any_form(values):
    assert column_of(values).counts() == {"1": 2, "2": 1}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (np.zeros((3, 2)), "returned a ndarray with no columns"),
        ({"a": [1], "b": [1, 2]}, "different lengths, such as 'a' and 'b'"),
        ({"a": np.zeros((2, 2))}, "'a' is not one value for each row"),
        ({"a": [[1], [2]]}, "'a' holds lists"),
        ({"a": [1], "A ": [1]}, "'a' and 'A ' count as the same"),
        ({" ": [1]}, "name has 0 characters"),
        ({str(number): [1] for number in range(2001)}, "2,001 columns, and the limit is 2,000"),
    ],
)
def test_what_is_no_table_is_refused(source, words):
    with pytest.raises(BadTable, match=words):
        to_table(source, "table()", lambda key: True)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(0, 80), st.integers(1, 12))
def test_blurring_hides_the_extremes_and_moves_no_row_further_than_it_says(count, min_count):
    blurred = Blurred.of(np.random.default_rng(0).permutation(count).astype(float), min_count)
    assert blurred.count == (count if count >= max(min_count, 3) else 0)
    assert not {0, count - 1} & set(blurred.values)
    assert (np.diff(blurred.starts) >= min_count).all()
    ranks = np.arange(blurred.count)
    assert np.abs(blurred.at_ranks(ranks) - ranks).max(initial=0) == blurred.rank_error
