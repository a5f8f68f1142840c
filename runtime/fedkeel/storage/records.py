"""The stored format. docs/reliability.md describes it.

A field whose absence means what it meant before may be added. Any other change needs a new version and a
migration.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from fedkeel.rounds.progress import Progress
from fedkeel.status.history import Record
from fedkeel.tensors.dtypes import Array, as_bytes
from fedkeel.tensors.layout import Layout, Rows

FORMAT = 1


class StorageError(Exception):
    """The store cannot be used as it is. The message says what to do."""


class ModelFile(Record):
    name: str
    round: int
    crc32: int

    @property
    def content_id(self) -> str:
        return content_id(self.round, self.crc32)


class Setup(Record):
    """What stays the same from commit to commit, stored once."""

    spec: dict[str, Any]
    tensors: Rows


class CommitRecord(Record):
    time: float
    setup: str
    model: ModelFile
    best_model: ModelFile | None = None
    held_model: ModelFile | None = None
    """One that may yet become the best."""
    state: str | None = None
    """The file of the optimizer's and a custom rule's state, and of the download's residuals."""
    progress: Progress

    def models(self) -> dict[int, ModelFile]:
        """The files by the round that made them."""
        return {file.round: file for file in (self.held_model, self.best_model, self.model) if file}

    def file_names(self) -> set[str]:
        return {file.name for file in self.models().values()} | ({self.state} if self.state else set())


def seal(record: Record) -> bytes:
    body = json.loads(record.to_json())
    return json.dumps({"format": FORMAT, "crc32": _json_crc32(body), "body": body}).encode() + b"\n"


def unseal(content: bytes) -> Any:
    """Raise ValueError for damage. A newer format is not damage: falling back would discard its work."""
    match json.loads(content):
        case {"format": version, "crc32": crc32, "body": body} if crc32 == _json_crc32(body):
            # A later format has to put its number under its checksum, so this one's has been altered.
            if version == 1:
                return body
        case {"format": int(version)} if version > FORMAT:
            raise StorageError(
                f"it has format {version} and this fedkeel reads up to {FORMAT}; use a newer fedkeel"
            )
    raise ValueError("its checksum does not match")


def content_id(round: int, crc32: int) -> str:
    """Part of the protocol: a site checks against it a model that it has rebuilt from a delta."""
    return f"{round}-{crc32:08x}"


def model_crc32(layout: Layout, model: Mapping[str, Array]) -> int:
    crc32 = 0
    for info in layout:
        crc32 = zlib.crc32(as_bytes(model[info.name]).data, crc32)
    return crc32


def _json_crc32(body: Any) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())
