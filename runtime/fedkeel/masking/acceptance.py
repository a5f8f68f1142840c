"""The cohorts that a site refuses to mask for.

A site applies these rules before it pledges. The aggregator applies the same ones before it seals, because a
sealed cohort cannot be changed. Each function returns the reason, or None if it has no objection.
"""

from collections.abc import Iterator, Mapping

from fedkeel import limits
from fedkeel.masking.changes import share_of
from fedkeel.masking.signatures import signed_by
from fedkeel.masking.sums import widest
from fedkeel.protocol.cohorts import Cohort, Entry, Offer
from fedkeel.spec.secure_aggregation import FEWEST_MEMBERS
from fedkeel.text import some

_LEAST_SHARE = 2.0**-20
"""A site that pins refuses a smaller share. An invented member could otherwise claim such a weight that the
lighter sites' updates are rounded to zero, which leaves the heaviest one's alone in the sum."""
_ABOUT_PINS = (
    "Have the sites compare their site.yaml with the fingerprints that `fedkeel join --check` or "
    "`fedkeel site check` prints, "
    "and correct or remove the peer there"
)


def objection_of_all(cohort: Cohort, min_sites: int | None) -> str | None:
    """Return why no site would accept the cohort."""
    members = cohort.members
    if list(members) != sorted(set(members)):
        return "the cohort does not name each site once, in order"
    if len(members) > limits.MAX_COHORT:
        return f"the cohort has more than {limits.MAX_COHORT} sites"
    if min_sites and len(members) < min_sites:
        return f"minSites is {min_sites}, and the cohort has only {len(members)} sites"
    if not all(0 <= entry.weight <= limits.MAX_WEIGHT for entry in cohort.entries):
        return "a weight in the cohort is out of range"
    with_data = [entry.site for entry in cohort.entries if entry.weight]
    if len(with_data) < FEWEST_MEMBERS:
        return (
            f"a sum needs {FEWEST_MEMBERS} sites with a weight above 0 to hide them, and it has "
            f"{some(with_data) or 'none'}"
        )
    first = cohort.entries[0]
    if others := [entry.site for entry in cohort.entries if entry.task != first.task]:
        return f"{first.site} has worked with another input or other settings than {some(others)}"
    return None


def objection_of(own: Offer, cohort: Cohort) -> str | None:
    """Return why the site that made this offer refuses a cohort that `objection_of_all` accepts."""
    site = own.entry.site
    entries = {entry.site: entry for entry in cohort.entries}
    if site not in entries or _result_of(entries[site]) != _result_of(own.entry):
        return f"the cohort does not have the result that {site} holds"
    if not _has_room_for(own, cohort):
        return f"the cohort does not have the sums that {site} holds"
    if objection := objection_to_members(own, cohort):
        return objection
    if not own.entry.pins:
        return None
    if not own.sums and share_of(own.entry.weight, cohort) < _LEAST_SHARE:
        return f"{site} has less than a millionth of the cohort's weight, so rounding could erase its update"
    return _objection_to_peers(own.entry, entries)


def _result_of(entry: Entry) -> tuple[str, float, str, str]:
    """Return the part of an entry that stays the same when the site's owner edits its pins."""
    return entry.task, entry.weight, entry.public_key, entry.previous


def _has_room_for(own: Offer, cohort: Cohort) -> bool:
    if [(info.name, info.shape) for info in own.sums] != [(info.name, info.shape) for info in cohort.sums]:
        return False
    pairs = zip(own.sums, cohort.sums, strict=True)
    return all(widest([ours.type, common.type]) == common.type for ours, common in pairs)


def objection_to_members(own: Offer, cohort: Cohort) -> str | None:
    """Return why the site refuses these members, if an earlier pledge binds it to others."""
    if not own.members or own.members == cohort.members:
        return None
    odd = sorted(set(own.members) ^ set(cohort.members))
    if own.sums:
        given = "has answered the earlier questions"
        way_out = "start a new run"
    else:
        given = "has trained this very model"
        way_out = "set abandonRound to the round before"
    return (
        f"{own.entry.site} {given} with other sites, so the difference of the two sums "
        f"would give {some(odd)} away; bring back the same sites, or {way_out}"
    )


def _objection_to_peers(own: Entry, entries: Mapping[str, Entry]) -> str | None:
    doubts = list(_doubts_about_peers(own, entries))
    if len(own.pins) - len(doubts) < own.min_peers:
        return f"{own.site} needs {own.min_peers} of its pinned peers, but {some(doubts)}. {_ABOUT_PINS}"
    if objection := _objection_to_stand_ins(own, entries):
        return objection
    if not own.requires_every_peer:
        return None
    # Sites that require one another have all been in the same sums. If one has pledged a sum that another has
    # not, the aggregator has steered their state apart, and could compare two sums to isolate one of them.
    for peer in own.pins:
        if entries[peer].requires_every_peer and entries[peer].previous != own.previous:
            return (
                f"{own.site} and {peer} did not last take part in the same sum. If a round was given up, "
                "both need its abandonRound in site.yaml; otherwise start a new run"
            )
    return None


def _objection_to_stand_ins(own: Entry, entries: Mapping[str, Entry]) -> str | None:
    """Refuse a member that has a pinned peer's name and is not that peer, even if there are peers enough.

    Members are compared by name. With a stand-in, two sums would seem to have the same ones, and would differ
    by exactly the real peer's part.
    """
    for peer in sorted(own.pins.keys() & entries.keys()):
        if doubt := _doubt_about_identity(own, entries[peer]):
            return f"{own.site} cannot tell {peer} from a stand-in: {doubt}. {_ABOUT_PINS}"
    return None


def _doubts_about_peers(own: Entry, entries: Mapping[str, Entry]) -> Iterator[str]:
    """Yield one reason for each pinned peer that the site cannot count on."""
    for peer in sorted(own.pins):
        entry = entries.get(peer)
        if entry is None:
            yield f"{peer} is not in the cohort"
        elif doubt := _doubt_about_identity(own, entry):
            yield doubt
        elif not entry.weight:
            yield f"{peer} has a weight of 0"


def _doubt_about_identity(own: Entry, entry: Entry) -> str | None:
    """Return why an entry may not be that of the pinned peer in this study."""
    peer = entry.site
    # A site without pins lets the aggregator choose its settings, and with them what it adds to the sum.
    if own.site not in entry.pins:
        return f"the site.yaml of {peer} does not pin {own.site}"
    if signed_by(entry) != own.pins[peer]:
        return f"{peer} has not signed with the key that {own.site} pins"
    if entry.study != own.study:
        return f"the site.yaml of {peer} names another study"
    return None
