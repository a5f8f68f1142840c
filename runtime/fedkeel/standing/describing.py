"""Describes an offer in words that a security officer can judge.

What leaves the site is derived from the same kinds of task and the same settings that the run's process
enforces. Every text from the coordinator is shown as JSON, so that it cannot pose as a line of ours.
"""

import json
import math
import shlex
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fedkeel.collaborator.policy import ExternalSitePolicy
from fedkeel.consortium.messages import Verdict
from fedkeel.protocol.tasks import Kind
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.standing.budgets import account_for, spent_epsilon
from fedkeel.standing.choices import read_choice
from fedkeel.standing.judging import Case
from fedkeel.standing.proposals import Proposal
from fedkeel.standing.run import Tally
from fedkeel.standing.site import STUDY_CHARS, Site

_WIDTH = 110
_PURPOSES = {
    "Train": "It trains a model.",
    "Evaluate": "It scores a model, and trains nothing.",
    "Statistics": "It describes the sites' tables.",
    "BoostedTrees": "It grows boosted trees from the sites' tables.",
    "Custom": "It puts the coordinator's own questions to the learner.",
}
_OF_TRAINING = {"compression", "optimizer_state", "locally_tuned", "cross_site"}
_OF_THE_SITE = {"own_budget", "allowed_columns"}


def describe(case: Case) -> str:
    offer = case.offer
    sections: dict[str, Iterable[str]] = {}
    if proposal := case.proposal:
        # These settings have the site's own limits in them, as those of the run's process will.
        settings = ExternalSitePolicy(proposal.site_file, proposal.folder).adapt(proposal.welcome).settings
        sections = {
            "The run": _the_run(proposal),
            "What will leave this site": _what_leaves(proposal, settings),
            "Privacy": _privacy(proposal, settings),
            "Settings that this site holds the aggregator to": _enforced_settings(proposal),
            "The coordinator's word, which this site cannot check": _at_the_aggregator(proposal),
            "What may change without a new approval": _course(proposal),
        }
    lines = [f"{offer.federation}: {_headline(case)}"]
    if case.reason:
        lines.append(_wrapped(f"Reason: {case.reason}", 2))
    for title, items in sections.items():
        if body := [_wrapped(item, 4) for item in items]:
            lines += [f"  {title}", *body]
    return "\n".join(lines)


def describe_earlier(site: Site, federation: str) -> str:
    """Say what has become of a run that is not offered now."""
    facts = []
    folders = site.state_dir.glob(f"runs/{federation}-{'?' * STUDY_CHARS}")
    if folder := max(folders, key=lambda folder: folder.stat().st_mtime, default=None):
        if ending := Tally.read(folder).ending:
            facts.append(f"It has {ending}.")
        facts.append(f"Its files are in {folder}")
    choice = read_choice(site, federation)
    if choice and choice.verdict is Verdict.APPROVED:
        facts.append(
            f"It stays approved by {choice.by}, so it can be extended or repeated until you decline it."
        )
    elif choice:
        facts.append(f"It stays declined by {choice.by}.")
    return "\n".join([f"{federation}: no longer offered", *(_wrapped(fact, 2) for fact in facts)])


def _headline(case: Case) -> str:
    if case.verdict is Verdict.PENDING:
        return "waits for your decision"
    headline = f"{case.verdict.lower()} by {case.by}"
    if case.verdict is not Verdict.APPROVED or not case.proposal:
        return headline
    tally = Tally.read(case.proposal.folder)
    if tally.reports:
        headline += f"; this site has reached round {tally.round}"
    if not case.offer.is_active:
        headline += "; the run is on hold at the coordinator's"
    return headline


def _the_run(proposal: Proposal) -> Iterator[str]:
    terms = proposal.offer.terms
    learner = proposal.learner
    yield _PURPOSES[terms.workflow]
    yield f"Learner: {learner.name}, which is {learner.entrypoint or shlex.join(learner.command or ())}"
    pinned = "pinned by codeHash" if learner.code_hash else "not pinned"
    yield f"Its code: {proposal.site.code_hash(learner) or 'not found'} ({pinned})"
    yield f"Data: {proposal.data.name}, with {_shown(proposal.own_config)}"
    yield f"Other sites: {', '.join(terms.others) or 'none'}"
    if proposal.subject.given_up:
        yield (
            f"The coordinator gives up round {proposal.offer.abandon_round}, because a site is said to be "
            "gone for good. If that site's upload had already left, this exposes its update. Ask it first."
        )


def _what_leaves(proposal: Proposal, settings: SiteSettings) -> Iterator[str]:
    kinds = proposal.kinds
    reader = _who_reads(proposal, settings)
    if Kind.TRAIN in kinds:
        yield f"In each round, the model as trained on this site's data. {_noise(settings)} {reader}"
        if settings.optimizer_state == "ContinueGlobal":
            yield "The optimizer's state, with each model."
        if settings.local_tensors:
            yield f"Tensors whose names match {_shown(settings.local_tensors)} stay here."
    if Kind.SUBMIT in kinds:
        yield "At the end, this site's own best model, which is handed to the other sites for scoring."
    if Kind.INITIALIZE in kinds:
        yield "If this site is asked first, its learner's untrained model."
    if settings.statistics:
        statistics = settings.statistics
        yield (
            "With no mask, each column's name and type, whether it has few different values or many, and "
            "whether it seems to be misread."
        )
        yield (
            f"Counts, sums and histograms of {_columns(statistics.columns, settings.allowed_columns)}, and "
            f"the names of categories. Counts below {statistics.min_count} are withheld. {reader}"
        )
    if Kind.GROW in kinds:
        yield f"For each level of each tree, histograms of gradients. A bin may hold a single row. {reader}"
    if Kind.ANSWER in kinds:
        yield f"The sums with which the learner answers whatever it is asked. {reader}"
    yield from _figures(proposal, settings)
    yield "How each task ended, the type of any exception but not its text, and the hash of the code."


def _figures(proposal: Proposal, settings: SiteSettings) -> Iterator[str]:
    record = settings.record_privacy
    allowed = proposal.learner.metrics
    metrics = "all that the learner reports" if allowed is None else f"only {_shown(allowed)}"
    occasions = []
    if Kind.TRAIN in proposal.kinds and (not record or record.discloses("TrainingMetrics")):
        occasions.append("training")
    if Kind.ANSWER in proposal.kinds:
        occasions.append("answering")
    if Kind.EVALUATE in proposal.kinds:
        occasions.append("scoring the shared model")
        if settings.locally_tuned:
            occasions.append("scoring this site's own model")
    if Kind.CROSS in proposal.kinds:
        occasions.append("scoring the other sites' models")
    if occasions and allowed != []:
        yield f"Metrics from {' and '.join(occasions)}: {metrics}. They have no mask and no noise."
        if proposal.data.min_count is None or allowed is not None:
            yield "A metric such as an AUROC leaves as counts of rows by score or class. A count may be 1."
    if not record or record.discloses("ExampleCount"):
        yield "A weight, which is usually the number of this site's examples."
    if record:
        yield "The epsilon that this site has spent in the run."


def _noise(settings: SiteSettings) -> str:
    if settings.privacy:
        return "This site clips it and adds noise first."
    if settings.record_privacy:
        return "It is trained by DP-SGD, which protects each record."
    return "This site adds no noise."


def _who_reads(proposal: Proposal, settings: SiteSettings) -> str:
    if not settings.secure_aggregation:
        return "The aggregator can read this site's own part."
    pins = proposal.data.secure_aggregation
    if pins and pins.peers:
        peers = ", ".join(pins.peers_of(proposal.site.file.name))
        count = pins.min_peers or "all"
        return f"That is masked, and can be read only in a sum with {count} of the pinned peers {peers}."
    return (
        "That is masked, so that only a sum over the sites can be read. This site pins no peers, so it "
        "trusts the aggregator not to invent the other sites."
    )


def _columns(asked: list[str] | None, allowed: list[str] | None) -> str:
    if asked is None and allowed is None:
        return "all columns"
    used = [name for name in asked or allowed or () if allowed is None or name in allowed]
    return f"the columns {_shown(used)}"


def _privacy(proposal: Proposal, settings: SiteSettings) -> Iterator[str]:
    account = account_for(proposal)
    if account is None or proposal.privacy is None:
        if proposal.data.privacy:
            yield f"The limit on epsilon of {proposal.data.name} does not cover this run, which has no noise."
        return
    if limit := proposal.privacy.max_epsilon:
        yield f"This site stops the run before epsilon {limit:g}. A new runId starts that count again."
    else:
        yield "The run has no limit of its own, so more rounds spend more."
    budget = account.budget
    spent = spent_epsilon(account)
    own_limit = f"{budget.max_epsilon:g}" if budget.max_epsilon else "none"
    figure = "an unknown epsilon" if math.isnan(spent) else f"epsilon {spent:.3g}"
    yield (
        f"All runs under {budget.mode} privacy have so far spent {figure} on {proposal.data.name}, at delta "
        f"{budget.delta:g}. The limit in site.yaml is {own_limit}."
    )
    if settings.record_privacy and not settings.record_privacy.sample_rate:
        yield "This site's epsilon shows roughly how many examples it has, because there is no sampleRate."


def _enforced_settings(proposal: Proposal) -> Iterator[str]:
    terms = proposal.offer.terms
    yield f"seed: {terms.seed}"
    for key, value in terms.config.items():
        note = "  (site.yaml sets this itself, and wins)" if key in proposal.own_config else ""
        yield f"config.{_shown(key)[1:-1]}: {_shown(value)}{note}"
    unused = _OF_THE_SITE if terms.workflow == "Train" else _OF_THE_SITE | _OF_TRAINING
    shown = proposal.settings.model_dump(mode="json", by_alias=True, exclude_none=True, exclude=unused)
    # What the coordinator has set is shown even where the workflow should have no use for it.
    shown = {name: value for name, value in shown.items() if value or name in terms.settings}
    yield from _settings(terms.settings | shown)


def _at_the_aggregator(proposal: Proposal) -> Iterator[str]:
    yield "The list of the other sites, and what the aggregator does with what it gets."
    yield from _settings(proposal.offer.terms.at_the_aggregator)
    if proposal.subject.participation is not None:
        yield f"participation: {_shown(proposal.subject.participation)}"


def _course(proposal: Proposal) -> Iterator[str]:
    if proposal.settings.secure_aggregation:
        yield "The number of rounds, and starting the same run again."
    else:
        yield "The number of rounds, who takes part in each, and starting the same run again."
    yield from _settings(_course_of(proposal))


def _course_of(proposal: Proposal) -> dict[str, Any]:
    course = dict(proposal.offer.course)
    if proposal.subject.participation is not None:
        del course["participation"]
    return course


def _settings(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        yield f"{_shown(name)[1:-1]}: {_shown(value)}"


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)


def _wrapped(text: str, indent: int) -> str:
    margin = " " * indent
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=margin,
        subsequent_indent=f"{margin}  ",
        break_on_hyphens=False,
        break_long_words=False,
    )
