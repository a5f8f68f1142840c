"""A proposal is an offer together with the site's own side of it: the learner, the data and their limits."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fedkeel.collaborator.policy import settings_digest
from fedkeel.consortium.offers import Offer, Terms, digest_of
from fedkeel.protocol.tasks import Kind
from fedkeel.spec.privacy import Privacy
from fedkeel.spec.site_file import RequiredMasking, RequiredPrivacy, SiteFile
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.standing.file import DataSet, OfferedLearner, Rule
from fedkeel.standing.site import Site, study_of
from fedkeel.status.history import Record
from fedkeel.transport.messages import Welcome

_CODE_CHARS = 32
_OF_TABLES = {Kind.SURVEY, Kind.DESCRIBE}
_KINDS: dict[str, dict[str, set[Kind]]] = {
    "Train": {
        "always": {Kind.INITIALIZE, Kind.SAVE},
        "Train": {Kind.TRAIN},
        "Evaluate": {Kind.EVALUATE},
    },
    "Evaluate": {"always": {Kind.INITIALIZE}, "Evaluate": {Kind.EVALUATE}},
    "Statistics": {},
    "BoostedTrees": {"Train": {Kind.GROW}, "Evaluate": {Kind.EVALUATE}},
    "Custom": {"Train": {Kind.ANSWER}},
}
"""By workflow, the kinds of task that every site is given, and those that go with each of its tasks."""
_SETTINGS = {
    "Train": {
        *("compression", "optimizerState", "localTensors", "locallyTuned", "crossSite", "best"),
        *("privacy", "recordPrivacy", "statistics"),
    },
    "Evaluate": {"localTensors", "statistics"},
    "Statistics": {"statistics"},
    "BoostedTrees": {"statistics", "trees"},
    "Custom": {"questions"},
}
"""By workflow, the settings that a run can have, beside secureAggregation."""
_ONE_AT_MOST = {"privacy", "recordPrivacy", "statistics"}
_CROSS_SITE_KINDS = {"Train": Kind.SUBMIT, "Evaluate": Kind.CROSS}


class Unfit(Exception):
    """The site cannot take part in a run. The coordinator is told the message, so it names no local file."""


class Subject(Record):
    """Exactly what an approval is for."""

    terms: Terms
    learner: dict[str, Any]
    data: dict[str, Any]
    """The data set's entry without its limit on epsilon, which the site's own people may change freely."""
    participation: Any = None
    """Only under secure aggregation, where two sums over different sites would give one of them away."""
    given_up: str | None = None
    """The run and round that a site with pinned peers is asked to give up."""

    @property
    def code(self) -> str:
        """What a person passes to `approve`, to show which proposal they have read."""
        return digest_of(self.model_dump(mode="json", exclude_defaults=True))[:_CODE_CHARS]

    def changes_since(self, approved: "Subject") -> list[str]:
        """Return the parts that differ from an approved subject in a way that needs a new approval."""
        before = approved.terms
        now = self.terms
        # Without masks, a site that leaves changes nothing of what the others reveal.
        may_shrink = "secureAggregation" not in now.settings
        others_hold = now.others == before.others or (may_shrink and set(now.others) <= set(before.others))
        holds = {
            "the learner": now.learner == before.learner,
            "the workflow": now.workflow == before.workflow,
            "the tasks": now.tasks == before.tasks,
            "the other sites": others_hold,
            "the seed": now.seed == before.seed,
            "the config": _is_same(now.config, before.config),
            "the settings": _is_same(now.settings, before.settings),
            "the aggregator's settings": _is_same(now.at_the_aggregator, before.at_the_aggregator),
            "the learner's entry in site.yaml": _is_same(self.learner, approved.learner),
            "the data set's entry in site.yaml": _is_same(self.data, approved.data),
            "the participation": _is_same(self.participation, approved.participation),
            "the round to give up": self.given_up in (None, approved.given_up),
        }
        return [part for part, is_held in holds.items() if not is_held]


@dataclass(frozen=True)
class Proposal:
    """One offer, for a learner that the site has."""

    site: Site
    offer: Offer
    learner: OfferedLearner
    data: DataSet
    settings: SiteSettings

    @classmethod
    def of(cls, site: Site, offer: Offer) -> "Proposal":
        terms = offer.terms
        learner = site.file.learner(terms.learner)
        if learner is None:
            offered = ", ".join(learner.name for learner in site.file.learners)
            raise Unfit(f"this site has no learner named {terms.learner}; it offers {offered}")
        too_old = Unfit("this site's fedkeel is too old for the run's settings; upgrade it")
        if terms.workflow not in _KINDS or not set(terms.tasks) <= {"Train", "Evaluate"}:
            raise too_old
        try:
            settings = SiteSettings.model_validate_json(json.dumps(terms.settings))
        except ValueError:
            raise too_old from None
        # No manifest leads to such settings, and the listing would not say what they let out.
        given = set(settings.needed_features()) - {"secureAggregation"}
        if not given <= _SETTINGS[terms.workflow] or len(given & _ONE_AT_MOST) > 1:
            raise Unfit(
                f"the workflow {terms.workflow} cannot have these settings: {', '.join(sorted(given))}"
            )
        return cls(site, offer, learner, site.file.data_of(learner), settings)

    @cached_property
    def subject(self) -> Subject:
        offer = self.offer
        gives_up = self.data.pins_peers and offer.abandon_round
        return Subject(
            terms=offer.terms,
            learner=self.learner.model_dump(mode="json", by_alias=True, exclude_defaults=True),
            data=self.data.model_dump(
                mode="json", by_alias=True, exclude_defaults=True, exclude={"privacy": {"max_epsilon"}}
            ),
            participation=offer.course.get("participation") if self.settings.secure_aggregation else None,
            given_up=f"{offer.run}/{offer.abandon_round}" if gives_up else None,
        )

    @cached_property
    def folder(self) -> Path:
        return self.site.run_folder(self.offer)

    @property
    def privacy(self) -> Privacy | None:
        """The run's privacy, if it is of a kind that the site provides itself."""
        return self.settings.privacy or self.settings.record_privacy

    @property
    def workflows(self) -> set[str]:
        """The workflows that the site has to allow. Training and scoring may begin with statistics."""
        workflow = self.offer.terms.workflow
        if self.settings.statistics and workflow != "BoostedTrees":
            return {workflow, "Statistics"}
        return {workflow}

    @property
    def own_config(self) -> dict[str, Any]:
        return self.data.config | self.learner.config

    @property
    def welcome(self) -> Welcome:
        """What the aggregator has to say when the site joins."""
        return Welcome(0, 1, self.offer.terms.seed, self.offer.terms.config, self.settings)

    @cached_property
    def kinds(self) -> frozenset[Kind]:
        """The only kinds of task that the site does in this run."""
        terms = self.offer.terms
        kinds = {Kind.CONFIGURE, Kind.KEEP}
        for role in ("always", *terms.tasks):
            kinds |= _KINDS[terms.workflow].get(role, set())
        if self.settings.cross_site:
            kinds |= {_CROSS_SITE_KINDS[task] for task in terms.tasks}
        if self.settings.statistics:
            kinds |= _OF_TABLES
        if self.settings.secure_aggregation:
            kinds.add(Kind.MASK)
        return frozenset(kinds)

    @cached_property
    def site_file(self) -> SiteFile:
        """The site.yaml with which `fedkeel join` would do just this run."""
        data = self.data
        return SiteFile.model_construct(
            name=self.site.file.name,
            entrypoint=self.learner.entrypoint,
            command=self.learner.command,
            config=self.own_config,
            settings_digest=settings_digest(self.welcome),
            metrics=self.learner.metrics,
            columns=data.columns,
            min_count=data.min_count,
            allow_gradient_histograms=data.allow_gradient_histograms,
            privacy=self._required_privacy(),
            secure_aggregation=self._required_masking(),
        )

    def fits(self, rule: Rule) -> bool:
        terms = self.offer.terms
        own_name = self.site.file.name
        conditions = (
            rule.learner == terms.learner,
            rule.workflows is None or self.workflows <= set(rule.workflows),
            not rule.secure_aggregation or self.settings.secure_aggregation is not None,
            rule.privacy != "Local" or self.settings.privacy is not None,
            rule.privacy != "Record" or self.settings.record_privacy is not None,
            rule.members is None or set(rule.members) - {own_name} == set(terms.others),
        )
        return all(conditions)

    def _required_privacy(self) -> RequiredPrivacy | None:
        required = self.data.privacy
        if required is None or self.workflows <= set(self.data.without_privacy):
            return None
        # This limit is for the one run, so it is the run's own. The data set's account has the site's.
        if self.privacy and self.privacy.max_epsilon:
            limit = {"max_epsilon": self.privacy.max_epsilon, "delta": self.privacy.delta}
            return required.model_copy(update=limit)
        return required

    def _required_masking(self) -> RequiredMasking | None:
        pins = self.data.secure_aggregation
        if pins is None:
            return None
        if not pins.peers:
            return RequiredMasking()
        round = self.offer.abandon_round
        return RequiredMasking.model_construct(
            **dict(pins), study=study_of(self.offer), abandon_round=[round] if round else []
        )


def _is_same(one: object, other: object) -> bool:
    """Compare as JSON, in which 1, 1.0 and true all differ."""
    return digest_of(one) == digest_of(other)
