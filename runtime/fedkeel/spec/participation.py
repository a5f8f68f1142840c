"""The part of the schema that says who works in a round, and when it closes."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from fedkeel import limits
from fedkeel.spec.fields import LABEL_PATTERN, MAX_NAME_CHARS, Section, cel

TaskName = Literal["Train", "Evaluate"]

_SLACK = 1e-9
"""This is added before rounding down, because 0.29 * 100 in floats is a little less than 29."""
_MAX_FRACTIONS = 1.01
_TOO_MUCH = "the groups' fractions add up to more than 1; lower them"


def _each_once(tasks: list[TaskName]) -> list[TaskName]:
    if len(set(tasks)) < len(tasks):
        raise ValueError("a task is listed twice; remove one")
    return tasks


Tasks = Annotated[
    list[TaskName],
    Field(min_length=1, max_length=2, json_schema_extra={"x-kubernetes-list-type": "set"}),
    AfterValidator(_each_once),
]


def share(fraction: float, count: int) -> int:
    """The number of sites that make up this fraction of `count`: rounded down, but at least one."""
    return max(1, int(fraction * count + _SLACK))


def share_rounded_up(fraction: float, count: int) -> int:
    return math.ceil(fraction * count - _SLACK)


class Group(Section):
    """A share of the sites that has tasks of its own in a round."""

    name: str = Field(pattern=LABEL_PATTERN, max_length=MAX_NAME_CHARS, description="Tells the groups apart.")
    fraction: float = Field(gt=0, le=1, description="Its share of the sites: rounded down, but at least one.")
    tasks: Tasks = Field(description="What its sites do in that round.")


class Participation(Section):
    """Which sites work in a round, and when it closes."""

    model_config = ConfigDict(
        json_schema_extra=cel(
            (f"size(self.groups) == 0 || self.groups.map(g, g.fraction).sum() <= {_MAX_FRACTIONS}", _TOO_MUCH)
        )
    )

    sample_fraction: float = Field(
        1.0, gt=0, le=1, description="The share of the sites that may train which is sampled for each round."
    )
    min_results: int = Field(1, ge=1, le=limits.MAX_SITES, description="No round closes with fewer updates.")
    close_at_fraction: float = Field(
        1.0, gt=0, le=1, description="A round closes once this share of its results is in."
    )
    deadline_seconds: float | None = Field(
        None,
        gt=0,
        le=limits.MAX_DEADLINE_SECONDS,
        description="A round closes this long after its first task went out. Default: it waits.",
    )
    groups: list[Group] = Field(
        [],
        max_length=limits.MAX_GROUPS,
        description="Dealt anew each round from the sites that have both tasks. The rest keep both.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]},
    )

    @property
    def may_close_early(self) -> bool:
        return self.deadline_seconds is not None or self.close_at_fraction < 1

    @property
    def totals_need_every_site(self) -> bool:
        """Whether a question needs every site. It does unless the manifest allows incomplete totals."""
        return self.min_results == 1 and not self.may_close_early

    def answers_needed(self, asked: int) -> int:
        return asked if self.totals_need_every_site else self.min_results

    @model_validator(mode="after")
    def _keep_the_groups_apart(self) -> Self:
        if len({group.name for group in self.groups}) < len(self.groups):
            raise ValueError("two groups have the same name; rename one")
        if sum(group.fraction for group in self.groups) > _MAX_FRACTIONS:
            raise ValueError(_TOO_MUCH)
        return self


_FEW_TO_DEAL = "the groups need more sites than have both tasks; add sites, or remove a group"
_NO_TRAINER = "no site would train; give Train to a site or to a group"
_FEW_RESULTS = "minResults is more than the sites that train in a round; lower it, or let more sites train"
_NO_SCORER = "patience needs a site that evaluates in each round; give Evaluate to one, or remove it"
_NOBODY_BOTH = "locallyTuned needs a site that both trains and evaluates; give one both tasks, or remove it"
_KRUM = (
    "Krum needs at least 2*byzantine + 3 sites, and selected + byzantine, to train in each round; "
    "add sites, or lower those"
)


def check_head_count(
    entries: Sequence[tuple[int, Sequence[TaskName]]],
    participation: Participation,
    krum_needs: int,
    *,
    needs_scorer: bool,
    needs_both: bool,
) -> None:
    """Refuse a spec in which no round could close. `entries` holds each entry's sites and tasks."""
    with_both = sum(count for count, tasks in entries if len(tasks) == 2)
    sizes = [(share(group.fraction, with_both), group.tasks) for group in participation.groups]
    if sum(size for size, _ in sizes) > with_both:
        raise ValueError(f"participation.groups: {_FEW_TO_DEAL}")

    def left_with(*wanted: TaskName) -> int:
        """How many sites have all of these tasks once the groups have been assigned."""
        taken = sum(size for size, tasks in sizes if not set(wanted) <= set(tasks))
        return sum(count for count, tasks in entries if set(wanted) <= set(tasks)) - taken

    able = left_with("Train")
    if not able:
        raise ValueError(_NO_TRAINER)
    if needs_scorer and not left_with("Evaluate"):
        raise ValueError(_NO_SCORER)
    if needs_both and not left_with("Train", "Evaluate"):
        raise ValueError(_NOBODY_BOTH)
    sampled = share(participation.sample_fraction, able)
    for needed, message in ((participation.min_results, _FEW_RESULTS), (krum_needs, _KRUM)):
        if sampled < needed:
            raise ValueError(f"{message} (needed: {needed}; training in each round: {sampled})")


def _head_count_rules() -> list[tuple[str, str]]:
    """The CEL form of `check_head_count`. CEL has no variables, so `[value].all(name, ...)` binds a name."""

    def sites(condition: str) -> str:
        return f"self.collaborators.map(c, {condition} ? (has(c.replicas) ? c.replicas : 1) : 0).sum()"

    def part(fraction: str, count: str) -> str:
        return f"[1, int({fraction} * double({count}) + {_SLACK:.9f})].max()"

    with_both = sites("size(c.tasks) == 2")
    groups = "self.participation.groups"

    def left_with(test: str, condition: str) -> str:
        """`test` is asked of the tasks of each entry and group. `condition` gets the number of sites as n."""
        taken = f"{groups}.map(c, {test} ? 0 : {part('c.fraction', 'd')}).sum()"
        return f"[{with_both}].all(d, [{sites(test)} - {taken}].all(n, {condition}))"

    def with_able(condition: str) -> str:
        return left_with("'Train' in c.tasks", condition)

    sampled = part("self.participation.sampleFraction", "n")
    krum = "k >= 2 * a.byzantine + 3 && (!has(a.selected) || k >= a.selected + a.byzantine)"
    return [
        (f"[{with_both}].all(d, {groups}.map(g, {part('g.fraction', 'd')}).sum() <= d)", _FEW_TO_DEAL),
        (with_able("n != 0"), _NO_TRAINER),
        ("!has(self.evaluation.patience) || " + left_with("'Evaluate' in c.tasks", "n != 0"), _NO_SCORER),
        ("!self.evaluation.locallyTuned || " + left_with("size(c.tasks) == 2", "n != 0"), _NOBODY_BOTH),
        (with_able(f"{sampled} >= self.participation.minResults"), _FEW_RESULTS),
        (
            "!has(self.aggregation.byzantine) || "
            + with_able(f"[{sampled}].all(k, [self.aggregation].all(a, {krum}))"),
            _KRUM,
        ),
    ]


HEAD_COUNT_RULES = _head_count_rules()
