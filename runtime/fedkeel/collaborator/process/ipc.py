"""What a collaborator and its learner's process pass to each other.

Messages are lines on a socket pair. Tensors lie in a site's shared buffers: an inbox, and an outbox that is
the same buffer unless a codec needs the received model after training.
"""

import mmap
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote, unquote_to_bytes

import numpy as np
from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from fedkeel.codec.tensor_codec import Envelope
from fedkeel.protocol.tasks import Order, Report
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.tensors.dtypes import Bytes
from fedkeel.tensors.layout import Rows

ABORT_GRACE_SECONDS = 3
"""How long a learner has to return from an aborted task, or to close."""

BUILT = b"built\n"
RESUMABLE = b"resumable\n"
"""Comes before Done, from a task that can save its place."""

_AnyPath = Annotated[
    Path,
    PlainValidator(lambda text: Path(os.fsdecode(unquote_to_bytes(text)))),
    PlainSerializer(lambda path: quote(os.fsencode(path))),
]
"""JSON is UTF-8, and a folder's name need not be."""


@dataclass(frozen=True, kw_only=True)
class LearnerSource:
    """Where a site finds its learner and keeps its files. None of it comes over the wire."""

    site: str
    entrypoint: str
    code: _AnyPath | None
    state_dir: _AnyPath
    cache_dir: _AnyPath


@dataclass(frozen=True, kw_only=True)
class Build:
    source: LearnerSource
    index: int
    count: int
    seed: int
    config: dict[str, Any]
    settings: SiteSettings

    @property
    def has_own_outbox(self) -> bool:
        return self.settings.compression.is_lossy


@dataclass(frozen=True)
class Start:
    build: Build
    inbox: int
    outbox: int
    """The buffers' descriptors."""
    type: Literal["start"] = "start"


@dataclass(frozen=True)
class Run:
    site: str
    order: Order
    layout: Rows | None
    """Of the model in the inbox."""
    has_same_layout: bool = False
    """In place of `layout`, if it is the last one that was sent for this site."""
    type: Literal["run"] = "run"


@dataclass(frozen=True)
class Abort:
    is_still_wanted: bool = False
    """The site is stopping, and its replacement will be given the task."""
    type: Literal["abort"] = "abort"


@dataclass(frozen=True)
class Done:
    report: Report
    layout: Rows | None = None
    """Of the model in the outbox, unless it is a trained one."""
    deltas: tuple[Envelope, ...] = ()


Request = Start | Run | Abort
REQUEST: TypeAdapter[Request] = TypeAdapter(Request)
DONE = TypeAdapter(Done)


class SharedBuffer:
    """A nameless file that both processes map. It is reused, and grows when it has to."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._mapped: Bytes = np.empty(0, np.uint8)

    @classmethod
    def create(cls) -> Self:
        if hasattr(os, "memfd_create"):
            return cls(os.memfd_create("fedkeel"))
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    def view(self, nbytes: int) -> Bytes:
        if len(self._mapped) < nbytes:
            if os.fstat(self.descriptor).st_size < nbytes:
                os.ftruncate(self.descriptor, nbytes)
            self._mapped = np.frombuffer(mmap.mmap(self.descriptor, nbytes), np.uint8)
        return self._mapped[:nbytes]

    def close(self) -> None:
        os.close(self.descriptor)
