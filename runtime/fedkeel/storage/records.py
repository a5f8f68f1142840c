"""The stored format. docs/reliability.md describes it.

A field whose absence means what it meant before may be added. Any other change needs a new version, and a
migration like that in format_1.py.
"""

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any, Literal

from fedkeel.rounds.progress import Progress
from fedkeel.status.history import Record
from fedkeel.storage import format_1
from fedkeel.tensors.layout import Layout, Rows
from fedkeel.tensors.stored import Tensor, pieces

FORMAT = 2
_SEALED = re.compile(rb'\{"format": (\d+), "crc32": (\d+), "body": (.*)\}\n', re.DOTALL)


class StorageError(Exception):
    """The store cannot be used as it is. The message says what to do."""


class Artefact(Record):
    """One named part of a commit. Commits that have the same artefact share its file."""

    kind: Literal["model", "tree", "tensors", "text", "file"]
    round: int
    """The round that made it."""
    file: str = ""
    crc32: int = 0
    """The checksum of a file, or of a model's or some tensors' values. A tree's file holds its own."""
    text: str | None = None
    """The content of a text, which is stored in the record itself and has no file."""


class Setup(Record):
    """What stays the same from commit to commit, and so is stored once."""

    spec: dict[str, Any]
    tensors: Rows = []
    """The layout of the run's models, if it has any."""


class CommitRecord(Record):
    """One commit. `rounds.workflow.Commit` explains the fields that come from it."""

    time: float
    setup: str
    artefacts: dict[str, Artefact]
    optional: list[str] = []
    lasting: list[str] = []
    download: str | None = None
    result_files: dict[str, list[str]] = {}
    abandoned: list[int] = []
    """The numbers of the earlier commits that the run has fallen back from.

    They are not part of its history.
    """
    progress: Progress

    def models(self) -> dict[int, Artefact]:
        """The commit's models, by the round that made them."""
        return {artefact.round: artefact for artefact in self.artefacts.values() if artefact.kind == "model"}

    def lasting_artefacts(self) -> dict[str, Artefact]:
        return {name: self.artefacts[name] for name in self.lasting}

    def lasting_result_files(self) -> dict[str, list[str]]:
        return {name: sources for name, sources in self.result_files.items() if sources[0] in self.lasting}

    def file_names(self) -> set[str]:
        return {artefact.file for artefact in self.artefacts.values() if artefact.file}

    def source_of(self, result_file: str) -> Artefact | None:
        """The artefact that supplies a result file, if any does."""
        for name in self.result_files[result_file]:
            if name in self.artefacts:
                return self.artefacts[name]
        return None


def seal(record: Record) -> bytes:
    """Write a record with its format's number and a checksum."""
    return with_checksum(record.to_json().encode())


def with_checksum(body: bytes) -> bytes:
    return b'{"format": %d, "crc32": %d, "body": %b}\n' % (FORMAT, _crc32(body), body)


def checked_body(content: bytes) -> bytes:
    """Return what `with_checksum` was given. It raises as `read_setup` does."""
    return _unseal(content)[1]


def read_setup(content: bytes) -> Setup:
    """Raise ValueError if the file is damaged, and StorageError if its format is newer."""
    _, body = _unseal(content)
    return Setup.model_validate_json(body)


def read_commit(content: bytes) -> tuple[int, CommitRecord]:
    """Return the format that the record had, and the record in today's. It raises as `read_setup` does."""
    version, body = _unseal(content)
    if version == 1:
        return version, CommitRecord.model_validate(format_1.migrate_commit(json.loads(body)))
    return version, CommitRecord.model_validate_json(body)


def model_crc32(layout: Layout, model: Mapping[str, Tensor]) -> int:
    """A model's checksum.

    It is part of the protocol too: a site checks a model that it rebuilt from a delta.
    """
    crc32 = 0
    for info in layout:
        for piece in pieces(model[info.name]):
            crc32 = zlib.crc32(piece.data, crc32)
    return crc32


def _unseal(content: bytes) -> tuple[int, bytes]:
    """Check a file's checksum, and return its format and its body.

    A file with the checksum of one known format and the number of another counts as damaged.
    """
    sealed = _SEALED.fullmatch(content)
    if sealed and int(sealed[2]) == _crc32(sealed[3]):
        if int(sealed[1]) == FORMAT:
            return FORMAT, sealed[3]
        raise ValueError("its checksum does not match")
    match json.loads(content):
        case {"format": version, "crc32": crc32, "body": body} if crc32 == format_1.json_crc32(body):
            if version == 1:
                return 1, json.dumps(body).encode()
        case {"format": int(version)} if version > FORMAT:
            # This is not damage, and falling back to an earlier commit would discard its work.
            raise StorageError(
                f"it has format {version} and this fedkeel reads up to {FORMAT}; use a newer fedkeel"
            )
    raise ValueError("its checksum does not match")


def _crc32(body: bytes) -> int:
    """Return a body's checksum. It covers the format's number, so a file of another format cannot match."""
    return zlib.crc32(body, zlib.crc32(b"%d" % FORMAT))
