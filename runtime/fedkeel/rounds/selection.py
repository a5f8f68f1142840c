"""Which sites do what in a round. Every choice depends only on the seed, the round and the sites' names."""

import hashlib
import heapq
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Self

from fedkeel.protocol.tasks import Kind, Order
from fedkeel.rounds.phase import Pool
from fedkeel.spec.members import Member
from fedkeel.spec.participation import share
from fedkeel.spec.schema import FederationSpec


@dataclass(frozen=True)
class Roles:
    """The sites that have the task Train, and those that have the task Evaluate."""

    trainers: frozenset[str]
    scorers: frozenset[str]

    @classmethod
    def of(cls, sites: Mapping[str, Member]) -> Self:
        """Return the roles that the manifest gives the sites, before any groups are dealt."""
        return cls(
            trainers=frozenset(site for site, member in sites.items() if "Train" in member.entry.tasks),
            scorers=frozenset(site for site, member in sites.items() if "Evaluate" in member.entry.tasks),
        )


def assign_groups(spec: FederationSpec, roles: Roles, round: int) -> Roles:
    """Share out the sites that have both tasks among the groups. Every other site keeps its own tasks."""
    if not spec.participation.groups:
        return roles
    with_both = sorted(roles.trainers & roles.scorers, key=_lottery(f"{spec.seed}/{round}/groups"))
    trainers = roles.trainers
    scorers = roles.scorers
    start = 0
    for group in spec.participation.groups:
        end = start + share(group.fraction, len(with_both))
        if "Train" not in group.tasks:
            trainers = trainers.difference(with_both[start:end])
        if "Evaluate" not in group.tasks:
            scorers = scorers.difference(with_both[start:end])
        start = end
    return Roles(trainers, scorers)


def select_sites(spec: FederationSpec, roles: Roles, round: int) -> Set[str]:
    """Sample `sampleFraction` of the sites that have the task Train."""
    fraction = spec.participation.sample_fraction
    if fraction == 1:
        return roles.trainers
    count = share(fraction, len(roles.trainers))
    return set(heapq.nsmallest(count, roles.trainers, key=_lottery(f"{spec.seed}/{round}/sample")))


def reserves(
    spec: FederationSpec, idle: Set[str], round: int, kind: Kind, order_for: Callable[[str], Order]
) -> Pool:
    """Return the pool of the `idle` sites, which may contribute but were not selected."""
    return Pool(kind, idle, order_for, rank=_lottery(f"{spec.seed}/{round}/reserves"))


def _lottery(salt: str) -> Callable[[str], bytes]:
    """Return a key that orders sites by a hash. Changing this formula would change every user's results."""
    return lambda site: hashlib.sha256(f"{salt}/{site}".encode()).digest()
