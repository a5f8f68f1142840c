"""Which sites do what in a round. Every choice depends only on the seed, the round and the sites' names."""

import hashlib
from collections.abc import Iterable, Mapping

from fedkeel.spec.members import Member
from fedkeel.spec.participation import TaskName, share
from fedkeel.spec.schema import FederationSpec

Roles = dict[str, set[TaskName]]
"""By site in name order, the tasks that it has in one round."""


def assign_groups(spec: FederationSpec, sites: Mapping[str, Member], round: int) -> Roles:
    """Share out the sites that have both tasks among the groups. Every other site keeps its own tasks."""
    roles = {site: set(member.entry.tasks) for site, member in sites.items()}
    if not spec.participation.groups:
        return roles
    with_both = _shuffled([site for site in roles if len(roles[site]) == 2], f"{spec.seed}/{round}/groups")
    start = 0
    for group in spec.participation.groups:
        end = start + share(group.fraction, len(with_both))
        for site in with_both[start:end]:
            roles[site] = set(group.tasks)
        start = end
    return roles


def select_sites(spec: FederationSpec, roles: Roles, round: int) -> set[str]:
    """Sample `sampleFraction` of the sites that have the task Train."""
    able = [site for site, tasks in roles.items() if "Train" in tasks]
    fraction = spec.participation.sample_fraction
    if fraction == 1:
        return set(able)
    return set(_shuffled(able, f"{spec.seed}/{round}/sample")[: share(fraction, len(able))])


def reserves(spec: FederationSpec, sites: Mapping[str, Member], selected: set[str], round: int) -> list[str]:
    """Return the sites that may contribute but were not selected, in the order in which to ask them."""
    idle = [site for site, member in sites.items() if "Train" in member.entry.tasks and site not in selected]
    return _shuffled(idle, f"{spec.seed}/{round}/reserves")


def _shuffled(sites: Iterable[str], salt: str) -> list[str]:
    """Order the sites by a hash. Changing this formula would change every user's results."""
    return sorted(sites, key=lambda site: hashlib.sha256(f"{salt}/{site}".encode()).digest())
