"""The Federation resource, and the rules that relate its sections to each other.

Each section has a module of its own. The fields' descriptions are what `kubectl explain` shows.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from fedkeel import limits
from fedkeel.spec.aggregation import Aggregation
from fedkeel.spec.compression import Compression
from fedkeel.spec.evaluation import Evaluation
from fedkeel.spec.fields import (
    IS_NEW_RUN,
    LABEL_PATTERN,
    MAX_NAME_CHARS,
    RUN_ID_PATTERN,
    SUBDOMAIN_PATTERN,
    FreeForm,
    Frozen,
    Section,
    cel,
    unchanged,
)
from fedkeel.spec.learner import LearnerSpec
from fedkeel.spec.participation import HEAD_COUNT_RULES, Participation, check_head_count
from fedkeel.spec.parties import PODS_NEED_A_COMMAND, PODS_RULE, AggregatorSpec, Collaborator
from fedkeel.spec.privacy import PRIVACY_RULES, Privacy, check_privacy
from fedkeel.spec.secure_aggregation import (
    SAME_SECURE_AGGREGATION,
    SECURE_AGGREGATION_RULES,
    SecureAggregation,
    check_secure_aggregation,
)
from fedkeel.spec.statistics import Statistics
from fedkeel.spec.storage import STORAGE_RULES, InitialModel, StateStorage, Storage
from fedkeel.spec.tracking import Tracking
from fedkeel.spec.workflow import SAME_WORKFLOW, UNUSED_SETTINGS, WITH_ROUNDS, WorkflowSpec, workflow_type

GROUP = "fedkeel.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "Federation"
PLURAL = "federations"

_TOO_MANY_SITES = f"a federation has at most {limits.MAX_SITES} sites"
_NO_MATRIX = (
    f"crossSite needs a site that evaluates, and at most {limits.MAX_CROSS_SITES} sites; or remove it"
)
_NO_ROUNDS = "rounds is required for training; say how many rounds to train"
_NO_EVALUATOR = "workflow Evaluate needs a site that evaluates; give Evaluate to one"
_PRIVATE_TRAINING = "privacy is accounted for the workflow Train alone; remove privacy"
_PRIVATE_STATISTICS = "statistics have no noise, so epsilon would not hold; remove statistics or privacy"
_DEFAULT_CERTIFICATE_SECONDS = 86_400
_NAME_CLASH = "two sites have the same name (replicas are named NAME-0, NAME-1, ...): rename one"
_HAS_SITE_CLAIMS = (
    "self.evaluation.crossSite || size(self.learner.localTensors) > 0"
    " || self.learner.optimizerState == 'ContinueLocal' || has(self.secureAggregation)"
    " || (has(self.privacy) && self.privacy.mode != 'Central')"
    " || (self.compression.upload.codec != 'Lossless' && (has(self.compression.errorFeedback)"
    " ? self.compression.errorFeedback : self.compression.upload.codec != 'EDEN'))"
)
"""The CEL form of the condition under which `site_claim` gives the sites claims by itself."""


def _same_aggregation() -> str:
    """The CEL rule that freezes `aggregation`. Spelling out the default of `buffers` is no change."""

    def buffers(spec: str) -> str:
        default = f"(has({spec}.privacy) ? 'Frozen' : 'Combine')"
        return f"(has({spec}.aggregation.buffers) ? {spec}.aggregation.buffers : {default})"

    others = (f"aggregation.{f.alias}" for name, f in Aggregation.model_fields.items() if name != "buffers")
    return " && ".join([*map(unchanged, others), f"{buffers('self')} == {buffers('oldSelf')}"])


def _workflow_rules() -> Iterator[tuple[str, str]]:
    """The CEL form of `_fit_the_workflow` and `_have_sites_enough`."""
    trains = f"{workflow_type()} == 'Train'"
    evaluates = f"{workflow_type()} == 'Evaluate'"
    yield f"has(self.rounds) || !({workflow_type()} in {list(WITH_ROUNDS)})", _NO_ROUNDS
    yield "!has(self.privacy) || !has(self.statistics)", _PRIVATE_STATISTICS
    yield f"!has(self.privacy) || {trains}", _PRIVATE_TRAINING
    yield f"!({evaluates}) || self.collaborators.exists(c, 'Evaluate' in c.tasks)", _NO_EVALUATOR
    for rule, message in HEAD_COUNT_RULES:
        yield f"{evaluates} || ({rule})", message


class FederationSpec(Section):
    """What a federation does, with which sites, and where."""

    model_config = ConfigDict(
        json_schema_extra=cel(
            *_workflow_rules(),
            *PRIVACY_RULES,
            *SECURE_AGGREGATION_RULES,
            *STORAGE_RULES,
            PODS_RULE,
            (
                "!self.evaluation.crossSite || (self.collaborators.exists(c, 'Evaluate' in c.tasks)"
                f" && self.collaborators.map(c, has(c.replicas) ? c.replicas : 1).sum()"
                f" <= {limits.MAX_CROSS_SITES})",
                _NO_MATRIX,
            ),
            (
                f"{IS_NEW_RUN} || has(oldSelf.learner.stateStorage) || !has(self.learner.stateStorage)"
                f" || !({_HAS_SITE_CLAIMS})",
                "the sites have claims already, which adding stateStorage would not change; resize those",
            ),
        )
    )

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
    collaborators: list[Collaborator] = Field(
        min_length=1,
        max_length=limits.MAX_COLLABORATOR_ENTRIES,
        description="The sites. Nobody else can take part.",
        json_schema_extra={
            "x-kubernetes-list-type": "map",
            "x-kubernetes-list-map-keys": ["name"],
            **cel(
                (
                    f"self.map(c, has(c.replicas) ? c.replicas : 1).sum() <= {limits.MAX_SITES}",
                    _TOO_MANY_SITES,
                ),
                (
                    # A list of one binds a name, which keeps the inner loop within CEL's cost budget.
                    "self.all(b, has(b.replicas) || !b.name.matches('-(0|[1-9][0-9]{0,4})$')"
                    " || [b.name.substring(0, b.name.lastIndexOf('-'))].all(stem, self.all(a, a.name != stem"
                    " || !has(a.replicas) || int(b.name.substring(size(stem) + 1)) >= a.replicas)))",
                    _NAME_CLASH,
                ),
            ),
        },
    )
    initial_model: Annotated[InitialModel | None, Frozen()] = Field(
        None, description="Where model 0's values come from. Default: the first site's initial_model()."
    )
    aggregation: Annotated[Aggregation, Frozen(rule=_same_aggregation())] = Field(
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
        """
        changes: dict[str, Section | None] = {"tracking": None, "run_id": None}
        if self.secure_aggregation:
            changes["secure_aggregation"] = self.secure_aggregation.model_copy(update={"abandon_round": None})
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
        if self.planned_rounds:
            return f"sites: {self.site_count}, rounds: {self.planned_rounds}"
        return f"sites: {self.site_count}, workflow: {self.workflow.type}"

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
    def _fit_the_workflow(self) -> Self:
        if self.workflow.type in WITH_ROUNDS and self.rounds is None:
            raise ValueError(_NO_ROUNDS)
        if self.privacy and self.workflow.type != "Train":
            raise ValueError(_PRIVATE_TRAINING)
        if self.privacy and self.statistics:
            raise ValueError(_PRIVATE_STATISTICS)
        return self

    @model_validator(mode="after")
    def _keep_epsilon_true(self) -> Self:
        check_privacy(self)
        return self

    @model_validator(mode="after")
    def _fit_secure_aggregation(self) -> Self:
        check_secure_aggregation(self)
        return self

    @model_validator(mode="after")
    def _give_pods_a_command(self) -> Self:
        if not self.learner.command and any(entry.pods for entry in self.collaborators):
            raise ValueError(PODS_NEED_A_COMMAND)
        return self

    @model_validator(mode="after")
    def _have_sites_enough(self) -> Self:
        rule = self.aggregation
        evaluation = self.evaluation
        is_scored = any("Evaluate" in entry.tasks for entry in self.collaborators)
        if self.workflow.type != "Evaluate":
            check_head_count(
                [(entry.replicas or 1, entry.tasks) for entry in self.collaborators],
                self.participation,
                max(rule.updates_to_compare, (rule.selected or 0) + (rule.byzantine or 0)),
                needs_scorer=evaluation.patience is not None,
                needs_both=evaluation.locally_tuned,
            )
        elif not is_scored:
            raise ValueError(_NO_EVALUATOR)
        if evaluation.cross_site and not (is_scored and self.site_count <= limits.MAX_CROSS_SITES):
            raise ValueError(_NO_MATRIX)
        return self

    @field_validator("collaborators")
    @classmethod
    def _name_each_site_once(cls, entries: list[Collaborator]) -> list[Collaborator]:
        if sum(entry.replicas or 1 for entry in entries) > limits.MAX_SITES:
            raise ValueError(_TOO_MANY_SITES)
        entry_names = [entry.name for entry in entries]
        site_names = [name for entry in entries for name in entry.site_names()]
        for names in (entry_names, site_names):
            name, uses = Counter(names).most_common(1)[0]
            if uses > 1:
                raise ValueError(f"{name!r}: {_NAME_CLASH}")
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
