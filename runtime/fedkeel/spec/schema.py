"""The Federation resource.

Each section has a module of its own, and `relations` has the rules that relate the sections to each other.
The fields' descriptions are what `kubectl explain` shows.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from fedkeel import limits
from fedkeel.spec import relations
from fedkeel.spec.aggregation import Aggregation
from fedkeel.spec.compression import Compression
from fedkeel.spec.evaluation import Evaluation
from fedkeel.spec.fields import (
    LABEL_PATTERN,
    MAX_NAME_CHARS,
    RUN_ID_PATTERN,
    SUBDOMAIN_PATTERN,
    ConsortiumName,
    FreeForm,
    Frozen,
    Section,
    cel,
)
from fedkeel.spec.learner import LearnerSpec
from fedkeel.spec.participation import Participation
from fedkeel.spec.parties import AggregatorSpec, Collaborator
from fedkeel.spec.privacy import Privacy
from fedkeel.spec.secure_aggregation import SAME_SECURE_AGGREGATION, SecureAggregation
from fedkeel.spec.statistics import Statistics
from fedkeel.spec.storage import InitialModel, StateStorage, Storage
from fedkeel.spec.tracking import Tracking
from fedkeel.spec.workflow import SAME_WORKFLOW, UNUSED_SETTINGS, WITH_ROUNDS, WorkflowSpec

GROUP = "fedkeel.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "Federation"
PLURAL = "federations"

_DEFAULT_CERTIFICATE_SECONDS = 86_400


class FederationSpec(Section):
    """What a federation does, with which sites, and where."""

    model_config = ConfigDict(json_schema_extra=cel(*relations.SPEC_RULES))

    rounds: int | None = Field(
        None,
        ge=1,
        le=limits.MAX_ROUNDS,
        description="How many rounds to train, or trees to grow. Raising it continues a run. "
        "Required for Train and BoostedTrees. For Custom, it is an optional limit on the questions.",
    )
    workflow: Annotated[WorkflowSpec, Frozen(rule=SAME_WORKFLOW)] = Field(
        WorkflowSpec(),
        description="What the run does. Default: it trains.",
        # The API server must fill in no default, because the first release's operator would refuse the field.
        json_schema_extra={"default": None},
    )
    statistics: Annotated[Statistics | None, Frozen()] = Field(
        None,
        description="How the sites' tables are described. With Train or Evaluate, that is done first, "
        "and every task gets the figures.",
    )
    run_id: str | None = Field(
        None,
        pattern=RUN_ID_PATTERN,
        max_length=MAX_NAME_CHARS,
        description="On a cluster, changing it starts a new run, and frozen fields may change in the same "
        "edit. The earlier run's results stay.",
    )
    seed: Annotated[int, Frozen()] = Field(
        0, ge=0, le=2**32 - 1, description="Reaches learners as site.seed, and determines every task.seed."
    )
    learner: LearnerSpec = Field(description="The code that trains at every site.")
    consortium: Annotated[ConsortiumName | None, Frozen(shapes_result=False)] = Field(
        None,
        description="A Consortium in this namespace. Its members are the external sites, with no invites.",
    )
    collaborators: list[Collaborator] = Field(
        [],
        min_length=1,
        max_length=limits.MAX_COLLABORATOR_ENTRIES,
        description="The sites. Nobody else can take part. Required without consortium. "
        "With consortium and no external entry, all its members take part too.",
        json_schema_extra={
            "default": None,
            "x-kubernetes-list-type": "map",
            "x-kubernetes-list-map-keys": ["name"],
            **cel(*relations.SITE_NAME_RULES),
        },
    )
    initial_model: Annotated[InitialModel | None, Frozen()] = Field(
        None, description="Where model 0's values come from. Default: the first site's initial_model()."
    )
    aggregation: Annotated[Aggregation, Frozen(rule=relations.SAME_AGGREGATION)] = Field(
        Aggregation(), description="How updates become the next model."
    )
    compression: Annotated[Compression, Frozen()] = Field(Compression(), description="How tensors travel.")
    participation: Participation = Field(
        Participation(), description="Who works in a round, and when it closes."
    )
    evaluation: Evaluation = Field(Evaluation(), description="How models are scored.")
    privacy: Annotated[Privacy | None, Frozen()] = Field(
        None, description="Differential privacy for whole sites, or for each record."
    )
    secure_aggregation: Annotated[SecureAggregation | None, Frozen(rule=SAME_SECURE_AGGREGATION)] = Field(
        None,
        description="Masks each site's update and sums, so that the aggregator can read only their total.",
    )
    tracking: Tracking | None = Field(
        None, description="Sends each round's metrics, the settings and the result files to MLflow."
    )
    storage: Storage = Field(Storage(), description="Where the results are. They outlive the Federation.")
    aggregator: AggregatorSpec = Field(AggregatorSpec(), description="The aggregator's pod.")
    suspend: bool = Field(
        False, description="Ends every pod. The run goes on from its last round when unset."
    )
    ttl_seconds_after_finished: int | None = Field(
        None,
        ge=0,
        le=2**31 - 1,
        description="When to delete a finished run's Jobs, pods and Service. The results stay.",
    )

    def for_storing(self) -> Self:
        """Return the spec without `tracking`, and without what may change inside its frozen fields.

        That is `abandonRound`, and the query of `initialModel.url`, which may be a token that gets renewed.
        A consortium's run also loses its address, which no two runs share, so that reports can group seeds.
        """
        changes: dict[str, Section | None] = {"tracking": None, "run_id": None}
        if self.secure_aggregation:
            changes["secure_aggregation"] = self.secure_aggregation.model_copy(update={"abandon_round": None})
        if self.consortium:
            changes["aggregator"] = self.aggregator.model_copy(update={"external_address": None})
        source = self.initial_model
        if source and source.url.startswith(("http://", "https://")):
            changes["initial_model"] = InitialModel(url=source.url.partition("?")[0])
        return self.model_copy(update=changes)

    @property
    def max_rounds(self) -> int:
        return self.rounds or limits.MAX_ROUNDS

    @property
    def planned_rounds(self) -> int | None:
        """How many rounds the run is expected to take, if that is known."""
        return self.rounds if self.workflow.type in WITH_ROUNDS else None

    @property
    def makes_statistics(self) -> bool:
        """Whether the run works out statistics.json."""
        if self.workflow.type in ("Train", "Evaluate"):
            return self.statistics is not None
        return self.workflow.type == "Statistics"

    @property
    def runs_code_in_aggregator(self) -> bool:
        """Whether the user has a custom workflow or a custom rule."""
        return bool(self.workflow.entrypoint or self.custom_rule)

    @property
    def custom_rule(self) -> str | None:
        """The entrypoint of the user's own rule, if the run uses one."""
        return self.aggregation.entrypoint if self.workflow.type == "Train" else None

    def describe_size(self) -> str:
        """Return words such as "sites: 4, rounds: 10"."""
        sites = str(self.site_count)
        if self.takes_all_members:
            sites = f"the members of {self.consortium}"
            if self.site_count:
                sites += f" and {self.site_count} more"
        if self.planned_rounds:
            return f"sites: {sites}, rounds: {self.planned_rounds}"
        return f"sites: {sites}, workflow: {self.workflow.type}"

    def unused_settings_warning(self) -> str | None:
        given = self.model_dump(by_alias=True, exclude_defaults=True)
        unused = []
        for path in UNUSED_SETTINGS.get(self.workflow.type, ()):
            section, _, name = path.rpartition(".")
            if name in (given.get(section, {}) if section else given):
                unused.append(f"spec.{path}")
        return f"The workflow {self.workflow.type} ignores {', '.join(unused)}" if unused else None

    @property
    def site_claim(self) -> StateStorage | None:
        """The claim that each site gets: the one in the manifest, or a default one if the run keeps state."""
        learner = self.learner
        keeps_state = (
            self.compression.keeps_site_state
            or self.evaluation.cross_site
            or learner.local_tensors
            or learner.optimizer_state == "ContinueLocal"
            or self.secure_aggregation
            or (self.privacy and self.privacy.mode != "Central")
        )
        if learner.state_storage is None and keeps_state:
            return StateStorage()
        return learner.state_storage

    @property
    def site_count(self) -> int:
        return sum(entry.replicas or 1 for entry in self.collaborators)

    @property
    def takes_all_members(self) -> bool:
        """Whether the operator has yet to add the consortium's members to `collaborators`."""
        return self.consortium is not None and not any(entry.external for entry in self.collaborators)

    @property
    def certificate_seconds(self) -> int | None:
        """The life of the certificates that the aggregator issues. With None it needs no key of the CA."""
        if self.aggregator.certificate_seconds:
            return self.aggregator.certificate_seconds
        if any(entry.external for entry in self.collaborators):
            return _DEFAULT_CERTIFICATE_SECONDS
        return None

    @property
    def central_privacy(self) -> Privacy | None:
        return self.privacy if self.privacy and self.privacy.mode == "Central" else None

    @property
    def local_privacy(self) -> Privacy | None:
        return self.privacy if self.privacy and self.privacy.mode == "Local" else None

    @property
    def record_privacy(self) -> Privacy | None:
        return self.privacy if self.privacy and self.privacy.mode == "Record" else None

    @model_validator(mode="before")
    @classmethod
    def _freeze_buffers_under_privacy(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("privacy") is None:
            return data
        aggregation = {} if data.get("aggregation") is None else data["aggregation"]
        if not isinstance(aggregation, dict) or aggregation.get("buffers") is not None:
            return data
        return data | {"aggregation": aggregation | {"buffers": "Frozen"}}

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        relations.check_spec(self)
        return self

    @field_validator("collaborators")
    @classmethod
    def _name_each_site_once(cls, entries: list[Collaborator]) -> list[Collaborator]:
        relations.check_site_names(entries)
        return entries


class Metadata(Section):
    """The parts of a Kubernetes object's metadata that fedkeel reads."""

    model_config = ConfigDict(extra="ignore")

    name: str = Field(pattern=SUBDOMAIN_PATTERN, max_length=MAX_NAME_CHARS)
    namespace: str = Field("", pattern=f"^$|{LABEL_PATTERN}", max_length=MAX_NAME_CHARS)
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    uid: str = ""
    generation: int = 0


class Federation(Section):
    """One model, trained across sites whose data stays where it is."""

    api_version: Literal["fedkeel.io/v1alpha1"]
    kind: Literal["Federation"]
    metadata: Metadata
    spec: FederationSpec
    status: FreeForm = Field({}, exclude=True)

    def to_json(self) -> str:
        """The manifest that an aggregator is given. Defaults are left out, so an older image can read it."""
        only_for_the_operator: dict[str, Any] = {
            **dict.fromkeys(("storage", "suspend", "ttl_seconds_after_finished"), True),
            "learner": {"job_labels"},
            "aggregator": {"job_labels"},
            "collaborators": {"__all__": {"job_labels"}},
        }
        # An aggregator needs `runId` only to name its MLflow run.
        if not self.spec.tracking:
            only_for_the_operator["run_id"] = True
        left_out: dict[str, Any] = {"metadata": {"labels", "annotations"}, "spec": only_for_the_operator}
        return self.model_dump_json(by_alias=True, exclude_defaults=True, exclude=left_out)
