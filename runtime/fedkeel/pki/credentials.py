"""One party's key and certificates, under the file names of a Kubernetes TLS Secret."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from cryptography import x509

from fedkeel.pki.keys import public_der, public_part

OBSERVER_NAME = "fedkeel:observer"
"""The certificate name of the operator and the launcher. No site can have it: site names hold no colon."""


@dataclass(frozen=True)
class Credentials:
    """All in PEM."""

    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)

    def files(self) -> dict[str, bytes]:
        return {"ca.crt": self.authority, "tls.crt": self.certificate, "tls.key": self.key}

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(*((folder / name).read_bytes() for name in ("ca.crt", "tls.crt", "tls.key")))

    def write(self, folder: Path) -> None:
        """Each file is replaced whole. They are issued anew after a crash, so they need not be durable."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files().items():
            draft = folder / f".{name}.draft"
            with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(content)
            draft.replace(folder / name)


CredentialsSource = Callable[[], Credentials]
"""Gives the current ones: the same object, for as long as they have not changed."""


class CredentialsFolder:
    """A source whose files the kubelet or the launcher replaces from time to time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._current = Credentials.read(folder)

    def __call__(self) -> Credentials:
        # Files that are caught in the middle of a change do not fit together, and are read again next time.
        with contextlib.suppress(OSError, ValueError):
            found = Credentials.read(self._folder)
            if found != self._current and found.authority == self._current.authority and _is_a_pair(found):
                self._current = found
        return self._current


def _is_a_pair(credentials: Credentials) -> bool:
    certified = x509.load_pem_x509_certificate(credentials.certificate).public_key()
    return public_der(certified) == public_part(credentials.key)


def write_private(path: Path, content: bytes) -> None:
    """Whole, durable, and for its owner's eyes only."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as draft:
        try:
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
            Path(draft.name).replace(path)
        finally:
            Path(draft.name).unlink(missing_ok=True)
    for folder in (path.parent, path.parent.parent):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
