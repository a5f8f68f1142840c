"""What the round machine knows of the sites' connections."""

from collections import defaultdict

from fedkeel.protocol.tasks import Kind


class Presence:
    """Which sites are connected, and what each has said about its learner since it joined."""

    def __init__(self) -> None:
        self.present: set[str] = set()
        self.unbuilt: set[str] = set()
        """The sites that have been asked to build their learner, and have not yet reported on that."""
        self.unsupported: defaultdict[Kind, set[str]] = defaultdict(set)
        """By kind of task, the connected sites whose learner has no method for it."""

    def join(self, site: str, *, builds_first: bool) -> None:
        self.present.add(site)
        if builds_first:
            self.unbuilt.add(site)
        else:
            self.unbuilt.discard(site)
        self._forget_learner(site)

    def leave(self, site: str) -> None:
        self.present.discard(site)
        self._forget_learner(site)

    def note_unsupported(self, site: str, kind: Kind) -> None:
        if site in self.present:
            self.unsupported[kind].add(site)

    def _forget_learner(self, site: str) -> None:
        """Forget which methods the site's learner lacked, because the site may come back with other code."""
        for sites in self.unsupported.values():
            sites.discard(site)
