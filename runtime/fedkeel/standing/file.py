"""The schema of a member's site.yaml: its data, the learners that it offers, and its rules."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedkeel import limits
from fedkeel.consortium.offers import SiteName as Name
from fedkeel.spec.fields import DIGEST_PATTERN, CommandWords, Entrypoint, FreeForm, Section
from fedkeel.spec.learner import ONE_KIND_OF_CODE
from fedkeel.spec.loader import ManifestError, load, validated
from fedkeel.spec.site_file import Peers, RequiredPrivacy, require_well_formed_peers
from fedkeel.spec.statistics import ColumnName

Workflow = Literal["Train", "Evaluate", "Statistics", "BoostedTrees", "Custom"]
_MAX_ENTRIES = 256


class DataSet(Section):
    """Some data of the site's, and the limits on what may leave of it, whichever learner reads it."""

    name: Name
    config: FreeForm = {}
    """It tells a learner where the data is, and how to read it."""
    privacy: RequiredPrivacy | None = None
    """Its limit is for all runs together."""
    without_privacy: list[Literal["Evaluate", "Statistics", "BoostedTrees", "Custom"]] = []
    """The workflows that may run in spite of `privacy`. They have no noise, so no epsilon covers them."""
    secure_aggregation: Peers | None = None
    columns: list[ColumnName] | None = Field(None, max_length=limits.MAX_COLUMNS)
    min_count: int | None = Field(None, ge=1, le=limits.MAX_MIN_COUNT)
    allow_gradient_histograms: bool = False

    @property
    def pins_peers(self) -> bool:
        return bool(self.secure_aggregation and self.secure_aggregation.peers)

    @model_validator(mode="after")
    def _have_privacy_to_go_without(self) -> Self:
        if self.without_privacy and not self.privacy:
            raise ValueError("withoutPrivacy makes exceptions to privacy; add privacy, or remove it")
        return self


class OfferedLearner(Section):
    """A learner that a run may ask for by name."""

    name: Name
    entrypoint: Entrypoint | None = None
    command: CommandWords | None = None
    data: Name
    code_hash: Annotated[str, Field(pattern=DIGEST_PATTERN)] | None = None
    config: FreeForm = {}
    settable: list[str] = Field([], max_length=_MAX_ENTRIES)
    """The keys of the learner's config that a run may set."""
    metrics: list[str] | None = Field(None, max_length=limits.MAX_METRICS)

    @model_validator(mode="after")
    def _have_one_kind_of_code(self) -> Self:
        if (self.entrypoint is None) == (self.command is None):
            raise ValueError(ONE_KIND_OF_CODE)
        return self


class Rule(Section):
    """Approves every run that has all of the properties that are given."""

    learner: Name
    workflows: list[Workflow] | None = Field(None, min_length=1)
    secure_aggregation: Literal[True] | None = None
    privacy: Literal["Local", "Record"] | None = None
    """Central is no choice, because a site cannot check that the aggregator adds noise."""
    members: list[Name] | None = Field(None, min_length=1, max_length=limits.MAX_SITES)
    """The run has exactly these sites. The list may include the site itself."""


class AuditLogLimits(Section):
    """When the audit log begins a new file, and how many full ones it keeps."""

    max_megabytes: float = Field(100, gt=0, allow_inf_nan=False)
    keep_files: int | None = Field(None, ge=1)
    """None keeps them all."""


class MemberFile(Section):
    """The contents of a member's site.yaml."""

    name: Name
    data: list[DataSet] = Field(min_length=1, max_length=_MAX_ENTRIES)
    learners: list[OfferedLearner] = Field(min_length=1, max_length=_MAX_ENTRIES)
    approve: list[Rule] = Field([], max_length=_MAX_ENTRIES)
    max_runs: int = Field(2, ge=1, le=_MAX_ENTRIES)
    state_dir: str = Field("state", min_length=1)
    signing_key: str | None = Field(None, min_length=1)
    """The file of the key by which peers know the site. None is a file in the state folder."""
    proxy: str | None = Field(None, repr=False)
    audit_log: AuditLogLimits = AuditLogLimits()

    def learner(self, name: str) -> OfferedLearner | None:
        return next((learner for learner in self.learners if learner.name == name), None)

    def data_of(self, learner: OfferedLearner) -> DataSet:
        return next(data for data in self.data if data.name == learner.data)

    @model_validator(mode="after")
    def _refer_to_what_is_listed(self) -> Self:
        data_names = _names_of("data", self.data)
        learner_names = _names_of("learners", self.learners)
        for place, learner in enumerate(self.learners):
            _require_listed(f"learners[{place}].data", learner.data, "data", data_names)
        for place, rule in enumerate(self.approve):
            _require_listed(f"approve[{place}].learner", rule.learner, "learners", learner_names)
        return self

    @model_validator(mode="after")
    def _give_each_key_one_source(self) -> Self:
        for place, learner in enumerate(self.learners):
            of_the_data = self.data_of(learner).config.keys()
            if twice := sorted(of_the_data & learner.config.keys()):
                raise ValueError(
                    f"learners[{place}].config: the data set {learner.data} sets {twice[0]!r} too; keep one"
                )
            if fixed := sorted((of_the_data | learner.config.keys()) & set(learner.settable)):
                raise ValueError(
                    f"learners[{place}].settable: this file sets {fixed[0]!r} itself, so no run can; "
                    "remove it here or from config"
                )
        return self

    @model_validator(mode="after")
    def _have_peers_enough(self) -> Self:
        for data in self.data:
            if data.secure_aggregation:
                data.secure_aggregation.require_peers_enough(self.name)
        return self


def load_member_file(path: Path, warn: Callable[[str], None] = lambda _: None) -> MemberFile:
    return load(path, _parse, warn)


def _parse(documents: list[Any]) -> MemberFile:
    found = [document for document in documents if document is not None]
    if len(found) != 1 or not isinstance(found[0], dict):
        raise ManifestError("it has to hold one mapping, with at least name, data and learners")
    [fields] = found
    if "learners" not in fields and fields.keys() & {"entrypoint", "command"}:
        raise ManifestError(
            "it has one learner at the top, as for `fedkeel join`; a consortium's member lists "
            "its data sets under data, and its learners under learners"
        )
    # A blank field usually takes its default, but in these lists that would silently lift a limit.
    for section in ("data", "learners", "approve"):
        for path in _blank_fields(section, fields.get(section) or []):
            raise ManifestError(f"{path}: it is blank; fill it in, or remove the line")
    for data in fields["data"] if isinstance(fields.get("data"), list) else ():
        if isinstance(data, dict) and isinstance(data.get("secureAggregation"), dict):
            require_well_formed_peers(data["secureAggregation"])
    # The usual message for a wrong type would quote the value, which may hold a password.
    if not isinstance(fields.get("proxy"), str | None):
        raise ManifestError("proxy: expected text, such as http://USER:PASSWORD@HOST:PORT")
    return validated(MemberFile, fields)


def _blank_fields(path: str, value: object) -> Iterator[str]:
    if value is None:
        yield path
    elif isinstance(value, list):
        for place, item in enumerate(value):
            yield from _blank_fields(f"{path}[{place}]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            # A learner's config is free-form, and null has a meaning there.
            if key != "config":
                yield from _blank_fields(f"{path}.{key}", item)


def _names_of(section: str, entries: Sequence[DataSet | OfferedLearner]) -> list[str]:
    names = [entry.name for entry in entries]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"{section}: two entries are named {name}; rename one")
    return names


def _require_listed(path: str, name: str, section: str, names: list[str]) -> None:
    if name not in names:
        raise ValueError(f"{path}: {section} has no entry named {name}; use one of {', '.join(names)}")
