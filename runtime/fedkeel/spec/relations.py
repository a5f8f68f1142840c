"""The rules that relate the sections of a Federation's spec to each other, in CEL and in Python."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from fedkeel import limits
from fedkeel.spec.aggregation import Aggregation
from fedkeel.spec.fields import IS_NEW_RUN, unchanged
from fedkeel.spec.membership import MEMBERSHIP_RULES, check_membership
from fedkeel.spec.participation import HEAD_COUNT_RULES, check_head_count
from fedkeel.spec.parties import PODS_NEED_A_COMMAND, PODS_RULE, SITES_ARE_OPEN, Collaborator
from fedkeel.spec.privacy import PRIVACY_RULES, check_privacy
from fedkeel.spec.secure_aggregation import SECURE_AGGREGATION_RULES, check_secure_aggregation
from fedkeel.spec.storage import STORAGE_RULES
from fedkeel.spec.workflow import WITH_ROUNDS, workflow_type

if TYPE_CHECKING:
    from fedkeel.spec.schema import FederationSpec

_TOO_MANY_SITES = f"a federation has at most {limits.MAX_SITES} sites"
_NO_MATRIX = (
    f"crossSite needs a site that evaluates, and at most {limits.MAX_CROSS_SITES} sites; or remove it"
)
_NO_ROUNDS = "rounds is required for training; say how many rounds to train"
_NO_EVALUATOR = "workflow Evaluate needs a site that evaluates; give Evaluate to one"
_PRIVATE_TRAINING = "privacy is accounted for the workflow Train alone; remove privacy"
_PRIVATE_STATISTICS = "statistics have no noise, so epsilon would not hold; remove statistics or privacy"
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
    def buffers(spec: str) -> str:
        default = f"(has({spec}.privacy) ? 'Frozen' : 'Combine')"
        return f"(has({spec}.aggregation.buffers) ? {spec}.aggregation.buffers : {default})"

    others = (f"aggregation.{f.alias}" for name, f in Aggregation.model_fields.items() if name != "buffers")
    return " && ".join([*map(unchanged, others), f"{buffers('self')} == {buffers('oldSelf')}"])


SAME_AGGREGATION = _same_aggregation()
"""The CEL rule that freezes `aggregation`. Spelling out the default of `buffers` is no change."""


def _workflow_rules() -> Iterator[tuple[str, str]]:
    """The CEL form of `_check_workflow`."""
    yield f"has(self.rounds) || !({workflow_type()} in {list(WITH_ROUNDS)})", _NO_ROUNDS
    yield "!has(self.privacy) || !has(self.statistics)", _PRIVATE_STATISTICS
    yield f"!has(self.privacy) || {workflow_type()} == 'Train'", _PRIVATE_TRAINING


def _site_count_rules() -> Iterator[tuple[str, str]]:
    """The CEL form of `_check_site_count`."""
    evaluates = f"{workflow_type()} == 'Evaluate'"
    is_scored = "self.collaborators.exists(c, 'Evaluate' in c.tasks)"
    sites = "self.collaborators.map(c, has(c.replicas) ? c.replicas : 1).sum()"
    yield f"!({evaluates}) || {is_scored}", _NO_EVALUATOR
    for rule, message in HEAD_COUNT_RULES:
        yield f"{evaluates} || ({rule})", message
    yield f"!self.evaluation.crossSite || ({is_scored} && {sites} <= {limits.MAX_CROSS_SITES})", _NO_MATRIX


SPEC_RULES = [
    *MEMBERSHIP_RULES,
    *_workflow_rules(),
    *((f"{SITES_ARE_OPEN} || {rule}", message) for rule, message in _site_count_rules()),
    *PRIVACY_RULES,
    *SECURE_AGGREGATION_RULES,
    *STORAGE_RULES,
    PODS_RULE,
    (
        f"{IS_NEW_RUN} || has(oldSelf.learner.stateStorage) || !has(self.learner.stateStorage)"
        f" || !({_HAS_SITE_CLAIMS})",
        "the sites have claims already, which adding stateStorage would not change; resize those",
    ),
]
SITE_NAME_RULES = [
    (f"self.map(c, has(c.replicas) ? c.replicas : 1).sum() <= {limits.MAX_SITES}", _TOO_MANY_SITES),
    (
        # A list of one binds a name, which keeps the inner loop within CEL's cost budget.
        "self.all(b, has(b.replicas) || !b.name.matches('-(0|[1-9][0-9]{0,4})$')"
        " || [b.name.substring(0, b.name.lastIndexOf('-'))].all(stem, self.all(a, a.name != stem"
        " || !has(a.replicas) || int(b.name.substring(size(stem) + 1)) >= a.replicas)))",
        _NAME_CLASH,
    ),
]


def check_spec(spec: "FederationSpec") -> None:
    """The Python form of SPEC_RULES, apart from those that compare with an earlier spec."""
    check_membership(spec)
    _check_workflow(spec)
    check_privacy(spec)
    check_secure_aggregation(spec)
    if not spec.learner.command and any(entry.pods for entry in spec.collaborators):
        raise ValueError(PODS_NEED_A_COMMAND)
    if not spec.takes_all_members:
        _check_site_count(spec)


def check_site_names(entries: Sequence[Collaborator]) -> None:
    """The Python form of SITE_NAME_RULES."""
    if sum(entry.replicas or 1 for entry in entries) > limits.MAX_SITES:
        raise ValueError(_TOO_MANY_SITES)
    entry_names = [entry.name for entry in entries]
    site_names = [name for entry in entries for name in entry.site_names()]
    for names in (entry_names, site_names):
        name, uses = Counter(names).most_common(1)[0]
        if uses > 1:
            raise ValueError(f"{name!r}: {_NAME_CLASH}")


def _check_workflow(spec: "FederationSpec") -> None:
    if spec.workflow.type in WITH_ROUNDS and spec.rounds is None:
        raise ValueError(_NO_ROUNDS)
    if spec.privacy and spec.workflow.type != "Train":
        raise ValueError(_PRIVATE_TRAINING)
    if spec.privacy and spec.statistics:
        raise ValueError(_PRIVATE_STATISTICS)


def _check_site_count(spec: "FederationSpec") -> None:
    rule = spec.aggregation
    evaluation = spec.evaluation
    is_scored = any("Evaluate" in entry.tasks for entry in spec.collaborators)
    if spec.workflow.type != "Evaluate":
        check_head_count(
            [(entry.replicas or 1, entry.tasks) for entry in spec.collaborators],
            spec.participation,
            max(rule.updates_to_compare, (rule.selected or 0) + (rule.byzantine or 0)),
            needs_scorer=evaluation.patience is not None,
            needs_both=evaluation.locally_tuned,
        )
    elif not is_scored:
        raise ValueError(_NO_EVALUATOR)
    if evaluation.cross_site and not (is_scored and spec.site_count <= limits.MAX_CROSS_SITES):
        raise ValueError(_NO_MATRIX)
