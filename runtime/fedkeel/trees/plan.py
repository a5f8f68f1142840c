"""What the sites and the aggregator agree on before the first tree: the columns, and their bins."""

import math
import zlib
from typing import Self

import numpy as np

from fedkeel.spec.trees import Objective
from fedkeel.status.history import Record
from fedkeel.tables.table import Table
from fedkeel.tensors.dtypes import Array

MISSING_SLOT = 0
"""A column's first slot is for missing values. Its bins or categories follow."""

SCALE = 2.0**30
"""Gradients travel as whole multiples of 1 / SCALE, so their totals do not depend on the order of adding.

A gradient is 1 or less on average, so the totals of 2**32 rows fit in int64.
"""


class Feature(Record):
    """A column that trees may split on."""

    key: str
    name: str
    place: int
    """Its place among the columns of the model's file."""
    cuts: list[float] = []
    """For numbers: the lowest value of each bin but the first."""
    categories: list[str] | None = None

    @property
    def slot_count(self) -> int:
        return 1 + (len(self.cuts) + 1 if self.categories is None else len(self.categories))

    def slots_of(self, table: Table) -> Array:
        """Return each row's slot. A category that the run does not know counts as missing."""
        if self.categories is None:
            values = table.numbers(self.key).values
            return np.where(np.isnan(values), MISSING_SLOT, 1 + np.searchsorted(self.cuts, values, "right"))
        column = table.text(self.key)
        known = {name: 1 + place for place, name in enumerate(self.categories)}
        # The code of a missing value is -1, which picks the last entry.
        slot_of_code = np.array(
            [*(known.get(name, MISSING_SLOT) for name in column.categories), MISSING_SLOT]
        )
        slots: Array = slot_of_code[column.codes]
        return slots


class Plan(Record):
    """The fixed part of a forest."""

    objective: Objective
    base_score: float
    """What a forest with no trees predicts."""
    unit: float
    """The size of a typical gradient. It is a power of two, by which gradients are divided."""
    features: list[Feature]
    """Sorted by key, so that the order of a file's columns cannot decide between equal splits."""

    @property
    def base_margin(self) -> float:
        if self.objective == "Logistic":
            return math.log(self.base_score / (1 - self.base_score))
        return self.base_score

    def starts(self) -> Array:
        """Return where each feature's slots begin in a histogram, and then the histogram's length."""
        return np.cumsum([0, *(feature.slot_count for feature in self.features)])

    def pack(self) -> Array:
        return np.frombuffer(zlib.compress(self.to_json().encode()), np.uint8)

    @classmethod
    def unpack(cls, packed: Array) -> Self:
        return cls.model_validate_json(zlib.decompress(packed.tobytes()))
