"""One party's key and certificates, under the file names of a Kubernetes TLS Secret."""

import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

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
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files().items():
            with os.fdopen(
                os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb"
            ) as file:
                file.write(content)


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
