"""An external site's own signing key, by which its peers know it under secure aggregation.

The key lies outside the state folder, because it belongs to the site and not to one run.
"""

import contextlib
from pathlib import Path

import click

from fedkeel.masking.signatures import fingerprint
from fedkeel.pki.keys import load_public, new_key, public_part
from fedkeel.spec.site_file import SiteFile
from fedkeel.storage.folder import Folder


class BadSigningKey(ValueError):
    """The site's signing key cannot be used. The message says why, and what to do."""


class SigningKey:
    """The key that a site.yaml names. `folder` is where that file lies, and `maker` makes a new key."""

    def __init__(self, file: SiteFile, folder: Path, maker: str = "fedkeel join --check") -> None:
        self._file = file
        self._maker = maker
        if file.signing_key:
            self.path = folder / Path(file.signing_key).expanduser()
        else:
            self.path = Path(click.get_app_dir("fedkeel")) / "signing-keys" / f"{file.name}.pem"

    def fingerprint(self) -> str:
        """Return the key's fingerprint. The key is made if there is none, and never replaced."""
        try:
            if not self.path.exists():
                self._create()
            public = public_part(self.path.read_bytes())
            # Peers accept no other curve than P-256, and this raises ValueError for one.
            load_public(public)
            return fingerprint(public)
        except OSError as error:
            advice = "set signingKey in site.yaml to a file that this user can write, and keep it for good"
            raise BadSigningKey(f"the signing key {self.path}: {error.strerror}; {advice}") from None
        except (ValueError, TypeError):
            raise BadSigningKey(
                f"{self.path} is no unencrypted P-256 key in PEM; restore it, or delete it and give the "
                "peers the new fingerprint"
            ) from None

    def pem_if_needed(self) -> bytes | None:
        """Return the key if the site pins peers. Raise BadSigningKey if that cannot be the one they pin."""
        masking = self._file.secure_aggregation
        if not (masking and masking.peers):
            return None
        if not self.path.exists():
            raise BadSigningKey(
                f"site.yaml pins peers, and the site's own key {self.path} is missing; set signingKey "
                f"to it, or make a new one with `{self._maker}` and give the peers its fingerprint"
            )
        own = self.fingerprint()
        if masking.peers.get(self._file.name, own) != own:
            raise BadSigningKey(
                f"site.yaml lists this site with another fingerprint than {own}, that of {self.path}; "
                "correct it here and at the peers, or set signingKey to the right file"
            )
        return self.path.read_bytes()

    def _create(self) -> None:
        def write(draft: Path) -> None:
            draft.touch(mode=0o600)
            draft.write_bytes(new_key())

        with contextlib.suppress(FileExistsError):
            Folder(self.path.parent).put_if_absent(self.path.name, write)
