"""Which site is asked for model 0."""

from collections.abc import Iterable, Mapping, Set

from fedkeel.protocol.tasks import Outcome, Report
from fedkeel.spec.members import Member


class Supplier:
    """The first site by name is asked, and the next takes over if it fails or keeps the run waiting.

    Sites inside the cluster come before external ones.
    """

    def __init__(self, members: Mapping[str, Member]) -> None:
        self._members = members
        self.site = self._first_of(members)
        self.failures: dict[str, Report] = {}

    def replace_after(self, failure: Report, present: Set[str]) -> bool:
        """Return whether another site has taken over."""
        self.failures[self.site] = failure
        # An exception may come from one site's data. A model that is refused would be so from any site.
        if failure.outcome is not Outcome.EXCEPTION:
            return False
        # With no traceback the learner's code never ran, as after a typo in the entrypoint. That must not
        # wait for an absent site to meet it too, and no fault may wait days for an external one to join.
        inside = {site for site, member in self._members.items() if not member.entry.external}
        return self._choose(present | inside if failure.traceback else present)

    def replace_if_late(self, present: Set[str], unbuilt: Set[str]) -> bool:
        """Return whether a site that is further along has taken over."""
        ready = present - unbuilt
        if self.site in ready:
            return False
        return self._choose(ready) or (self.site not in present and self._choose(present))

    def _choose(self, sites: Iterable[str]) -> bool:
        untried = [site for site in sites if site not in self.failures]
        if untried:
            self.site = self._first_of(untried)
        return bool(untried)

    def _first_of(self, sites: Iterable[str]) -> str:
        return min(sites, key=lambda site: (bool(self._members[site].entry.external), site))
