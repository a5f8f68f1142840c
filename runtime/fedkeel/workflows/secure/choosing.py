"""Chooses the cohort among the sites that have made an offer."""

from collections.abc import Mapping
from dataclasses import replace

from fedkeel import limits
from fedkeel.aggregation.sum import CannotAdd, require_same_shapes
from fedkeel.masking.acceptance import objection_of, objection_of_all, objection_to_members
from fedkeel.masking.sums import widest
from fedkeel.protocol.cohorts import Cohort, Offer, SumInfo, cohort_to_json
from fedkeel.protocol.tasks import Report
from fedkeel.rounds.endings import Ending
from fedkeel.text import some

_ANSWERS_ARE_KEPT = (
    "If the cause is in the data, start a new run, because a site keeps its answer until its code changes"
)


def choose_cohort(reports: Mapping[str, Report], min_sites: int | None) -> Cohort | Ending:
    """Return a cohort that each of its members will accept, or how the run ends if no more offers come.

    `reports` has the sites in name order. With no `min_sites`, the cohort needs all of them.
    """
    offers = {site: report.offer for site, report in reports.items() if report.offer}
    if impostors := [site for site, offer in offers.items() if offer.entry.site != site]:
        return _refused(f"the entry of {some(impostors)} has another site's name")
    # An update with no weight would hide nothing, and yet count towards minSites.
    empty = [site for site, offer in offers.items() if not offer.sums and not offer.entry.weight]
    candidates = offers.keys() - set(empty)
    needed = min_sites or len(reports)
    if empty and len(candidates) < needed:
        return _refused(
            f"it takes {needed} updates, and that of {some(empty)} has a weight of 0; take Train from the "
            "tasks of a site that has no data"
        )
    for offer in offers.values():
        if offer.members:
            candidates &= set(offer.members)
            needed = min(needed, len(offer.members))
    members = [offers[site] for site in sorted(candidates)]
    try:
        cohort = Cohort(tuple(offer.entry for offer in members), _common_sums(members))
    except CannotAdd as error:
        return Ending(False, "SumsDoNotAdd", f"The sites' sums cannot be added: {error}. {_ANSWERS_ARE_KEPT}")
    if objection := _objection(cohort, members, needed):
        return _refused(objection)
    return cohort


def _common_sums(offers: list[Offer]) -> tuple[SumInfo, ...]:
    if not offers:
        return ()
    first = offers[0]
    expected = {info.name: info.shape for info in first.sums}
    types = {info.name: info.type for info in first.sums}
    for offer in offers:
        found = {info.name: info.shape for info in offer.sums}
        require_same_shapes(first.entry.site, expected, offer.entry.site, found)
        types = {info.name: widest([types[info.name], info.type]) for info in offer.sums}
    return tuple(replace(info, type=types[info.name]) for info in first.sums)


def _objection(cohort: Cohort, members: list[Offer], needed: int) -> str | None:
    # This comes first, because a missing member also makes the cohort too small, which would name no cause.
    for offer in members:
        if objection := objection_to_members(offer, cohort):
            return objection
    if objection := objection_of_all(cohort, needed):
        return objection
    for offer in members:
        if objection := objection_of(offer, cohort):
            return objection
    if len(cohort_to_json(cohort).encode()) > limits.MAX_COHORT_BYTES:
        return (
            f"the sites' entries take more than {limits.MAX_COHORT_BYTES:,} bytes; have them pin fewer peers"
        )
    return None


def _refused(objection: str) -> Ending:
    return Ending(False, "CohortRefused", f"No site has uploaded anything, because {objection}")
