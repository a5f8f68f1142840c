"""Reads and writes a TLS key and its certificates, under the file names of a Kubernetes TLS Secret."""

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
    """One end of a TLS connection: the CA's certificate, its own certificate and its key, all in PEM."""

    authority: bytes
    certificate: bytes
    key: bytes = field(repr=False)

    def files(self) -> dict[str, bytes]:
        return {"ca.crt": self.authority, "tls.crt": self.certificate, "tls.key": self.key}

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(*((folder / name).read_bytes() for name in ("ca.crt", "tls.crt", "tls.key")))

    def write(self, folder: Path) -> None:
        """Write the files, replacing each one atomically.

        They are not synced to disk, because they are issued anew after a crash.
        """
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files().items():
            draft = folder / f".{name}.draft"
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
            draft.replace(folder / name)


CredentialsSource = Callable[[], Credentials]
"""Returns the current credentials. It returns the same object for as long as they have not changed."""


class CredentialsFolder:
    """A CredentialsSource that reads a folder, in which the kubelet or the launcher replaces the files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._certificate_file = folder / "tls.crt"
        self._version = self._file_version()
        """Identifies the certificate file from which `_current` was read."""
        self._current = Credentials.read(folder)

    def __call__(self) -> Credentials:
        # Files that are caught in the middle of a change do not fit together, and are read again next time.
        with contextlib.suppress(OSError, ValueError):
            # Look before reading, because a process may ask this of thousands of folders every few seconds.
            version = self._file_version()
            if version == self._version:
                return self._current
            found = Credentials.read(self._folder)
            is_renewal = found != self._current and found.authority == self._current.authority
            if is_renewal and _key_matches_certificate(found):
                self._current = found
            if found == self._current:
                self._version = version
        return self._current

    def _file_version(self) -> tuple[int, int]:
        status = self._certificate_file.stat()
        return status.st_ino, status.st_ctime_ns


def _key_matches_certificate(credentials: Credentials) -> bool:
    certified = x509.load_pem_x509_certificate(credentials.certificate).public_key()
    return public_der(certified) == public_part(credentials.key)


def write_private(path: Path, content: bytes) -> None:
    """Write a file atomically and durably, so that only its owner can read it."""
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
