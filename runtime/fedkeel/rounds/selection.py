"""Who does what in a round. Every draw depends only on the seed, the round and the sites' names."""

import hashlib
from collections.abc import Iterable, Mapping

from fedkeel.spec.members import Member
from fedkeel.spec.participation import TaskName, share
from fedkeel.spec.schema import FederationSpec


def cast(spec: FederationSpec, members: Mapping[str, Member], round: int) -> dict[str, set[TaskName]]:
    """Deal the groups, then draw those who train. A site with only one task is never dealt."""
    tasks = {site: set(member.entry.tasks) for site, member in members.items()}
    if groups := spec.participation.groups:
        deck = _shuffled((site for site in tasks if len(tasks[site]) == 2), f"{spec.seed}/{round}/groups")
        top = 0
        for group in groups:
            hand = deck[top : top + share(group.fraction, len(deck))]
            tasks |= {site: set(group.tasks) for site in hand}
            top += len(hand)
    # Under Central privacy the sample has to be secret, so it is drawn apart.
    if (fraction := spec.participation.sample_fraction) < 1 and not spec.central_privacy:
        deck = _shuffled((site for site in tasks if "Train" in tasks[site]), f"{spec.seed}/{round}/sample")
        for site in deck[share(fraction, len(deck)) :]:
            tasks[site].remove("Train")
    return tasks


def reserves(spec: FederationSpec, members: Mapping[str, Member], round: int) -> list[str]:
    """The sites that may train and are not cast to, in the order in which they would stand in."""
    tasks = cast(spec, members, round)
    idle = (site for site in tasks if "Train" in members[site].entry.tasks and "Train" not in tasks[site])
    return _shuffled(idle, f"{spec.seed}/{round}/reserves")


def _shuffled(sites: Iterable[str], draw: str) -> list[str]:
    """Changing this formula would change every user's results."""
    return sorted(sites, key=lambda site: hashlib.sha256(f"{draw}/{site}".encode()).digest())
