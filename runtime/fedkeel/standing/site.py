"""A member's site.yaml, together with the folders that it leads to."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fedkeel.collaborator.software import hash_on_disk
from fedkeel.consortium.offers import Offer, digest_of
from fedkeel.external.signing_key import SigningKey
from fedkeel.spec.loader import ManifestError
from fedkeel.spec.site_file import RequiredMasking, SiteFile
from fedkeel.standing.audit import AuditLog
from fedkeel.standing.file import DataSet, MemberFile, OfferedLearner, load_member_file

PRIVACY_FOLDER = "privacy"
STUDY_CHARS = 32


@dataclass(frozen=True)
class Paths:
    """What the command line says about where things are. site.yaml decides what is None."""

    site_file: Path
    state_dir: Path | None = None
    code: Path | None = None


@dataclass(frozen=True)
class Site:
    """A member of a consortium, as its site.yaml describes it at one moment."""

    file: MemberFile
    folder: Path
    """The folder of site.yaml."""
    state_dir: Path
    code: Path

    @classmethod
    def load(cls, paths: Paths, warn: Callable[[str], None] = lambda _: None) -> "Site":
        file = load_member_file(paths.site_file, warn)
        folder = paths.site_file.parent
        state_dir = paths.state_dir or folder / Path(file.state_dir).expanduser()
        site = cls(file, folder, state_dir, paths.code or folder)
        site._require_every_account(paths.site_file)
        return site

    @property
    def audit_log(self) -> AuditLog:
        return AuditLog(self.state_dir, self.file.audit_log)

    def code_hash(self, learner: OfferedLearner) -> str:
        """Return the hash that the learner's files have now, or "" if they cannot be found."""
        return hash_on_disk(learner.entrypoint or "", tuple(learner.command or ()), self.code)

    def signing_key(self, data: DataSet | None = None) -> SigningKey:
        """Return the site's signing key. It is checked against the peers of `data`."""
        pins = data.secure_aggregation if data else None
        file = SiteFile.model_construct(
            name=self.file.name,
            signing_key=self.file.signing_key or str(self.state_dir / "keys" / "signing-key.pem"),
            secure_aggregation=RequiredMasking.model_construct(**dict(pins)) if pins else None,
        )
        return SigningKey(file, self.folder, "fedkeel site check")

    def make_folders_private(self) -> None:
        """Make the folders that only the site's own user may enter. A run's state has unmasked updates."""
        self.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The state folder itself may be a volume that someone else has made.
        (self.state_dir / "runs").mkdir(mode=0o700, exist_ok=True)

    def run_folder(self, offer: Offer) -> Path:
        """Return a run's state folder. It keeps its first name if another Federation continues the run."""
        study = study_of(offer)
        runs = self.state_dir / "runs"
        return next(runs.glob(f"*-{study}"), runs / f"{offer.federation}-{study}")

    def _require_every_account(self, site_file: Path) -> None:
        """Refuse a site.yaml in which renaming a data set would reset its epsilon."""
        listed = {data.name for data in self.file.data}
        for account in sorted((self.state_dir / PRIVACY_FOLDER).glob("[!.]*/")):
            if account.name not in listed:
                raise ManifestError(
                    f"{site_file}: data: runs have spent privacy on the data set {account.name}, which is no "
                    f"longer listed. If you have renamed it, rename {account} too. If its records are in no "
                    "other data set, move that folder elsewhere"
                )


def study_of(offer: Offer) -> str:
    """Return what identifies a run at the site: its ID, and the terms that cannot change during a run.

    A coordinator therefore cannot reach one run's saved state under another run's approval. Pinned peers
    sign this too, so they form no cohort unless all were given the same learner and config.
    """
    terms = offer.terms
    lasting = [offer.run, terms.learner, terms.workflow, terms.seed, terms.config, terms.settings]
    return digest_of(lasting)[:STUDY_CHARS]
