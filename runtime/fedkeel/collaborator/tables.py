"""A site's tables, which it reads from its learner once, and then describes and grows trees on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fedkeel import notices
from fedkeel.api import Learner
from fedkeel.collaborator.local_privacy import PolicyRefusal
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.spec.trees import Trees
from fedkeel.tables.describer import Describer
from fedkeel.tables.figures import Survey, released
from fedkeel.tables.names import BadTable, column_key
from fedkeel.tables.survey import survey_of
from fedkeel.tables.table import Numbers, Table, Text, to_table
from fedkeel.tensors.dtypes import Array
from fedkeel.trees.objectives import labels_in
from fedkeel.trees.plan import Plan

if TYPE_CHECKING:
    from fedkeel.trees.rows import Rows


@dataclass(frozen=True)
class _Planned:
    """Rows, with the packed plan that they were made for."""

    plan: bytes
    rows: "Rows"


class SiteTables:
    """Holds only the columns that the run uses and the site allows."""

    def __init__(self, learner: Learner, settings: SiteSettings) -> None:
        # An external site may have agreed to the settings only because they use no table.
        if settings.statistics is None:
            raise PolicyRefusal("the federation's settings do not provide for questions about tables")
        self._learner = learner
        self._statistics = settings.statistics
        self._trees = settings.trees
        self._allowed = None
        if settings.allowed_columns is not None:
            self._allowed = set(map(column_key, settings.allowed_columns))
        self._chosen = set(map(column_key, self._statistics.columns or ()))
        if self._chosen and self._trees:
            self._chosen.add(column_key(self._trees.target))
        self._planned: dict[bool, _Planned] = {}

    def survey(self, *, of_test: bool) -> Survey:
        min_count = self._statistics.min_count
        table = self._test_table if of_test else self._table
        if table is None:
            return Survey(has_table=False, min_count=min_count)
        return Survey(
            rows=released(table.rows, min_count),
            min_count=min_count,
            allowed=None if self._allowed is None else sorted(self._allowed),
            columns=[survey_of(column, self._statistics.max_categories) for column in table.columns.values()],
        )

    @cached_property
    def describer(self) -> Describer:
        """Describes the table. For trees, that is the table as they see it."""
        table = self._for_trees(self._table, "table") if self._trees else self._table
        return Describer(table, self._statistics, self._allowed)

    @property
    def weight(self) -> int:
        """The table's number of rows, or 0 if that is withheld."""
        return released(self._table.rows, self._statistics.min_count) or 0

    @property
    def has_test_table(self) -> bool:
        return self._test_table is not None

    def rows(self, packed_plan: Array, *, of_test: bool) -> "Rows":
        """Return the rows that trees grow from, or are scored on."""
        # This imports numba, which only trees need.
        from fedkeel.trees.rows import Rows

        planned = self._planned.get(of_test)
        if planned is None or planned.plan != packed_plan.tobytes():
            if of_test and self._test_table:
                table = self._for_trees(self._test_table, "test table")
            else:
                table = self._for_trees(self._table, "table")
            labels = table.numbers(column_key(self._tree_settings.target)).values
            planned = _Planned(packed_plan.tobytes(), Rows(table, labels, Plan.unpack(packed_plan)))
            self._planned[of_test] = planned
        return planned.rows

    @property
    def _tree_settings(self) -> Trees:
        if self._trees is None:
            raise PolicyRefusal("the federation's settings do not provide for trees")
        return self._trees

    @cached_property
    def _table(self) -> Table:
        return to_table(self._learner.table(), "table()", self._is_wanted)

    @cached_property
    def _test_table(self) -> Table | None:
        source = self._learner.test_table() if self._trees else None
        return None if source is None else to_table(source, "test_table()", self._is_wanted)

    def _is_wanted(self, key: str) -> bool:
        is_chosen = not self._chosen or key in self._chosen
        return is_chosen and (self._allowed is None or key in self._allowed)

    def _for_trees(self, table: Table, what: str) -> Table:
        """Return the rows that have a target, with labels in its place, and other numbers in float32."""
        settings = self._tree_settings
        key = column_key(settings.target)
        target = table.column(key)
        labels = labels_in(target, settings)
        columns = {name: _in_float32(column) for name, column in table.columns.items()}
        table = Table(table.rows, columns | {key: Numbers(target.name, labels)})
        is_used = ~np.isnan(labels)
        if not is_used.all():
            notices.give(f"The rows of its {what} that have no {target.name!r} are left out")
        if is_used.sum() < self._statistics.min_count:
            is_used[:] = False
        elif settings.positive and not np.nansum(labels):
            notices.give(f"No row of its {what} has a value of spec.workflow.trees.positive")
        elif settings.positive and _has_several_values(target.take(labels == 0)):
            notices.give(
                f"Several values of {target.name!r} count as class 0; if one of them means that the outcome "
                "is unknown, list it in config.missing"
            )
        return table if is_used.all() else table.take(is_used)


def _has_several_values(column: Numbers | Text) -> bool:
    return len(np.unique(column.codes if isinstance(column, Text) else column.values)) > 1


def _in_float32(column: Numbers | Text) -> Numbers | Text:
    """Round numbers to float32, so that a row is on the same side of a split here and in XGBoost."""
    if isinstance(column, Text):
        return column
    with np.errstate(over="ignore"):
        values = column.values.astype(np.float32)
    if np.isinf(values).any():
        raise BadTable(
            f"the column {column.name!r} has values that are too large for XGBoost; scale it down, or "
            "if they mark missing values, list them in the site's config.missing"
        )
    return replace(column, values=values)
