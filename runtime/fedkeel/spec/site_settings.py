"""The parts of a spec by which a site works. The aggregator sends them when the site joins."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from fedkeel.spec.compression import Compression
from fedkeel.spec.evaluation import BestRule
from fedkeel.spec.fields import Section
from fedkeel.spec.learner import OptimizerState
from fedkeel.spec.privacy import Privacy
from fedkeel.spec.schema import FederationSpec
from fedkeel.spec.secure_aggregation import SecureAggregation
from fedkeel.spec.site_file import RequiredPrivacy
from fedkeel.spec.statistics import Statistics
from fedkeel.spec.trees import Trees
from fedkeel.spec.workflow import ASK_QUESTIONS


class MaskingSettings(SecureAggregation):
    """What a site is told of secure aggregation."""

    clip_norm: float | None = None
    """Under Central privacy the sites clip their own updates, because the aggregator cannot."""


class SiteSettings(Section):
    """The settings that the aggregator sends to every site.

    A field that has its default is not sent, so a site that does not know it can still take part.
    """

    compression: Compression = Compression()
    optimizer_state: OptimizerState = "Reset"
    local_tensors: list[str] = []
    locally_tuned: bool = False
    cross_site: bool = False
    best: BestRule | None = None
    privacy: Privacy | None = None
    """The privacy settings, which a site gets only under Local privacy."""
    record_privacy: Privacy | None = None
    """The same under Record privacy. It has its own field so that a site that is too old for it is told."""
    own_budget: RequiredPrivacy | None = None
    """The limit that replaces that of `record_privacy`. It comes from the site's own site.yaml."""
    questions: bool = False
    """Whether the site is asked a custom workflow's questions, and answers them with sums."""
    statistics: Statistics | None = None
    """The limits within which the site describes its table. With None, it describes nothing."""
    trees: Trees | None = None
    allowed_columns: list[str] | None = None
    """The only columns that may be used. It comes from the site's own site.yaml."""
    secure_aggregation: MaskingSettings | None = None

    @classmethod
    def of(cls, spec: FederationSpec) -> "SiteSettings":
        settings = cls._of_the_workflow(spec)
        if spec.secure_aggregation is None:
            return settings
        clip_norm = spec.central_privacy.clip_norm if spec.central_privacy else None
        masking = MaskingSettings.model_construct(**dict(spec.secure_aggregation), clip_norm=clip_norm)
        return settings.model_copy(update={"secure_aggregation": masking})

    @classmethod
    def _of_the_workflow(cls, spec: FederationSpec) -> "SiteSettings":
        if spec.workflow.type in ASK_QUESTIONS:
            return cls.model_construct(questions=True)
        match spec.workflow.type:
            case "Statistics" | "BoostedTrees":
                statistics = spec.statistics or Statistics()
                return cls.model_construct(statistics=statistics, trees=spec.workflow.trees)
            case "Evaluate":
                local_tensors = spec.learner.local_tensors
                return cls.model_construct(local_tensors=local_tensors, statistics=spec.statistics)
        evaluation = spec.evaluation
        return cls.model_construct(
            compression=spec.compression if spec.compression.is_lossy else Compression(),
            optimizer_state=spec.learner.optimizer_state,
            local_tensors=spec.learner.local_tensors,
            locally_tuned=evaluation.locally_tuned,
            cross_site=evaluation.cross_site,
            best=evaluation.best if evaluation.cross_site else None,
            privacy=spec.local_privacy,
            record_privacy=spec.record_privacy,
            statistics=spec.statistics,
        )

    @classmethod
    def known_features(cls) -> list[str]:
        return [str(field.alias) for field in cls.model_fields.values()]

    def needed_features(self) -> list[str]:
        """Return the fields in use. A site has to know them all, because it would ignore an unknown one."""
        return list(self.model_dump(by_alias=True, exclude_defaults=True))

    def is_local(self, tensor_name: str) -> bool:
        return any(fnmatchcase(tensor_name, pattern) for pattern in self.local_tensors)

    def patterns_that_miss(self, tensor_names: Collection[str]) -> list[str]:
        return [p for p in self.local_tensors if not any(fnmatchcase(name, p) for name in tensor_names)]
