"""What a site's own process and its learner's process pass to each other.

Messages are lines on a socket pair. Tensors lie in a site's shared buffers: an inbox, and an outbox that is
used only if the received model is still needed after training.
"""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote, unquote_to_bytes

from pydantic import Discriminator, PlainSerializer, PlainValidator, TypeAdapter

from fedkeel import limits
from fedkeel.codec.tensor_codec import Envelope
from fedkeel.protocol.tasks import Order, Report
from fedkeel.spec.site_file import RequiredMasking
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.tensors.bundle import BundleLayout

ABORT_GRACE_SECONDS = 3
"""How long a learner has to return from an aborted task, or to close."""

BUILT = b"built\n"
RESUMABLE = b"resumable\n"
"""A task that can save its place sends this before its Done."""

AnyPath = Annotated[
    Path,
    PlainValidator(lambda text: Path(os.fsdecode(unquote_to_bytes(text)))),
    PlainSerializer(lambda path: quote(os.fsencode(path))),
]
"""A path that is percent-encoded in JSON, because a folder's name need not be UTF-8."""


@dataclass(frozen=True, kw_only=True)
class DataBudget:
    """Where a data set's privacy is counted across runs, and its limit if it has one."""

    folder: AnyPath
    mode: Literal["Local", "Record"]
    max_epsilon: float | None
    delta: float


@dataclass(frozen=True, kw_only=True)
class LearnerSource:
    """Where a site finds its learner and keeps its files. None of it comes over the wire."""

    site: str
    entrypoint: str = ""
    command: tuple[str, ...] = ()
    """The user's script. A site has either this or an entrypoint."""
    pods: int | None = None
    """How many pods run the command. With None, it gets none of torch.distributed's variables."""
    code: AnyPath | None
    state_dir: AnyPath
    cache_dir: AnyPath
    code_hash: str | None = None
    """The hash that the learner's files have to have before they are imported."""
    data_budget: DataBudget | None = None
    """Only a consortium's member has this, and only for a run under Local or Record privacy."""

    @property
    def close_seconds(self) -> float:
        """How long the learner has to close when the site stops."""
        return ABORT_GRACE_SECONDS + (limits.MAX_SCRIPT_CLOSE_SECONDS if self.command else 0)


@dataclass(frozen=True, kw_only=True)
class MaskingTerms:
    """What a site needs for secure aggregation, beside its settings."""

    shared_settings: str
    """The settings that all sites have to be given alike, as they were before the site adapted them."""
    own: RequiredMasking | None = None
    """The section of the site's site.yaml."""
    signing_key: AnyPath | None = None


@dataclass(frozen=True, kw_only=True)
class Build:
    """Everything that it takes to build one site's learner."""

    source: LearnerSource
    index: int
    count: int
    seed: int
    config: dict[str, Any]
    settings: SiteSettings
    masking: MaskingTerms | None = None

    def uses_outbox(self, request: "Run") -> bool:
        """Whether a task's upload is written to the outbox. Otherwise it overwrites the inbox."""
        return request.keeps_input or self.settings.compression.is_lossy or self.masking is not None


@dataclass(frozen=True)
class Start:
    """Asks the learner's process to build a learner. It answers with BUILT."""

    build: Build
    inbox: int
    """The descriptor of a SharedBuffer, as is `outbox`."""
    outbox: int
    type: Literal["start"] = "start"


@dataclass(frozen=True)
class Run:
    """Asks the learner's process to do a task. It answers with Done."""

    site: str
    order: Order
    layout: str | None
    """The text of the layout of the bundle in the inbox, if the task has been given one."""
    keeps_input: bool = False
    """Whether the upload may go as a difference from the input, which therefore has to stay in the inbox."""
    statistics_json: str = ""
    cohort_json: str = ""
    type: Literal["run"] = "run"


@dataclass(frozen=True)
class Abort:
    """Asks the running task to stop."""

    is_still_wanted: bool = False
    """True if the site is stopping, so that its replacement will be given the task."""
    type: Literal["abort"] = "abort"


@dataclass(frozen=True)
class Done:
    """How a task ended."""

    report: Report
    layout: str | None = None
    """The text of the layout of the bundle in the outbox, if there is one and it is not that of the input."""
    deltas: tuple[Envelope, ...] = ()
    never_evaluates: bool = False
    """After CONFIGURE: whether the learner does not evaluate, and so needs no model for such a task."""


Request = Start | Run | Abort
REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Discriminator("type")])
DONE = TypeAdapter(Done)


@functools.lru_cache(2)
def layout_from(text: str) -> BundleLayout:
    """Return the layout that a message names.

    A layout is slow to build, and keeps what it has worked out. So a process's tasks and sites share one.
    """
    return BundleLayout.from_text(text)
