"""One party's key and certificates, under the file names of a Kubernetes TLS Secret."""

import os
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
