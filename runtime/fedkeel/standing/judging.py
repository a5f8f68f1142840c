"""Decides where each offer stands, from site.yaml and from what people at the site have chosen.

The order is: a person's refusal, the limits of site.yaml, a person's approval, and then the rules. Nothing is
stored here, so `list` and `serve` always come to the same verdict.
"""

from dataclasses import dataclass, replace

from fedkeel import limits
from fedkeel.collaborator.policy import ExternalSitePolicy
from fedkeel.consortium.messages import Verdict
from fedkeel.consortium.offers import Offer
from fedkeel.external.signing_key import BadSigningKey
from fedkeel.standing.budgets import Reservations
from fedkeel.standing.choices import Choice, read_choice
from fedkeel.standing.proposals import Proposal, Unfit
from fedkeel.standing.site import Site
from fedkeel.text import printable, some


@dataclass(frozen=True)
class Case:
    """An offer, and the site's verdict on it."""

    offer: Offer
    proposal: Proposal | None
    """It is None if the site has no such learner, or cannot read the settings."""
    verdict: Verdict
    reason: str = ""
    """The coordinator is told this."""
    by: str = ""
    """The person or the rule that has decided. It stays on the site."""


def judge(site: Site, offers: list[Offer], afresh: str | None = None) -> list[Case]:
    """Return a case for each offer, in the same order. Any choice for the Federation `afresh` is ignored."""
    choices = {offer.federation: read_choice(site, offer.federation) for offer in offers}
    choices.pop(afresh or "", None)
    cases = [_judge_alone(site, offer, choices.get(offer.federation)) for offer in offers]
    reservations = Reservations()
    for place, case in sorted(enumerate(cases), key=lambda item: _claim_on_the_budget(item[1])):
        if case.proposal and case.verdict in (Verdict.APPROVED, Verdict.PENDING):
            try:
                reservations.admit(case.proposal, reserves=case.verdict is Verdict.APPROVED)
            except Unfit as error:
                cases[place] = _refused(case.offer, case.proposal, error)
    return [replace(case, reason=printable(case.reason)[: limits.MAX_MESSAGE_CHARS]) for case in cases]


def approving_rule(proposal: Proposal) -> str | None:
    """Name the first rule that approves the proposal. Giving up a round always needs a person."""
    if proposal.subject.given_up:
        return None
    for number, rule in enumerate(proposal.site.file.approve, 1):
        if proposal.fits(rule):
            return f"rule {number} of site.yaml"
    return None


def _claim_on_the_budget(case: Case) -> tuple[bool, bool]:
    """Sorts approved runs first, and among those the ones that have begun."""
    has_begun = bool(case.proposal and case.proposal.folder.exists())
    return case.verdict is not Verdict.APPROVED, not has_begun


def _judge_alone(site: Site, offer: Offer, choice: Choice | None) -> Case:
    proposal = None
    objection = None
    try:
        proposal = Proposal.of(site, offer)
        _require_allowed(proposal)
    except Unfit as error:
        objection = error
    if choice and choice.verdict is Verdict.DECLINED and _is_about(choice, proposal):
        return Case(offer, proposal, Verdict.DECLINED, choice.reason, choice.by)
    if objection or not proposal:
        return _refused(offer, proposal, objection)
    return _judge_allowed(proposal, choice)


def _judge_allowed(proposal: Proposal, choice: Choice | None) -> Case:
    offer = proposal.offer
    # After a refusal no rule applies to this Federation, or an edit of the seed would overrule the person.
    if choice and choice.verdict is Verdict.DECLINED:
        return Case(offer, proposal, Verdict.PENDING, "the run was declined, and has been edited since")
    reason = ""
    if choice and choice.subject:
        changes = proposal.subject.changes_since(choice.subject)
        if not changes:
            return Case(offer, proposal, Verdict.APPROVED, by=choice.by)
        reason = f"changed since it was approved: {', '.join(changes)}"
    if rule := approving_rule(proposal):
        return Case(offer, proposal, Verdict.APPROVED, by=rule)
    return Case(offer, proposal, Verdict.PENDING, reason)


def _is_about(choice: Choice, proposal: Proposal | None) -> bool:
    """Return whether a refusal is of the offer as it is now. An edit of site.yaml does not undo it."""
    return not (choice.subject and proposal) or choice.subject.terms == proposal.offer.terms


def _refused(offer: Offer, proposal: Proposal | None, objection: Unfit | None) -> Case:
    return Case(offer, proposal, Verdict.REFUSED, str(objection), "site.yaml")


def _require_allowed(proposal: Proposal) -> None:
    """Raise Unfit if site.yaml forbids the run, whatever other runs there are."""
    terms = proposal.offer.terms
    learner = proposal.learner
    # A key that the site sets itself does no harm, because the site's value wins.
    if forbidden := sorted(terms.config.keys() - set(learner.settable) - proposal.own_config.keys()):
        raise Unfit(
            f"the run's config sets {some([repr(key) for key in forbidden])}, which this site lets no run "
            f"set; remove that, or ask the site to add it to settable of its learner {learner.name}"
        )
    found = proposal.site.code_hash(learner)
    if learner.code_hash and found != learner.code_hash:
        raise Unfit(f"the code of this site's learner {learner.name} does not have its codeHash in site.yaml")
    if learner.entrypoint and not found:
        raise Unfit(f"this site cannot find the code of its learner {learner.name}; it has to mend site.yaml")
    required = proposal.site_file.privacy
    if required and terms.workflow != "Train":
        workflow = min(proposal.workflows - set(proposal.data.without_privacy))
        raise Unfit(
            f"this site's data has a limit on epsilon, and {workflow} has no noise; "
            "ask the site to list it under withoutPrivacy"
        )
    if reason := ExternalSitePolicy(proposal.site_file, proposal.folder).refusal_reason(proposal.welcome):
        raise Unfit(reason)
    if proposal.data.pins_peers:
        _require_a_possible_cohort(proposal)


def _require_a_possible_cohort(proposal: Proposal) -> None:
    try:
        proposal.site.signing_key(proposal.data).pem_if_needed()
    except BadSigningKey:
        raise Unfit("this site's signing key cannot be used; `fedkeel site check` there says why") from None
    terms = proposal.offer.terms
    if terms.has_own_config:
        raise Unfit(
            "this site pins peers, so all members have to get the same config; remove config from the "
            "entries of collaborators"
        )
    pins = proposal.data.secure_aggregation
    peers = pins.peers_of(proposal.site.file.name).keys() if pins else set[str]()
    needed = (pins and pins.min_peers) or len(peers)
    if "Train" in terms.tasks and len(peers & set(terms.others)) < needed:
        absent = some(sorted(peers - set(terms.others)))
        raise Unfit(f"this site hides among {needed} pinned peers, and the run lacks {absent}; add them")
