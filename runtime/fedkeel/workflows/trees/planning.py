"""Agrees on the columns that trees may split on, and cuts their bins."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedkeel.protocol.tasks import Kind
from fedkeel.rounds.phase import PhaseResult
from fedkeel.spec.schema import FederationSpec
from fedkeel.spec.statistics import Statistics
from fedkeel.spec.trees import Trees
from fedkeel.tables.figures import Survey
from fedkeel.tables.names import column_key
from fedkeel.tensors.dtypes import Array
from fedkeel.text import some
from fedkeel.trees.plan import Feature, Plan
from fedkeel.trees.xgboost_file import name_in_file
from fedkeel.workflows.inquiry import Inquiry, Panel, RunFails
from fedkeel.workflows.statistics import totals
from fedkeel.workflows.statistics.categories import categories_of, doubts_about_categories
from fedkeel.workflows.statistics.columns import Column, agree_on, doubts_about, names_in, quoted
from fedkeel.workflows.statistics.ranks import count_below, values_at

_SEARCHES = 3
"""How often the bins that ties have left unused are dealt out again, the first search included."""
_LEAST_PROBABILITY = 1e-6


@dataclass(frozen=True)
class Planned:
    """The plan, what the user should know about it, and how the sites' first answers ended."""

    plan: Plan
    warnings: list[str]
    survey: PhaseResult


def make_plan(panel: Panel, trees: Trees, statistics: Statistics) -> Inquiry[Planned]:
    answers = yield from panel.ask(Kind.SURVEY, {"ofTest": False})
    surveys = answers.figures_as(Survey)
    tests = yield from _survey_test_tables(panel)
    warnings = _about_tests(panel.setup.spec, tests)
    tables = surveys | {f"{site}'s test table": survey for site, survey in tests.items() if survey.has_table}

    target = column_key(trees.target)
    names = [name for name in statistics.columns or names_in(surveys) if column_key(name) != target]
    columns = agree_on([*names, trees.target], tables)
    warnings += doubts_about(columns, tables)
    _require_allowed(columns if statistics.columns else columns[-1:])
    if closed := [column.name for column in columns if column.closed_at]:
        warnings.append(f"The trees do not use {quoted(closed)}, which a site's site.yaml does not allow")
    *columns, target_column = [column for column in columns if not column.closed_at]

    categories = yield from categories_of(panel, columns, statistics.max_categories)
    keys = [column.key for column in columns if not column.is_text]
    moments = yield from totals.moments_of(panel, [*keys, target])
    if not moments[target].count:
        raise RunFails(
            "NoRows",
            f"No site has {statistics.min_count} rows with a value of {trees.target!r}; "
            "check the target, or lower spec.statistics.minCount",
        )
    cuts = yield from _cut(panel, {key: moments[key].ranked for key in keys}, trees.bins)
    for key in keys:
        if not cuts[key] and moments[key].std:
            # Blurring has hidden all values but one, as with a flag that is rare at each site.
            cuts[key] = [float(np.float32(moments[key].mean))]
    warnings += doubts_about_categories(columns, categories, "the trees do not use them")
    warnings += totals.doubts_about_ranks(columns, moments, "bins", tolerance=0.25)
    if rare := [column.name for column in columns if categories.get(column.key) == []]:
        warnings.append(f"The trees do not use {quoted(rare)}, where no category has minCount rows at a site")
    if not moments[target].std:
        warnings.append(f"Every row has the same value of {trees.target!r}, so the trees can learn nothing")

    columns = [column for column in columns if column.key in cuts or categories[column.key]]
    warnings += _about_names(columns)
    warnings += yield from totals.doubts_about_sites(panel, [*columns, target_column])
    features = [
        Feature(
            key=column.key,
            name=column.name,
            place=place,
            cuts=cuts.get(column.key, []),
            categories=categories.get(column.key),
        )
        for place, column in enumerate(columns)
    ]
    return Planned(_plan_for(trees, features, moments[target]), warnings, answers.result)


def _survey_test_tables(panel: Panel) -> Inquiry[dict[str, Survey]]:
    scorers = panel.setup.roles.scorers
    if not scorers:
        return {}
    answers = yield from panel.survey(scorers, {"ofTest": True})
    return answers.figures_as(Survey)


def _about_tests(spec: FederationSpec, tests: Mapping[str, Survey]) -> list[str]:
    without = [site for site, survey in tests.items() if not survey.has_table]
    if len(without) < len(tests):
        small = [site for site, survey in tests.items() if survey.has_table and survey.rows is None]
        causes = {"no test table": without, "fewer test rows than minCount": small}
        return [
            f"The scores leave out {some(sites)}, for having {why}" for why, sites in causes.items() if sites
        ]
    advice = "set config.testFile or config.testFraction, or give the learner a test_table()"
    if spec.evaluation.patience or spec.evaluation.best:
        raise RunFails("NoTestTable", f"spec.evaluation needs scores, and no site has a test table; {advice}")
    return [f"No site has a test table, so the trees are not scored; {advice}"]


def _require_allowed(columns: Sequence[Column]) -> None:
    for column in columns:
        if column.closed_at:
            raise RunFails(
                "ColumnNotAllowed",
                f"The trees need the column {column.name!r}, and the site.yaml of {some(column.closed_at)} "
                "does not allow it; have it added to columns there, or do without that column or site",
            )


def _about_names(columns: Sequence[Column]) -> list[str]:
    if not columns:
        raise RunFails(
            "NoColumns", "The trees have no column to split on, other than identifiers or the target"
        )
    in_file = Counter(name_in_file(column.name) for column in columns)
    if clashing := [column.name for column in columns if in_file[name_in_file(column.name)] > 1]:
        raise RunFails("ColumnsDiffer", f"XGBoost cannot tell the names {quoted(clashing)} apart; rename one")
    if changed := [column.name for column in columns if name_in_file(column.name) != column.name]:
        new_names = quoted(list(map(name_in_file, changed)))
        return [f"XGBoost refuses some characters in names, so its file calls {quoted(changed)} {new_names}"]
    return []


def _plan_for(trees: Trees, features: list[Feature], target: totals.Moments) -> Plan:
    base_score = target.mean or 0.0
    unit = 1.0
    if trees.objective == "Logistic":
        base_score = min(max(base_score, _LEAST_PROBABILITY), 1 - _LEAST_PROBABILITY)
    elif spread := (target.std or 0.0) + abs(base_score - float(np.float32(base_score))):
        unit = 2.0 ** math.ceil(math.log2(spread))
    return Plan(
        objective=trees.objective,
        base_score=float(np.float32(base_score)),
        unit=unit,
        features=sorted(features, key=lambda feature: feature.key),
    )


def _cut(panel: Panel, counts: Mapping[str, int], bins: int) -> Inquiry[dict[str, list[float]]]:
    """Return where to cut each column, so that its bins hold about equally many of its values.

    A value that many rows share is found at many ranks. The bins that this leaves unused go to the other
    rows. Without that, a rare 1 among zeros would never get a bin of its own.
    """
    found: dict[str, Array] = {key: np.empty(0) for key in counts}
    ranks = {key: np.arange(bins) * count // bins for key, count in counts.items() if count}
    for search in range(1, _SEARCHES + 1):
        if not ranks:
            break
        values = yield from values_at(panel, list(ranks), _as_rows(list(ranks.values())))
        for key, row in zip(ranks, values, strict=True):
            found[key] = np.union1d(found[key], row)
        unfilled = [key for key in ranks if len(found[key]) < bins]
        ranks = {}
        if unfilled and search < _SEARCHES:
            known = _as_rows([found[key] for key in unfilled])
            bounds = yield from count_below(
                panel, unfilled, np.stack([known, np.nextafter(known, np.inf)], -1)
            )
            for key, ties in zip(unfilled, bounds, strict=True):
                further = _ranks_outside(ties[: len(found[key])], counts[key], bins - len(found[key]))
                if len(further):
                    ranks[key] = further
    # The lowest value begins the first bin, and so is no cut.
    return {key: values[1:].tolist() for key, values in found.items()}


def _ranks_outside(ties: Array, count: int, wanted: int) -> Array:
    """Spread ranks evenly over the rows that are in none of these ranges, which ascend."""
    skipped = np.cumsum(ties[:, 1] - ties[:, 0])
    others = count - int(skipped[-1])
    if others <= 0:
        return np.empty(0, np.int64)
    among_others = np.unique(np.arange(wanted) * others // wanted)
    ties_passed = np.searchsorted(ties[:, 1] - skipped, among_others, side="right")
    ranks: Array = among_others + np.append(0, skipped)[ties_passed]
    return ranks


def _as_rows(rows: Sequence[Array]) -> Array:
    """Stack rows of different lengths, by repeating the last value of the shorter ones."""
    length = max(map(len, rows))
    return np.array([np.pad(row, (0, length - len(row)), mode="edge") for row in rows])
