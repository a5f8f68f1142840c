"""The table of rules. CONTRIBUTING.md shows how to add one."""

from collections.abc import Callable

from fedkeel.aggregation.custom import CustomRule
from fedkeel.aggregation.geometric_median import GeometricMedian
from fedkeel.aggregation.krum import Krum
from fedkeel.aggregation.masked import MaskedMean, MaskedSum
from fedkeel.aggregation.private_mean import PrivateMean
from fedkeel.aggregation.reducer import Context, Reducer
from fedkeel.aggregation.sum import Sum
from fedkeel.aggregation.trimmed_mean import Median, TrimmedMean
from fedkeel.aggregation.weighted_mean import WeightedMean

RULES: dict[str, Callable[[Context], Reducer]] = {
    # A manifest names these in `aggregation.method`.
    "WeightedMean": WeightedMean,
    "Median": Median,
    "TrimmedMean": TrimmedMean,
    "Krum": Krum,
    "GeometricMedian": GeometricMedian,
    "Custom": CustomRule,
    # Workflows choose these themselves.
    "PrivateMean": PrivateMean,
    "Sum": Sum,
    "MaskedMean": MaskedMean,
    "MaskedSum": MaskedSum,
}
