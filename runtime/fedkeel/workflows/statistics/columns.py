"""Finds the columns that the sites share, and says what to change where their tables disagree."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fedkeel import limits
from fedkeel.tables.figures import ColumnSurvey, Survey
from fedkeel.tables.names import column_key
from fedkeel.text import some
from fedkeel.workflows.inquiry import RunFails

_PROBLEMS_NAMED = 3
_FIX_OF_SLIP = {
    "marks": "list the marks for missing values in config.missing",
    "decimal comma": "check config.decimal and config.thousands",
    "dates": "check config.dateFormat and config.missing",
}


@dataclass(frozen=True)
class Column:
    """A column of the whole federation."""

    key: str
    name: str
    is_text: bool
    has_identifiers: bool
    """Whether it is text that may identify people, so that no site is asked for its categories."""
    closed_at: list[str]
    """The sites whose site.yaml does not allow it."""


def names_in(surveys: Mapping[str, Survey]) -> list[str]:
    """Return the names of all columns, in the order and the spelling that most sites have."""
    orders = Counter(tuple(_by_key(survey)) for survey in surveys.values())
    spellings: dict[str, Counter[str]] = {
        key: Counter() for order, _ in orders.most_common() for key in order
    }
    for survey in surveys.values():
        for key, column in _by_key(survey).items():
            spellings[key][column.name] += 1
    if len(spellings) > limits.MAX_COLUMNS:
        raise RunFails(
            "ColumnsDiffer",
            f"The sites have {len(spellings):,} different columns, and the limit is {limits.MAX_COLUMNS:,}; "
            "choose some in spec.statistics.columns",
        )
    # Of two spellings that are as common, this takes the one in lower case.
    return [max(sorted(uses, reverse=True), key=uses.__getitem__) for uses in spellings.values()]


def agree_on(names: Sequence[str], surveys: Mapping[str, Survey]) -> list[Column]:
    """Return these columns, or fail the run. The keys of `surveys` are what messages call the tables."""
    tables = {site: _by_key(survey) for site, survey in surveys.items()}
    columns = []
    problems: dict[str, list[str]] = {}
    for key, name in {column_key(name): name for name in names}.items():
        found = {site: table[key] for site, table in tables.items() if key in table}
        closed_at = [site for site, survey in surveys.items() if not _allows(survey, key)]
        absent_at = [site for site in surveys if site not in found and site not in closed_at]
        if problem := _problem_with(found, absent_at):
            problems.setdefault(problem, []).append(name)
        varieties = {column.variety for column in found.values() if column.type == "text"}
        has_identifiers = "many" in varieties or varieties == {"unique"}
        columns.append(Column(key, name, bool(varieties), has_identifiers, closed_at))
    if problems:
        sentences = [f"{_the_columns(names)} {problem}" for problem, names in problems.items()]
        others = " Further columns differ too" if len(sentences) > _PROBLEMS_NAMED else ""
        raise RunFails("ColumnsDiffer", f"{'. '.join(sentences[:_PROBLEMS_NAMED])}.{others}".rstrip("."))
    return columns


def doubts_about(columns: Sequence[Column], surveys: Mapping[str, Survey]) -> Iterator[str]:
    """Yield a sentence for whatever in these columns was probably not meant."""
    names = {column.key: column.name for column in columns}
    slips: dict[str, dict[str, list[str]]] = {}
    for site, survey in surveys.items():
        for key, column in _by_key(survey).items():
            if column.slip and key in names:
                slips.setdefault(column.slip, {}).setdefault(names[key], []).append(site)
    for slip, sites_by_name in sorted(slips.items()):
        sites = some(sorted({site for sites in sites_by_name.values() for site in sites}))
        subject = _the_columns(list(sites_by_name))
        if slip == "infinities":
            yield f"{subject} partly infinite at {sites}, and those values count as missing"
        else:
            yield f"{subject} taken as text, but holds numbers or dates at {sites}; {_FIX_OF_SLIP[slip]}"


def quoted(names: Sequence[str]) -> str:
    return some([f"{name!r:.60}" for name in names])


def _problem_with(found: Mapping[str, ColumnSurvey], absent_at: Sequence[str]) -> str | None:
    if absent_at and not found:
        return "at no site; check the spelling in spec.statistics.columns and spec.workflow.trees.target"
    if absent_at:
        return (
            f"absent at {some(absent_at)}, but not at {some(list(found))}; if the name differs, use that "
            "site's config.rename, or else list only the columns to use in spec.statistics.columns"
        )
    text_at = [site for site, column in found.items() if column.type == "text"]
    numbers_at = [site for site, column in found.items() if column.type == "numbers"]
    if not (text_at and numbers_at):
        return None
    likely = [fix for slip, fix in _FIX_OF_SLIP.items() if any(found[site].slip == slip for site in text_at)]
    return (
        f"text at {some(text_at)}, but numbers at {some(numbers_at)}; for the first, "
        f"{' and '.join(likely) or _FIX_OF_SLIP['marks']}, or if text is right, use config.textColumns"
    )


def _the_columns(names: Sequence[str]) -> str:
    return f"The column {quoted(names)} is" if len(names) == 1 else f"The columns {quoted(names)} are"


def _by_key(survey: Survey) -> dict[str, ColumnSurvey]:
    return {column_key(column.name): column for column in survey.columns}


def _allows(survey: Survey, key: str) -> bool:
    return survey.allowed is None or key in survey.allowed
