"""Who may take part in the run."""

from collections.abc import Iterator, Mapping

from fedkeel.spec.members import members
from fedkeel.spec.schema import FederationSpec
from fedkeel.text import some


class Access:
    """The sites that the manifest names, and the revocations that the store remembers.

    `min_generations` has, for each external site, the lowest `credentialGeneration` that is not revoked.
    """

    def __init__(self, spec: FederationSpec, min_generations: Mapping[str, int]) -> None:
        self.sites = members(spec)
        self.issues_certificates = spec.certificate_seconds is not None
        self._min_generations = min_generations

    def is_revoked(self, site: str) -> bool:
        """Whether the generation that the manifest gives this site was revoked under an earlier manifest."""
        return 0 < self.sites[site].entry.generation < self._min_generations.get(site, 0)

    def warnings(self) -> Iterator[str]:
        revoked = [site for site in self._min_generations if site in self.sites and self.is_revoked(site)]
        if revoked:
            least = max(self._min_generations[site] for site in revoked)
            advice = f"set credentialGeneration to {least} or more"
            yield f"{some(revoked)} cannot join: a revocation is never undone, so {advice}"
